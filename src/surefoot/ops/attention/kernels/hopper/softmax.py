"""A consumer's online softmax. It is the longest chain between two matrix products, so it is arranged for latency."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.attention.kernels.hopper.arguments import HopperConstants
from surefoot.ops.attention.kernels.scores import (
    Factor,
    ScoreParams,
    exp_scores,
    is_unmasked,
    raw_scores,
    row_factors,
    true_scores,
)
from surefoot.ops.attention.kernels.softmax import EMPTY_MAX, SoftmaxState
from surefoot.runtime.kernels.common import INF

#: A row keeps its maximum until a score passes it by this much, so weights reach 4. Keeping it small means that a
#: key far above the others moves the maximum, and gets a weight of exactly 1, which rounds without error.
_RESCALE_THRESHOLD = gl.constexpr(2.0)
#: The columns of a row that its four threads hold side by side. Reducing to these needs no shuffle.
_QUAD_COLUMNS = gl.constexpr(8)


class RowStats(NamedTuple):
    row_sums: gl.tensor  # [rows, _QUAD_COLUMNS]; added up only at the end
    row_max: gl.tensor


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def first_softmax(raw: gl.tensor, factor: Factor) -> tuple[gl.tensor, RowStats]:
    block_max, factors = _block_max(raw, factor)
    row_max = gl.maximum(block_max, EMPTY_MAX)
    p = exp_scores(raw, factors, row_max)
    return p, RowStats(gl.sum(_by_quad(p), 1), row_max)


@gluon.jit
def empty_stats(like: gl.tensor) -> RowStats:
    """For blocks of scores like this one."""
    return reset_if(RowStats(gl.sum(_by_quad(like), 1), gl.max(like, 1)), True)


@gluon.jit
def reset_if(stats: RowStats, wanted: gl.tensor) -> RowStats:
    """From empty statistics, the next two functions give the bits that `first_softmax` does."""
    return RowStats(gl.where(wanted, 0.0, stats.row_sums), gl.where(wanted, EMPTY_MAX, stats.row_max))


@gluon.jit
def next_row_max(raw: gl.tensor, factor: Factor, stats: RowStats) -> tuple[RowStats, gl.tensor, gl.tensor]:
    """Also returns the rows' factors for the scores, and those by which the accumulator must be rescaled."""
    block_max, factors = _block_max(raw, factor)
    row_max = gl.where(block_max > stats.row_max + _RESCALE_THRESHOLD, block_max, stats.row_max)
    rescale = gl.exp2(stats.row_max - row_max)
    row_sums = stats.row_sums * by_row(rescale, stats.row_sums)[:, None]
    return RowStats(row_sums, row_max), factors, rescale


@gluon.jit
def next_softmax(raw: gl.tensor, factors: gl.tensor, stats: RowStats) -> tuple[gl.tensor, RowStats]:
    p = exp_scores(raw, factors, stats.row_max)
    return p, RowStats(stats.row_sums + gl.sum(_by_quad(p), 1), stats.row_max)


@gluon.jit
def rescaled(acc: gl.tensor, rescale: gl.tensor) -> gl.tensor:
    """``acc * rescale``, skipped by a warp none of whose maxima moved. Gluon cannot branch by warp; PTX can."""
    HELD: gl.constexpr = acc.shape[1] // 2  # elements of each thread
    factors = by_row(rescale, acc)[:, None]
    return gl.inline_asm_elementwise(
        _rescale_ptx(HELD), _rescale_operands(HELD), [acc, factors], gl.float32, True, HELD
    )


@gluon.jit
def pack(p: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds to 16 bits, and keeps each pair in its even element.

    Carried round a loop as 16-bit values, the pairs would be split and joined again, which costs as much as rounding.
    """
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,=r,f,f", [p], gl.int32, False, 2)


@gluon.jit
def unpacked(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype.value, True, 2)


@gluon.jit
def totals(stats: RowStats, factor: Factor) -> tuple[gl.tensor, gl.tensor]:
    """Each row's sum and maximum."""
    return gl.sum(stats.row_sums, 1), true_scores(stats.row_max, factor)


@gluon.jit
def as_state(accs: gl.tuple, stats: RowStats, factor: Factor) -> SoftmaxState:
    row_sum, row_max = totals(stats, factor)
    return SoftmaxState(accs, row_sum, row_max)


@gluon.jit
def masked_scores(qk: gl.tensor, params: ScoreParams, first_key: gl.tensor, C: HopperConstants) -> gl.tensor:
    """As the portable kernel's, with the cheapest mask for the usual edge: the causal one, once in every item."""
    offsets = gl.arange(0, C.BLOCK_N, gl.SliceLayout(0, qk.type.layout))
    raw = raw_scores(qk, params, first_key, offsets, C)
    if not is_unmasked(params, first_key, C):
        if params.flip != 1:
            raw *= params.flip
        # A thread's columns differ from constants by `offsets & 6`. Moving that to the other side of the comparison
        # saves a register for each column.
        fixed, shift = (offsets & ~6)[None, :], first_key + (offsets & 6)[None, :]
        if first_key < params.common.start:
            raw = gl.where(fixed >= params.visible.start[:, None] - shift, raw, -INF)
        raw = gl.where(fixed < params.visible.stop[:, None] - shift, raw, -INF)
    return raw


@gluon.jit
def _block_max(raw: gl.tensor, factor: Factor) -> tuple[gl.tensor, gl.tensor]:
    raw_max = by_row(gl.max(gl.max(_by_quad(raw), 1), 1), raw)
    factors = row_factors(factor, raw_max)
    return raw_max * factors, factors


@gluon.jit
def _by_quad(block: gl.tensor) -> gl.tensor:
    return block.reshape([block.shape[0], block.shape[1] // _QUAD_COLUMNS, _QUAD_COLUMNS])


@gluon.jit
def by_row(column: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(column, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.constexpr_function
def _rescale_ptx(held: int) -> str:
    """The operands are the results, the same registers as inputs, and the factors. Elements 0 and 2 differ in row."""
    factor = 2 * held
    products = "\n".join(f"mul.f32 ${at}, ${at}, ${factor + at};" for at in range(held))
    return f"""{{
        .reg .pred moved;
        setp.neu.f32 moved, ${factor}, 1.0;
        setp.neu.or.f32 moved, ${factor + 2}, 1.0, moved;
        vote.sync.any.pred moved, moved, -1;
        @!moved bra.uni done;
        {products}
        done:
    }}"""


@gluon.constexpr_function
def _rescale_operands(held: int) -> str:
    return ",".join(["=f"] * held + [str(at) for at in range(held)] + ["f"] * held)
