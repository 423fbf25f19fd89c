"""A linear layer in PyTorch, for any device. It widens the weight at every call, and allocates."""

from dataclasses import dataclass

import torch

from surefoot.devices import Gpu
from surefoot.ops.linear.backends.base import Layer, LinearBackend, Multiply
from surefoot.ops.linear.kernels.arguments import E4M3_MAX, LEAST_AMAX, SCALE_BLOCK
from surefoot.ops.linear.spec import E4M3, LinearSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import fallback_fit

_WEIGHTS_AT_ONCE = 1 << 22  # bounds the memory of their float32 copy


class TorchBackend(LinearBackend):
    name = "torch"

    @classmethod
    def fit(cls, spec: LinearSpec, gpu: Gpu) -> Fit:
        return fallback_fit(gpu)

    def bind(self, layer: Layer) -> Multiply:
        return _Twin(self.spec, layer)


@dataclass(frozen=True)
class _Twin:
    spec: LinearSpec
    layer: Layer

    @torch.inference_mode()  # outside it, PyTorch refuses to write to results that were made in it
    def __call__(self, x: torch.Tensor, out: torch.Tensor) -> None:
        if not len(x):
            return
        spec, (weight, bias, input_scale, _) = self.spec, self.layer
        inputs = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        if spec.fp8_inputs:
            inputs = rounded_to_fp8(inputs, input_scale, SCALE_BLOCK if spec.block_scales else spec.k)
        # BLAS rounds a row by its place in the matrix, and by the matrix's size.
        batches = inputs.split(1) if spec.batch_invariant else (inputs,)
        step = max(1, _WEIGHTS_AT_ONCE // spec.k)
        with torch.autocast(x.device.type, enabled=False):  # which no kernel obeys
            for rows in (slice(first, first + step) for first in range(0, spec.n, step)):
                matrix = weight.dequantize(rows).T
                sums = torch.cat([batch @ matrix for batch in batches])
                out[:, rows] = sums if bias is None else sums + bias[rows]

    def describe(self) -> list[str]:
        how = "one token at a time, for batch invariance" if self.spec.batch_invariant else "all tokens at once"
        return [f"float32 products with the dequantised weight, {how}"]


def rounded_to_fp8(x: torch.Tensor, static_scale: torch.Tensor | None, group: int) -> torch.Tensor:
    """What float32 rows are worth once they are quantised, with a scale for each ``group`` columns if none is given."""
    tokens, k = x.shape
    groups = torch.nn.functional.pad(x, (0, -k % group)).view(tokens, -1, group)
    scales = static_scale
    if scales is None:
        amax = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_AMAX)
        scales = amax / amax.new_full((), E4M3_MAX)  # by a plain number, a GPU would multiply with its reciprocal
    codes = (groups * scales.reciprocal()).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)
    return (codes.float() * scales).flatten(1)[:, :k]
