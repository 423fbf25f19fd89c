"""GPU time inside CUDA graphs, and host and wall time outside them. All are microseconds per call."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping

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
    """Median times."""
    flush = torch.ones(_FLUSH_BYTES // 4, device="cuda")
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for name in _turns(list(graphs), repeats):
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


def wall_times(
    runs: Mapping[str, Callable[[int], object]],
    layers: int,
    repeats: int,
    reset: Callable[[], None],
    wait: Callable[[], None],
) -> dict[str, float]:
    """Median times for a call to each layer in turn, from an idle device until ``wait`` has seen the last end."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in _turns(list(runs), repeats):
        reset()
        wait()
        start = time.perf_counter()
        for layer in range(layers):
            runs[name](layer)
        wait()
        samples[name].append((time.perf_counter() - start) * 1e6 / layers)
    return {name: statistics.median(times[_WARM_UP_REPLAYS:]) for name, times in samples.items()}


def _turns(names: list[str], repeats: int) -> Iterator[str]:
    """The contenders take turns, in rotating order, so that a drifting clock treats them all alike."""
    for repeat in range(_WARM_UP_REPLAYS + repeats):
        for turn in range(len(names)):
            yield names[(repeat + turn) % len(names)]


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
