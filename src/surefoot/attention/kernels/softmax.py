"""The online softmax, in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import Scoring
from surefoot.attention.kernels.packing import Packed
from surefoot.attention.kernels.scores import Scores, weights_of
from surefoot.runtime.kernels.common import INF, LOG2_E, is_given

#: Stands for the peak of no scores. With -inf, a row that has seen nothing would compute -inf - -inf.
FLOOR = tl.constexpr(-1e30)


class Softmax(NamedTuple):
    weighted: tl.tensor  # [rows, dims]: sum of 2^(score - peak) * value
    total: tl.tensor  # [rows]: sum of 2^(score - peak)
    peak: tl.tensor  # [rows]


@triton.jit
def empty_softmax(ROWS: tl.constexpr, DIMS: tl.constexpr) -> Softmax:
    return Softmax(tl.zeros([ROWS, DIMS], tl.float32), tl.zeros([ROWS], tl.float32), tl.full([ROWS], FLOOR, tl.float32))


@triton.jit
def fold_keys(state: Softmax, scores: Scores, values: tl.tensor) -> Softmax:
    """Take in a block of keys: ``scores`` is [rows, keys] and ``values`` [keys, dims]."""
    peak = tl.maximum(state.peak, tl.max(scores.raw, 1) * scores.factor)
    weights, state = weights_of(scores, peak), _moved_to(state, peak)
    weighted = tl.dot(weights.to(values.dtype), values, state.weighted, input_precision="ieee")
    return Softmax(weighted, state.total + tl.sum(weights, 1), peak)


@triton.jit
def fold_partials(state: Softmax, others: Softmax) -> Softmax:
    """Take in softmaxes over other keys, which have an axis of pieces after that of the rows."""
    peak = tl.maximum(state.peak, tl.max(others.peak, 1))
    weights, state = tl.exp2(others.peak - peak[:, None]), _moved_to(state, peak)
    weighted = state.weighted + tl.sum(weights[:, :, None] * others.weighted, 1)
    return Softmax(weighted, state.total + tl.sum(weights * others.total, 1), peak)


@triton.jit
def fold_partial(state: Softmax, other: Softmax) -> Softmax:
    """Take in one. With no sum across threads, every kernel gets the same bits, whatever its layout."""
    peak = tl.maximum(state.peak, other.peak)
    weight, state = tl.exp2(other.peak - peak), _moved_to(state, peak)
    weighted = tl.fma(other.weighted, weight[:, None], state.weighted)
    return Softmax(weighted, tl.fma(other.total, weight, state.total), peak)


@triton.jit
def fold_sinks(state: Softmax, scoring: Scoring, rows: Packed) -> Softmax:
    """Take in each row's score that has no value. It comes last, once a row has all its keys."""
    if is_given(scoring.sinks):
        sinks = tl.load(scoring.sinks + rows.head, mask=rows.live, other=-INF) * LOG2_E
        state = _moved_to(state, tl.maximum(state.peak, sinks))
        state = Softmax(state.weighted, state.total + tl.exp2(sinks - state.peak), state.peak)
    return state


@triton.jit
def normalised(state: Softmax, scale: tl.tensor) -> tl.tensor:
    """The scaled output: zeros for a row that saw nothing."""
    return state.weighted * tl.where(state.total == 0, 0.0, scale / state.total)[:, None]


@triton.jit
def log2_sum_of(state: Softmax) -> tl.tensor:
    """The LSE in base 2: -inf for a row that saw nothing."""
    return state.peak + tl.log2(state.total)


@triton.jit
def _moved_to(state: Softmax, peak: tl.tensor) -> Softmax:
    decay = tl.exp2(state.peak - peak)
    return Softmax(state.weighted * decay[:, None], state.total * decay, peak)
