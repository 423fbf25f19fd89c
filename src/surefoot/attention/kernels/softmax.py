"""The online softmax, in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

#: Stands for the peak of no scores. With -inf, a row that has seen nothing would compute -inf - -inf.
_FLOOR = tl.constexpr(-1e30)


class Softmax(NamedTuple):
    weighted: tl.tensor  # [rows, dims]: sum of 2^(score - peak) * value
    total: tl.tensor  # [rows]: sum of 2^(score - peak)
    peak: tl.tensor  # [rows]


@triton.jit
def empty_softmax(ROWS: tl.constexpr, DIMS: tl.constexpr) -> Softmax:
    return Softmax(
        tl.zeros([ROWS, DIMS], tl.float32), tl.zeros([ROWS], tl.float32), tl.full([ROWS], _FLOOR, tl.float32)
    )


@triton.jit
def fold_keys(state: Softmax, scores: tl.tensor, values: tl.tensor) -> Softmax:
    """Take in a block of keys: ``scores`` is [rows, keys] and ``values`` [keys, dims]."""
    weights, state = _reweigh(state, scores)
    weighted = tl.dot(weights.to(values.dtype), values, state.weighted, input_precision="ieee")
    return Softmax(weighted, state.total, state.peak)


@triton.jit
def fold_partials(state: Softmax, log2_sums: tl.tensor, outputs: tl.tensor) -> Softmax:
    """Take in results over other keys: ``log2_sums`` is [rows, pieces] and ``outputs`` [rows, pieces, dims]."""
    weights, state = _reweigh(state, log2_sums)
    return Softmax(state.weighted + tl.sum(weights[:, :, None] * outputs, 1), state.total, state.peak)


@triton.jit
def fold_sinks(state: Softmax, sinks: tl.tensor) -> Softmax:
    """Take in one score per row that has no value."""
    _, state = _reweigh(state, sinks[:, None])
    return state


@triton.jit
def normalise(state: Softmax, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scaled output and the base-2 LSE: zeros and -inf for a row that saw nothing."""
    factor = tl.where(state.total == 0, 0.0, scale / state.total)
    return state.weighted * factor[:, None], state.peak + tl.log2(state.total)


@triton.jit
def _reweigh(state: Softmax, scores: tl.tensor) -> tuple[tl.tensor, Softmax]:
    """The weights of new scores, and the state moved to their peak and with them in its total."""
    peak = tl.maximum(state.peak, tl.max(scores, 1))
    weights = tl.exp2(scores - peak[:, None])
    decay = tl.exp2(state.peak - peak)
    return weights, Softmax(state.weighted * decay[:, None], state.total * decay + tl.sum(weights, 1), peak)
