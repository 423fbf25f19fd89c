"""Rounds x to e4m3: ``code = round(x * (1 / scale))``, with ``scale = max |x| / 448`` unless a static one is given."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.linear.kernels import arguments
from surefoot.ops.linear.kernels.arguments import Matrix, QuantizeConstants, Quantized, Sizes
from surefoot.runtime.kernels.common import is_given
from surefoot.runtime.kernels.fp8 import to_stored
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

GROUP = tl.constexpr(arguments.SCALE_BLOCK)
_E4M3_MAX, _LEAST_AMAX = tl.constexpr(arguments.E4M3_MAX), tl.constexpr(arguments.LEAST_AMAX)
_WIDEST = tl.constexpr(arguments.QUANTIZE_WIDTHS[-1])


class Groups(NamedTuple):
    """Runs of 128 columns of x."""

    tokens: tl.tensor
    places: tl.tensor  # in the token's row
    valid: tl.tensor


@triton.jit
def quantize(x: Matrix, quantized: Quantized, sizes: Sizes, C: QuantizeConstants) -> None:
    """Writes the codes and the scales. Grid: the slices of WIDTH columns, of each token in turn."""
    pdl_launch_dependents(C.PDL)  # the product fetches its first weights meanwhile
    quantize_slice(x, quantized, sizes, tl.program_id(0), C.WIDTH, C.WIDTH == _WIDEST, C.PDL)


@triton.jit
def quantize_slice(
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    index: tl.tensor,
    WIDTH: tl.constexpr,
    LONG_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Short rows share a slice, unless a token has one scale. Then only with LONG_ROWS may k exceed WIDTH."""
    GROUPS: tl.constexpr = WIDTH // GROUP
    slices, places = tl.cdiv(sizes.k, WIDTH), tl.arange(0, GROUPS)
    sharing = tl.where(scales_by_token(quantized), 1, tl.maximum(1, GROUPS // tl.cdiv(sizes.k, GROUP)))
    token, first = index // slices * sharing, index % slices * WIDTH
    tokens, groups = token + places // (GROUPS // sharing), first // GROUP + places % (GROUPS // sharing)
    has_group = (tokens < tl.minimum(token + sharing, sizes.tokens)) & (groups * GROUP < sizes.k)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    pdl_wait(PDL)
    values = tl.load(x.base + tokens[:, None] * x.stride + columns, has_group[:, None] & (columns < sizes.k), 0.0)
    amax = tl.zeros([], tl.float32)
    if scales_by_token(quantized):
        if LONG_ROWS:
            amax = _amax_of_other_slices(x.base + token * x.stride, first, sizes.k, WIDTH)
        amax = tl.maximum(amax, amax_of(values, None))
    store_rounded(quantized, values, amax, Groups(tokens, groups, has_group), sizes.k)


@triton.jit
def store_rounded(quantized: Quantized, values: tl.tensor, amax: tl.tensor, at: Groups, k: tl.tensor) -> None:
    """``values`` has a row for each group, and zeros past ``k``. ``amax`` is their token's, if it has one scale."""
    tokens, groups, has_group = at
    scales = tl.zeros(groups.shape, tl.float32)
    if scales_by_group(quantized):
        scales = scale_for(amax_of(values, 1))
    elif scales_by_token(quantized):
        scales += scale_for(amax)
    else:
        scales += tl.load(quantized.static_scale)
    has_scale = has_group & (groups < tl.where(scales_by_group(quantized), k, 1))
    tl.store(quantized.scales + groups * quantized.group_stride + tokens, scales, has_scale)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    codes = quantized.codes + tokens[:, None].to(tl.int64) * k + columns
    tl.store(codes, codes_of(values, scales, quantized.codes.dtype.element_ty), has_group[:, None] & (columns < k))


@triton.jit
def scales_by_group(quantized: Quantized) -> tl.tensor:
    return quantized.group_stride != 0


@triton.jit
def scales_by_token(quantized: Quantized) -> tl.tensor:
    return (quantized.group_stride == 0) & ~is_given(quantized.static_scale)


@triton.jit
def amax_of(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(tl.abs(values.to(tl.float32)), AXIS)


@triton.jit
def scale_for(amax: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.maximum(amax, _LEAST_AMAX), _E4M3_MAX)


@triton.jit
def codes_of(values: tl.tensor, scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """With a scale for each row. What is out of range saturates, and NaN stays."""
    scaled = values.to(tl.float32) * tl.div_rn(1.0, scales)[:, None]
    if dtype == tl.uint8:  # the GPU's own conversion saturates
        scaled = tl.where(tl.abs(scaled) > _E4M3_MAX, tl.where(scaled > 0, _E4M3_MAX, -_E4M3_MAX), scaled)
    return to_stored(scaled, dtype)


@triton.jit
def _amax_of_other_slices(row: tl.tensor, first: tl.tensor, k: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    amax = tl.zeros([], tl.float32)
    for other in range(0, k - WIDTH, WIDTH):
        columns = tl.multiple_of(tl.where(other < first, other, other + WIDTH), WIDTH) + tl.arange(0, WIDTH)
        amax = tl.maximum(amax, amax_of(tl.load(row + columns, columns < k, 0.0), 0))
    return amax
