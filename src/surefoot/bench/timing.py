"""GPU time inside CUDA graphs, and host time outside them. Both are microseconds per call."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

_WARM_UP_REPLAYS = 3
_FLUSH_BYTES = 256 << 20
_HOST_CALLS, _HOST_BURSTS = 32, 7  # bursts are short enough not to fill the launch queue
_WAKING_CALLS = 8  # not timed: a CPU that has just waited for the GPU is slow at first


def capture(run: Callable[[int], object], layers: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(layers):
            run(layer)
    return graph


def graph_times(
    graphs: Mapping[str, torch.cuda.CUDAGraph], layers: int, repeats: int, reset: Callable[[], None]
) -> dict[str, float]:
    """Median times. The graphs take turns, in rotating order, so that a drifting clock treats them all alike."""
    flush = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    names = list(graphs)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for repeat in range(_WARM_UP_REPLAYS + repeats):
        for turn in range(len(names)):
            name = names[(repeat + turn) % len(names)]
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            reset()
            flush.sum()  # reading leaves the L2 full of clean lines, which cost nothing to evict
            torch.cuda._sleep(400_000)  # the host queues the whole graph meanwhile
            start.record()
            graphs[name].replay()
            stop.record()
            stop.synchronize()
            samples[name].append(start.elapsed_time(stop) * 1e3 / layers)
    return {name: statistics.median(times[_WARM_UP_REPLAYS:]) for name, times in samples.items()}


def host_time(run: Callable[[int], object], layers: int, reset: Callable[[], None]) -> float:
    """The median time to issue a call, without waiting for the GPU."""
    samples = []
    for _ in range(_HOST_BURSTS):
        reset()
        torch.cuda.synchronize()
        for call in range(_WAKING_CALLS):
            run(call % layers)
        start = time.perf_counter()
        for call in range(_HOST_CALLS):
            run(call % layers)
        samples.append((time.perf_counter() - start) * 1e6 / _HOST_CALLS)
    torch.cuda.synchronize()
    return statistics.median(samples)
