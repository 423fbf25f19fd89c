"""The small operators in PyTorch, for any device. They compute in float32, and allocate."""

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.devices import Gpu
from surefoot.ops.attention.api.append import append_with_torch
from surefoot.ops.elementwise.backends.base import CacheWrite, ElementwiseBackend, NormParams, Rotation
from surefoot.ops.elementwise.kernels.arguments import ADD, GELU, GELU_TANH, SILU
from surefoot.ops.elementwise.spec import INTERLEAVED_ROPE, ElementwiseSpec
from surefoot.ops.linear.backends.base import QuantizedInput
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import fallback_fit

# Not `functional.silu` or `sigmoid`, whose results on a CPU depend on an element's place in the tensor.
_PAIRWISE: Mapping[str, Callable[[Tensor, Tensor], Tensor]] = {
    SILU: lambda gate, up: gate / (1 + torch.exp(-gate)) * up,
    GELU: lambda gate, up: gate * (0.5 + 0.5 * torch.erf(gate * 0.5**0.5)) * up,
    GELU_TANH: lambda gate, up: gate / (1 + torch.exp(-((8 / torch.pi) ** 0.5) * (gate + 0.044715 * gate**3))) * up,
    ADD: torch.add,
}


class TorchBackend(ElementwiseBackend):
    name = "torch"

    @classmethod
    def fit(cls, spec: ElementwiseSpec, gpu: Gpu) -> Fit:
        return fallback_fit(gpu)

    @torch.inference_mode()  # outside it, PyTorch refuses to write to results that were made in it
    def norm(
        self, x: Tensor, residual: Tensor | None, params: NormParams, out: Tensor | QuantizedInput, sums: Tensor | None
    ) -> None:
        if residual is not None and sums is not None:
            x = sums.copy_(x.float() + residual)
        cast(Tensor, out).copy_(_normalised(x, params))

    @torch.inference_mode()
    def pairwise(self, first: Tensor, second: Tensor, out: Tensor | QuantizedInput) -> None:
        cast(Tensor, out).copy_(_PAIRWISE[self.spec.operation](first.float(), second.float()))

    @torch.inference_mode()
    def rope(
        self, q: Tensor, k: Tensor, params: tuple[NormParams, NormParams], by: Rotation, write: CacheWrite | None
    ) -> None:
        rows = slice(len(q)) if by.positions is None else by.positions.clamp(0, len(by.cos) - 1)
        cos, sin, pairs = by.cos[rows, None].float(), by.sin[rows, None].float(), by.cos.shape[1]
        first, second = slice(pairs), slice(pairs, 2 * pairs)
        if self.spec.operation == INTERLEAVED_ROPE:
            first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
        for x, own in zip((q, k), params, strict=True):
            values = _normalised(x, own)
            a, b = values[..., first], values[..., second]
            values[..., first], values[..., second] = a * cos - b * sin, b * cos + a * sin
            x.copy_(values)
        if write:
            append_with_torch(k, write.v, write.slots, write.k_cache, write.v_cache)


def _normalised(x: Tensor, params: NormParams) -> Tensor:
    """A new tensor."""
    values = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if params.weight is None:
        return values
    return functional.rms_norm(values, values.shape[-1:], params.weight.float() + params.offset, params.eps)
