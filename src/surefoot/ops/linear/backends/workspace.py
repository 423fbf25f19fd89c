"""The workspace of a linear layer. Its size depends on neither the GPU nor the backend.

    partials   float32 [splits, tokens, n]     the sums of each part of k, when that is split
    staging    [64, k]                         rows of x on their way to the kernels, if x is not aligned
    scales     float32 [k / 128, tokens]   of x, with `fp8_inputs`
    codes      e4m3 [tokens, k]            likewise

Each is written by a call before that call uses it, so layers can share it. No region shrinks as the tokens grow.
"""

from itertools import accumulate
from typing import NamedTuple

from surefoot.ops.linear.kernels.arguments import MAX_SPLITS, SCALE_BLOCK
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import ceil_div, round_up
from surefoot.runtime.workspace import REGION_ALIGNMENT

#: In floats. With more, the tiles alone fill any GPU, and splitting k does not pay.
MAX_PARTIALS = 1 << 20
STAGED_TOKENS = 64
_LARGEST_TILE = 256  # tokens. A tile's scales are read whole


class Layout(NamedTuple):
    """Where each region starts, in bytes."""

    partials: int
    staging: int
    scales: int
    codes: int
    size: int
    scales_stride: int  # in floats


def lay_out(spec: LinearSpec, tokens: int) -> Layout:
    scales_stride = round_up(tokens, 32) + _LARGEST_TILE
    sizes = (
        4 * min(MAX_PARTIALS, MAX_SPLITS * tokens * spec.n),
        min(STAGED_TOKENS, tokens) * spec.k * spec.dtype.itemsize,
        4 * scales_stride * (ceil_div(spec.k, SCALE_BLOCK) if spec.block_scales else 1) * spec.fp8_inputs,
        tokens * spec.k * spec.fp8_inputs,
    )
    staging, scales, codes, size = accumulate(round_up(each, REGION_ALIGNMENT) for each in sizes)
    return Layout(0, staging, scales, codes, size, scales_stride)
