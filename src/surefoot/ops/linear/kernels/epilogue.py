"""From float32 sums to the result: ``sum * channel scale + bias``, rounded once."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Channels, Output, Sizes
from surefoot.runtime.kernels.common import is_given


class Affine(NamedTuple):
    scale: tl.tensor
    bias: tl.tensor


@triton.jit
def load_affine(channels: Channels, rows: tl.tensor, n: tl.tensor) -> Affine:
    """For these rows of the weight. What the layer lacks is 1 and 0."""
    scale = _load_or(channels.scales, channels.scales_stride, rows, n, 1.0)
    bias = _load_or(channels.bias, channels.bias_stride, rows, n, 0.0).to(tl.float32)
    return Affine(scale, bias + _load_or(channels.wide_bias, channels.bias_stride, rows, n, 0.0))


@triton.jit
def _load_or(base: tl.tensor, stride: tl.tensor, rows: tl.tensor, n: tl.tensor, default: tl.constexpr) -> tl.tensor:
    return tl.load(base + rows * stride, rows < tl.where(is_given(base), n, 0), default)


@triton.jit
def has_affine(channels: Channels) -> tl.tensor:
    return is_given(channels.scales) | is_given(channels.bias) | is_given(channels.wide_bias)


@triton.jit
def results_at(out: Output, tokens: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return out.base + tokens * out.stride + rows


@triton.jit
def partials_at(out: Output, sizes: Sizes, split: tl.tensor, tokens: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return out.partials + ((split * sizes.tokens + tokens) * sizes.n + rows)
