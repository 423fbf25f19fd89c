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
def fold_partials(state: Softmax, log2_sums: tl.tensor, outputs: tl.tensor) -> Softmax:
    """Take in results over other keys: ``log2_sums`` is [rows, pieces] and ``outputs`` [rows, pieces, dims]."""
    peak = tl.maximum(state.peak, tl.max(log2_sums, 1))
    weights, state = tl.exp2(log2_sums - peak[:, None]), _moved_to(state, peak)
    return Softmax(state.weighted + tl.sum(weights[:, :, None] * outputs, 1), state.total + tl.sum(weights, 1), peak)


@triton.jit
def fold_partial(state: Softmax, log2_sum: tl.tensor, output: tl.tensor) -> Softmax:
    """Take in one such result. With no sum across threads, every kernel gets the same bits, whatever its layout."""
    peak = tl.maximum(state.peak, log2_sum)
    weight, state = tl.exp2(log2_sum - peak), _moved_to(state, peak)
    return Softmax(tl.fma(output, weight[:, None], state.weighted), state.total + weight, peak)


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
