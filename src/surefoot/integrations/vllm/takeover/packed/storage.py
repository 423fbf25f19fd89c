"""A repacked weight lives in the parameters that held the checkpoint's codes and scales.

So one copy is left, sleep mode saves it, and a reload writes to the addresses that the CUDA graphs hold.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from surefoot.integrations.vllm.takeover.packed.layouts import NVFP4, Layout
from surefoot.ops.linear.exports import PACKINGS, Stored, Weight


class Matrix:
    """Of a layer. Experts have two, whose parameters' names differ by a prefix."""

    def __init__(self, layout: Layout, prefix: str = "") -> None:
        self._layout, self._prefix = layout, prefix
        self._codes, self._words, self._row_scales = (prefix + name for name in (*layout.names[:2], "row_scales"))
        self.packing, self.k = "", 0

    def read(self, layer: Any, heights: Sequence[int]) -> Weight:
        loaded = [getattr(layer, self._prefix + name).data for name in self._layout.names]
        return self._layout.read(*loaded, heights) if self._layout.format == NVFP4 else self._layout.read(*loaded)

    def keep(self, layer: Any, weight: Weight) -> None:
        stored = weight._stored
        assert stored.packing
        self.packing, self.k = stored.packing.name, stored.packed_k
        for name, tensor in zip((self._codes, self._row_scales, self._words), stored.tensors, strict=True):
            if tensor is not None:
                replace_parameter(layer, name, tensor)

    def tensors(self, layer: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        return getattr(layer, self._codes), getattr(layer, self._row_scales, None), getattr(layer, self._words)


def weight_of(codes: Tensor, row_scales: Tensor | None, words: Tensor, packing: str, k: int) -> Weight:
    """It holds no parameter, whose shape a reload changes for a while."""
    return Weight(Stored(codes, row_scales, words, PACKINGS[packing], k).map(Tensor.detach))
