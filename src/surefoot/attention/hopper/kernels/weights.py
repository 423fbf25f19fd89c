"""A consumer's online softmax. It is the longest chain between two matrix products, so it is arranged for latency."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.kernels.scores import Lens, Scores, is_plain, to_scores, weights_of
from surefoot.attention.kernels.softmax import FLOOR, Softmax
from surefoot.runtime.kernels.common import INF

#: A row keeps its peak until a score passes it by this much, so weights reach 4. Keeping it small means that a
#: key far above the others moves the peak, and gets a weight of exactly 1, which rounds without error.
_SLACK = gl.constexpr(2.0)
#: The columns of a row that its four threads hold side by side. Reducing to these needs no shuffle.
_STRANDS = gl.constexpr(8)


class Tally(NamedTuple):
    totals: gl.tensor  # [rows, _STRANDS]; added up only at the end
    peak: gl.tensor


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def first_weights(scores: Scores) -> tuple[gl.tensor, Tally]:
    peak = gl.maximum(_highest(scores), FLOOR)
    weights = weights_of(scores, peak)
    return weights, Tally(gl.sum(_stranded(weights), 1), peak)


@gluon.jit
def afresh(tally: Tally, wanted: gl.tensor) -> Tally:
    """From an empty tally, the next two functions give the bits that `first_weights` does."""
    return Tally(gl.where(wanted, 0.0, tally.totals), gl.where(wanted, FLOOR, tally.peak))


@gluon.jit
def next_peak(scores: Scores, tally: Tally) -> tuple[Tally, gl.tensor]:
    """Also returns the factor by which what was summed before must decay."""
    highest = _highest(scores)
    peak = gl.where(highest > tally.peak + _SLACK, highest, tally.peak)
    decay = gl.exp2(tally.peak - peak)
    return Tally(tally.totals * _by_row(decay, tally.totals)[:, None], peak), decay


@gluon.jit
def next_weights(scores: Scores, tally: Tally) -> tuple[gl.tensor, Tally]:
    weights = weights_of(scores, tally.peak)
    return weights, Tally(tally.totals + gl.sum(_stranded(weights), 1), tally.peak)


@gluon.jit
def decayed(weighted: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """``weighted * decay``, skipped by a warp none of whose peaks moved. Gluon cannot branch by warp; PTX can."""
    HELD: gl.constexpr = weighted.shape[1] // 2  # elements of each thread
    factors = _by_row(decay, weighted)[:, None]
    return gl.inline_asm_elementwise(
        _decay_ptx(HELD), _decay_operands(HELD), [weighted, factors], gl.float32, True, HELD
    )


@gluon.jit
def pack(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds to 16 bits, and keeps each pair in its even element.

    Carried round a loop as 16-bit values, the pairs would be split and joined again, which costs as much as rounding.
    """
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,=r,f,f", [weights], gl.int32, False, 2)


@gluon.jit
def as_operand(packed: gl.tensor, dtype: gl.constexpr, C: HopperConstants) -> gl.tensor:
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype.value, True, 2)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, accumulator_layout(C.DIMS), 2))


@gluon.jit
def as_softmax(weighted: gl.tensor, tally: Tally) -> Softmax:
    return Softmax(weighted, _by_row(gl.sum(tally.totals, 1), weighted), _by_row(tally.peak, weighted))


@gluon.jit
def masked_scores(products: gl.tensor, lens: Lens, first_key: gl.tensor, C: HopperConstants) -> Scores:
    """As the portable kernel's, with the cheapest mask for the usual edge: the causal one, once in every item."""
    offsets = gl.arange(0, C.KEYS, gl.SliceLayout(0, products.type.layout))
    scores = to_scores(products, lens, first_key, offsets, C)
    raw, factor = scores.raw, scores.factor
    if not is_plain(scores, lens, first_key, C):
        if factor <= 0:
            raw, factor = raw * factor, gl.cast(1.0, gl.float32)
        # A thread's columns differ from constants by `offsets & 6`. Moving that to the other side of the comparison
        # saves a register for each column.
        fixed, shift = (offsets & ~6)[None, :], first_key + (offsets & 6)[None, :]
        if first_key < lens.common.start:
            raw = gl.where(fixed >= lens.band.start[:, None] - shift, raw, -INF)
        raw = gl.where(fixed < lens.band.stop[:, None] - shift, raw, -INF)
    return Scores(raw, factor)


@gluon.jit
def _highest(scores: Scores) -> gl.tensor:
    return _by_row(gl.max(gl.max(_stranded(scores.raw), 1), 1), scores.raw) * scores.factor


@gluon.jit
def _stranded(block: gl.tensor) -> gl.tensor:
    return block.reshape([block.shape[0], block.shape[1] // _STRANDS, _STRANDS])


@gluon.jit
def _by_row(column: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(column, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@gluon.constexpr_function
def _decay_ptx(held: int) -> str:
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
def _decay_operands(held: int) -> str:
    return ",".join(["=f"] * held + [str(at) for at in range(held)] + ["f"] * held)
