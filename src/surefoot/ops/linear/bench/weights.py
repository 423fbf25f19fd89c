"""The random weights of one shape and format, which all contenders and token counts share."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from surefoot.ops.linear.bench import four_bit
from surefoot.ops.linear.bench.workloads import Matrix
from surefoot.ops.linear.kernels.arguments import E4M3_MAX, SCALE_BLOCK
from surefoot.ops.linear.spec import E4M3

_CYCLE_BYTES = 200_000_000  # read between two uses of a weight: several times any L2
_LEAST_LAYERS, _MOST_LAYERS = 4, 48
_MOST_BYTES = 2 << 30  # an LM head gets fewer layers
_WEIGHT_STD = 0.02
_CODE_STD = 100  # so that the largest of a row or block is near e4m3's largest, as in a checkpoint

T = TypeVar("T")


class LayerWeight(NamedTuple):
    """A 4-bit one has the codes and scales of `four_bit`."""

    values: Tensor  # [n, k]
    scales: Tensor  # float32, of the matrix's `scales_shape`; ones for bf16


def layers_for(matrix: Matrix) -> int:
    wanted = max(_LEAST_LAYERS, min(_MOST_LAYERS, _CYCLE_BYTES // matrix.nbytes + 1))
    return max(1, min(wanted, _MOST_BYTES // matrix.nbytes))


class Loadable:
    def __init__(self) -> None:
        self._prepared: dict[Hashable, Any] = {}

    def prepared(self, key: Hashable, prepare: Callable[[], T]) -> T:
        """What a contender makes of the weights when a model is loaded. It is made once for each key."""
        if key not in self._prepared:
            self._prepared[key] = prepare()
        kept: T = self._prepared[key]
        return kept


class Weights(Loadable):
    """One for each layer, so that no call finds its weight in the L2."""

    def __init__(self, matrix: Matrix, device: str, layers: int | None = None) -> None:
        super().__init__()
        self.matrix, self.device = matrix, torch.device(device)
        generator = torch.Generator(device).manual_seed(1)
        self.layers = [self._random(generator) for _ in range(layers or layers_for(matrix))]

    def dequantize(self, weight: LayerWeight, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Apart from `Weight.dequantize`, so that the check does not rest on what it checks."""
        if packing := self.matrix.format.packed:
            return four_bit.dequantize(packing, weight.values[rows], weight.scales[rows], dtype)
        values = weight.values[rows].to(dtype)
        if not self.matrix.format.block_scales:
            return values.mul_(weight.scales[rows, None])
        return values.mul_(weight.scales[rows // SCALE_BLOCK].repeat_interleave(SCALE_BLOCK, 1)[:, : self.matrix.k])

    def _random(self, generator: torch.Generator) -> LayerWeight:
        """Scales differ by up to three times, so that a wrong one shows."""
        format, n, k = self.matrix
        if format.packed:
            return LayerWeight(*four_bit.random(format.packed, (n, k), generator))
        values = torch.empty(n, k, dtype=torch.bfloat16, device=self.device)
        scales = torch.ones(self.matrix.scales_shape, device=self.device)
        if not format.is_fp8:
            return LayerWeight(values.normal_(0, _WEIGHT_STD, generator=generator), scales)
        codes = values.normal_(0, _CODE_STD, generator=generator).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)
        return LayerWeight(codes, scales.uniform_(0.5, 1.5, generator=generator) * (_WEIGHT_STD / _CODE_STD))
