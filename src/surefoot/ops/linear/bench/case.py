"""The tensors of a linear case, and the check of a result against float64."""

import math

import torch
from torch import Tensor

from surefoot.ops.benchmark import Contender
from surefoot.ops.linear.bench.weights import Weights
from surefoot.ops.linear.bench.workloads import LinearWorkload
from surefoot.runtime.variant import ceil_div

_GRAPH_FLOPS = 1_500_000_000_000  # 1 to 2 ms of an H100. A graph needs no more calls than make up this much
_CHECKED_TOKENS, _CHECKED_COLUMNS = 64, 1024
# Rounding to bfloat16 gives a relative error of 0.0017, and rounding x to e4m3 gives 0.027.
_OUR_TOLERANCE, _RIVAL_TOLERANCE, _FP8_INPUTS_TOLERANCE = 0.005, 0.01, 0.05


class LinearCase:
    """Every layer multiplies the same x, which in a model the kernel before would have left in the L2."""

    def __init__(self, workload: LinearWorkload, weights: Weights, least_calls: int = 1) -> None:
        self.workload, self.weights = workload, weights
        (self.format, self.n, self.k), device = workload.matrix, weights.device
        self.layers = min(len(weights.layers), max(least_calls, ceil_div(_GRAPH_FLOPS, workload.flops)))

        generator = torch.Generator(device).manual_seed(2)
        self.x = torch.randn(workload.tokens, self.k, dtype=torch.bfloat16, device=device, generator=generator)
        self.out = self.x.new_empty(workload.tokens, self.n)
        self._rows = _spread(workload.tokens, _CHECKED_TOKENS, device)
        self._columns = _spread(self.n, _CHECKED_COLUMNS, device)
        matrix = weights.dequantize(weights.layers[0], self._columns, torch.float64)
        self._expected = self.x[self._rows].double() @ matrix.T

    def reset(self) -> None:
        """Nothing to restore: no contender writes to its inputs."""

    def check(self, run: Contender, is_ours: bool = True) -> tuple[float, bool]:
        """The relative error on a sample, with x unrounded; and whether it is only rounding and all is finite.

        A rival may round a dequantised weight, or its partial sums, to bfloat16.
        """
        self.out.fill_(math.nan)
        out = run(0)
        sample = out[self._rows[:, None], self._columns].double()
        error = float((sample - self._expected).norm() / self._expected.norm())
        tolerance = _OUR_TOLERANCE if is_ours else _RIVAL_TOLERANCE
        is_close = error < (_FP8_INPUTS_TOLERANCE if self.format.fp8_inputs else tolerance)
        return error, is_close and out.shape == self.out.shape and math.isfinite(out.sum(dtype=torch.float32))


class Cases:
    """Makes cases, and keeps the last one's weights for the next, with the layers that contenders built on them."""

    def __init__(self, device: str, least_calls: int = 1, layers: int | None = None) -> None:
        self._device, self._least_calls, self._layers = device, least_calls, layers
        self._weights: Weights | None = None

    def __call__(self, workload: LinearWorkload) -> LinearCase:
        if self._weights is None or self._weights.matrix != workload.matrix:
            self._weights = None  # frees them first
            self._weights = Weights(workload.matrix, self._device, self._layers)
        return LinearCase(workload, self._weights, self._least_calls)


def _spread(size: int, count: int, device: torch.device) -> Tensor:
    """Evenly spaced indices, with the first and the last."""
    count = min(count, size)
    return torch.arange(count, device=device) * (size - 1) // max(1, count - 1)
