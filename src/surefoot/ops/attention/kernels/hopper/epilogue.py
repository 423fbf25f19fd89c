"""From a consumer's accumulators to the output, or to the workspace if the item is one split of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.attention.kernels.arguments import GqaSizes, HeadTensor, Lse, ScoreArgs, WorkList
from surefoot.ops.attention.kernels.hopper.arguments import HopperConstants
from surefoot.ops.attention.kernels.hopper.shared_state import SharedState, load_state, store_state
from surefoot.ops.attention.kernels.packing import row_starts, store_lse, unpack
from surefoot.ops.attention.kernels.partials import partial_vectors, store_sums
from surefoot.ops.attention.kernels.scheduler import WorkItem
from surefoot.ops.attention.kernels.softmax import SoftmaxState, add_sinks, lse2_of, merge_state, normalised
from surefoot.runtime.kernels.common import is_given


class EpilogueArgs(NamedTuple):
    out: HeadTensor
    lse: Lse
    sizes: GqaSizes
    work: WorkList
    score_args: ScoreArgs  # for its sinks
    shared: SharedState | tuple[()]  # only with batch invariance


@gluon.jit
def close_segment(
    state: SoftmaxState, item: WorkItem, index: gl.tensor, to: EpilogueArgs, C: HopperConstants
) -> gl.tensor:
    """For each of an item's segments but the last. Returns junk in place of the accumulator, so as to reuse that."""
    if item.partials == 1:
        state = _with_earlier_segments(state, index, to.shared)
        store_state(to.shared, state)
    else:
        _write_partial(state, item, index, to, C)
    return state.acc


@gluon.jit
def epilogue(
    state: SoftmaxState, v_scale: gl.tensor, item: WorkItem, index: gl.tensor, to: EpilogueArgs, C: HopperConstants
) -> None:
    """``state`` is over all the item's keys, or with batch invariance over its last segment, which has this index."""
    if item.partials == 1:
        out, rows = to.out, unpack(_rows_of(state, item), item.tile, item.kv_head, to.sizes)
        if C.INVARIANT:
            state = _with_earlier_segments(state, index, to.shared)
        state = add_sinks(state, to.score_args, rows)
        rounded = normalised(state, v_scale).to(out.base.dtype.element_ty)
        # The four threads that share a row trade elements, so that together they store whole 32-byte sectors.
        rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, state.acc.type.layout, 4))
        _store_vectors(row_starts(out, rows), rounded, rows.valid)
        if is_given(to.lse.base):
            store_lse(to.lse, rows, lse2_of(state))
    else:
        _write_partial(state, item, index, to, C)


@gluon.jit
def _with_earlier_segments(state: SoftmaxState, index: gl.tensor, shared: SharedState) -> SoftmaxState:
    """Merging the first into an empty softmax would change no bit."""
    if index > 0:
        state = merge_state(load_state(shared, state), state)
    return state


@gluon.jit
def _write_partial(state: SoftmaxState, item: WorkItem, index: gl.tensor, to: EpilogueArgs, C: HopperConstants) -> None:
    row = _rows_of(state, item)
    vectors, valid = partial_vectors(item, row, index), row < item.tile.row_stop
    _store_vectors(to.work.partial_out + vectors * C.HEAD_DIM_V, state.acc, valid)
    store_sums(to.work, vectors, state, valid)


@gluon.jit
def _rows_of(state: SoftmaxState, item: WorkItem) -> gl.tensor:
    return item.tile.row_start + gl.arange(0, state.row_sum.shape[0], state.row_sum.type.layout)


@gluon.jit
def _store_vectors(starts: gl.tensor, values: gl.tensor, valid: gl.tensor) -> None:
    BLOCK_M: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(
        gl.convert_layout(starts, BLOCK_M)[:, None] + dims[None, :], values, gl.convert_layout(valid, BLOCK_M)[:, None]
    )
