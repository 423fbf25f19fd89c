"""The gated activations, and the plain sum of two matrices."""

import triton
import triton.language as tl

from surefoot.ops.elementwise.kernels import arguments
from surefoot.ops.elementwise.kernels.arguments import PairwiseConstants, Results, Rows, Shape
from surefoot.ops.elementwise.kernels.rounding import round_for_layer
from surefoot.ops.linear.kernels.arguments import Quantized
from surefoot.runtime.kernels.common import is_given
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_SILU = tl.constexpr(arguments.PAIRWISE.index(arguments.SILU))
_GELU = tl.constexpr(arguments.PAIRWISE.index(arguments.GELU))
_ADD = tl.constexpr(arguments.PAIRWISE.index(arguments.ADD))
_SQRT_HALF, _SQRT_8_OVER_PI = tl.constexpr(0.7071067811865476), tl.constexpr(1.5957691216057308)


@triton.jit
def combine_pairs(
    first: Rows, second: Rows, shape: Shape, results: Results, quantized: Quantized, C: PairwiseConstants
) -> None:
    """``activation(first) * second``, or their sum, to ``out`` or else to ``quantized``.

    Grid: the slices of WIDTH columns, of each token in turn.
    """
    pdl_launch_dependents(C.PDL)
    slices = tl.cdiv(shape.width, C.WIDTH)
    token, start = tl.program_id(0) // slices, tl.program_id(0) % slices * C.WIDTH
    columns = start + tl.arange(0, C.WIDTH)
    pdl_wait(C.PDL)
    a = tl.load(first.base + token * first.token_stride + columns, columns < shape.width, 0.0)
    b = tl.load(second.base + token * second.token_stride + columns, columns < shape.width, 0.0).to(tl.float32)
    if C.OPERATION == _ADD:
        values = (a.to(tl.float32) + b).to(a.dtype)
    else:
        values = (activated(a.to(tl.float32), C.OPERATION) * b).to(a.dtype)
    if is_given(results.out):
        tl.store(results.out + token.to(tl.int64) * shape.width + columns, values, columns < shape.width)
    else:
        round_for_layer(quantized, values, token, start, shape.width)


@triton.jit
def activated(x: tl.tensor, OPERATION: tl.constexpr) -> tl.tensor:
    if OPERATION == _SILU:
        gate = tl.sigmoid(x)
    elif OPERATION == _GELU:
        gate = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        gate = tl.sigmoid(x * _SQRT_8_OVER_PI * (1 + 0.044715 * x * x))
    return x * gate
