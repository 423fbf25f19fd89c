"""The order of a weight's rows in a tile, and the activation that it makes possible."""

import triton
import triton.language as tl

from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import Activation, Scales, Stack

HALF_ROWS, GROUP_ROWS = tl.constexpr(arguments.HALF_ROWS), tl.constexpr(arguments.GROUP_ROWS)
GATED, _RELU2 = tl.constexpr(arguments.GATED), tl.constexpr(arguments.RELU2)


@triton.jit
def weight_rows(weight: Stack, places: tl.tensor) -> tl.tensor:
    """The rows at these places of the tiles' order. A thread of the tensor cores holds rows 8 apart, and so a gated
    weight is read as 8 rows of the gate, the same 8 of the up projection, and so on. Any other is read as it lies.
    """
    group, half, row = places // GROUP_ROWS, places // HALF_ROWS % 2, places % HALF_ROWS
    return group * weight.group_step + half * weight.half_step + row * weight.row_step


@triton.jit
def first_scales(scales: Scales, expert: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The place of each row's first."""
    return expert * scales.expert_stride + (rows >> scales.row_shift) * scales.row_stride


@triton.jit
def row_factors(scales: Scales, expert: tl.tensor, rows: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Their addresses."""
    return scales.by_row + expert.to(tl.int64) * n + rows


@triton.jit
def gated(sums: tl.tensor, activation: Activation) -> tl.tensor:
    """``[rows, tokens]`` to ``[rows / 2, tokens]``. No element leaves its thread."""
    ROWS: tl.constexpr = sums.shape[0]
    TOKENS: tl.constexpr = sums.shape[1]
    gate, up = sums.reshape([ROWS // GROUP_ROWS, 2, HALF_ROWS, TOKENS]).permute((0, 2, 3, 1)).split()
    gate, up = _at_most(gate, activation.limit), _at_most(-_at_most(-up, activation.limit), activation.limit)
    opening = tl.sigmoid(gate * tl.fma(activation.cubic * gate, gate, activation.slope))
    return (gate * opening * (up + activation.offset)).reshape([ROWS // 2, TOKENS])


@triton.jit
def ungated(sums: tl.tensor, activation: Activation) -> tl.tensor:
    if activation.kind == _RELU2:
        sums = _at_most(-sums, 0.0)
        sums *= sums
    return sums


@triton.jit
def _at_most(values: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(values, limit, propagate_nan=tl.PropagateNan.ALL)
