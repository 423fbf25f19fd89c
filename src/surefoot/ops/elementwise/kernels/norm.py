"""RMSNorm, with the residual add before it and the next layer's rounding after it."""

import triton
import triton.language as tl

from surefoot.ops.elementwise.kernels.arguments import NormConstants, NormWeight, Results, Rows, Shape
from surefoot.ops.elementwise.kernels.rounding import round_for_layer
from surefoot.ops.linear.kernels.arguments import Quantized
from surefoot.runtime.kernels.common import is_given
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def rms_norm(
    x: Rows, residual: Rows, shape: Shape, weight: NormWeight, results: Results, quantized: Quantized, C: NormConstants
) -> None:
    """``sums = x + residual``, and ``out = sums / sqrt(mean(sums^2) + eps) * (offset + weight)``.

    Grid: blocks of ROWS rows. The result goes to ``out`` or, where a program has one row, to ``quantized``.
    """
    pdl_launch_dependents(C.PDL)
    rows, columns = tl.program_id(0) * C.ROWS + tl.arange(0, C.ROWS)[:, None], tl.arange(0, C.WIDTH)[None, :]
    tokens, heads = rows // shape.heads, rows % shape.heads
    valid, places = (tokens < shape.tokens) & (columns < shape.width), rows.to(tl.int64) * shape.width + columns
    gains = load_gains(weight, columns, shape.width)
    pdl_wait(C.PDL)
    values = tl.load(start_of(x, tokens, heads) + columns, valid, 0.0)
    has_residual = valid & (columns < tl.where(is_given(residual.base), shape.width, 0))
    others = tl.load(start_of(residual, tokens, heads) + columns, has_residual, 0.0)
    sums = (values.to(tl.float32) + others.to(tl.float32)).to(values.dtype)
    tl.store(results.sums + places, sums, has_residual)
    normed = (sums.to(tl.float32) * inverse_rms(sums, shape.width, weight.eps) * gains).to(values.dtype)
    if is_given(results.out):
        tl.store(results.out + places, normed, valid)
    elif C.ROWS == 1:
        round_for_layer(quantized, normed, tl.program_id(0), 0, shape.width)


@triton.jit
def start_of(tensor: Rows, tokens: tl.tensor, heads: tl.tensor) -> tl.tensor:
    return tensor.base + tokens * tensor.token_stride + heads * tensor.head_stride


@triton.jit
def load_gains(weight: NormWeight, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    narrow = tl.load(weight.base + columns, columns < tl.where(is_given(weight.base), width, 0), 0.0)
    wide = tl.load(weight.wide + columns, columns < tl.where(is_given(weight.wide), width, 0), 0.0)
    return narrow.to(tl.float32) + wide + weight.offset


@triton.jit
def inverse_rms(rows: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    values = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / width + eps)
