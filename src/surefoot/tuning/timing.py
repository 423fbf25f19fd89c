"""GPU time inside CUDA graphs, and wall time outside them, for contenders that take turns."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

#: Less is noise: a GPU's clock drifts by about this much between trials.
LEAST_GAIN = 0.02
_WARM_UP_REPLAYS, _GPU_REPEATS = 3, 15
_FLUSH_BYTES = 256 << 20


class Time(NamedTuple):
    """Microseconds for a call."""

    median: float
    low: float  # the 20th percentile
    high: float  # the 80th

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Time":
        ordered, outliers = sorted(samples), len(samples) // 5
        return cls(statistics.median(ordered), ordered[outliers], ordered[-1 - outliers])


def capture(run: Callable[[int], object], layers: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in range(layers):
            run(layer)
    return graph


def graph_times(
    graphs: Mapping[str, torch.cuda.CUDAGraph], layers: int, repeats: int, reset: Callable[[], None]
) -> dict[str, Time]:
    """The L2 is flushed before each replay."""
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
    return {name: Time.of(times[_WARM_UP_REPLAYS:]) for name, times in samples.items()}


def wall_times(
    runs: Mapping[str, Callable[[int], object]],
    layers: int,
    repeats: int,
    reset: Callable[[], None],
    wait: Callable[[], None],
) -> dict[str, Time]:
    """Of a call to each layer in turn, from an idle device until ``wait`` has seen the last end."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in _turns(list(runs), repeats):
        reset()
        wait()
        start = time.perf_counter()
        for layer in range(layers):
            runs[name](layer)
        wait()
        samples[name].append((time.perf_counter() - start) * 1e6 / layers)
    return {name: Time.of(times[_WARM_UP_REPLAYS:]) for name, times in samples.items()}


def _turns(names: list[str], repeats: int) -> Iterator[str]:
    """The contenders take turns, in rotating order, so that a drifting clock treats them all alike."""
    for repeat in range(_WARM_UP_REPLAYS + repeats):
        for turn in range(len(names)):
            yield names[(repeat + turn) % len(names)]


def race(runs: Sequence[Callable[[int], object]], layers: int, device: torch.device, in_graphs: bool) -> list[Time]:
    """For calls that need nothing reset."""
    named = {str(place): run for place, run in enumerate(runs)}
    if in_graphs:
        graphs = {name: capture(run, layers) for name, run in named.items()}
        return list(graph_times(graphs, layers, _GPU_REPEATS, lambda: None).values())
    repeats, wait = (1, torch.cpu.synchronize) if device.type == "cpu" else (_GPU_REPEATS, torch.cuda.synchronize)
    return list(wall_times(named, layers, repeats, lambda: None, wait).values())
