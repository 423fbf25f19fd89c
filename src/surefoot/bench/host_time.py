"""The time to issue a call."""

import statistics
import time
from collections.abc import Callable

import torch

_HOST_CALLS, _HOST_BURSTS = 32, 7  # bursts are short enough not to fill the launch queue
_WAKING_CALLS = 8  # not timed: a CPU that has just waited for the GPU is slow at first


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
