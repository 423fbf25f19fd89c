"""From a consumer's accumulators to the output, or to the workspace if the item is one split of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.attention.kernels.arguments import GqaSizes, HeadTensor, Lse, ScoreArgs, WorkList
from surefoot.ops.attention.kernels.hopper.arguments import HopperConstants
from surefoot.ops.attention.kernels.hopper.items import Item
from surefoot.ops.attention.kernels.hopper.shared_state import SharedState, load_state, store_state
from surefoot.ops.attention.kernels.hopper.softmax import by_row
from surefoot.ops.attention.kernels.packing import row_starts, store_lse, unpack
from surefoot.ops.attention.kernels.partials import partial_vectors, store_sums
from surefoot.ops.attention.kernels.softmax import SoftmaxState, add_sinks, lse2_of, merge_state, normalised
from surefoot.runtime.kernels.common import is_given


class EpilogueArgs(NamedTuple):
    out: HeadTensor
    lse: Lse
    sizes: GqaSizes
    work: WorkList
    score_args: ScoreArgs  # for its sinks
    shared: gl.tuple  # with batch invariance, a `SharedState` for each piece of V


@gluon.jit
def close_segment(state: SoftmaxState, item: Item, index: gl.tensor, to: EpilogueArgs, C: HopperConstants) -> gl.tuple:
    """For each of an item's segments but the last. Returns junk in place of the accumulators, so as to reuse those."""
    accs: gl.tuple = ()
    for piece in gl.static_range(len(state.acc)):
        own = _piece_of(state, piece)
        if item.partials == 1:
            own = _with_earlier_segments(own, index, to.shared[piece])
            store_state(to.shared[piece], own)
        else:
            _write_partial(own, piece * state.acc[0].shape[1], item, index, to, C)
        accs = accs + (own.acc,)  # noqa: RUF005
    return accs


@gluon.jit
def epilogue(
    state: SoftmaxState,
    FIRST: gl.constexpr,
    v_scale: gl.tensor,
    item: Item,
    index: gl.tensor,
    to: EpilogueArgs,
    C: HopperConstants,
) -> None:
    """``state`` is over all the item's keys, or with batch invariance over its last segment, which has this index.

    Its `acc` is a tuple of V's pieces, from the column FIRST on.
    """
    WIDTH: gl.constexpr = state.acc[0].shape[1]
    if item.partials == 1:
        for piece in gl.static_range(len(state.acc)):
            own = _piece_of(state, piece)
            if C.INVARIANT:
                own = _with_earlier_segments(own, index, to.shared[piece])
            _write_result(own, FIRST + piece * WIDTH, v_scale, item, to, C)
    else:
        for piece in gl.static_range(len(state.acc)):
            _write_partial(_piece_of(state, piece), FIRST + piece * WIDTH, item, index, to, C)


@gluon.jit
def _piece_of(state: SoftmaxState, PIECE: gl.constexpr) -> SoftmaxState:
    acc = state.acc[PIECE]
    return SoftmaxState(acc, by_row(state.row_sum, acc), by_row(state.row_max, acc))


@gluon.jit
def _with_earlier_segments(state: SoftmaxState, index: gl.tensor, shared: SharedState) -> SoftmaxState:
    """Merging the first into an empty softmax would change no bit."""
    if index > 0:
        state = merge_state(load_state(shared, state), state)
    return state


@gluon.jit
def _write_result(
    state: SoftmaxState, FIRST: gl.constexpr, v_scale: gl.tensor, item: Item, to: EpilogueArgs, C: HopperConstants
) -> None:
    out, rows = to.out, unpack(_rows_of(state, item), item.tile, item.kv_head, to.sizes)
    state = add_sinks(state, to.score_args, rows)
    rounded = normalised(state, v_scale).to(out.base.dtype.element_ty)
    if not C.SWAP_AB:  # the four threads that share a row trade elements, so that they store whole 32-byte sectors
        rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, state.acc.type.layout, 4))
    _store_columns(row_starts(out, rows), rounded, rows.valid, FIRST, C)
    if FIRST == 0 and is_given(to.lse.base):
        store_lse(to.lse, rows, lse2_of(state))


@gluon.jit
def _write_partial(
    state: SoftmaxState, FIRST: gl.constexpr, item: Item, index: gl.tensor, to: EpilogueArgs, C: HopperConstants
) -> None:
    row = _rows_of(state, item)
    vectors, valid = partial_vectors(item, row, index), row < item.tile.row_stop
    _store_columns(to.work.partial_out + vectors * C.HEAD_DIM_V, state.acc, valid, FIRST, C)
    if FIRST == 0:
        store_sums(to.work, vectors, state, valid)


@gluon.jit
def _rows_of(state: SoftmaxState, item: Item) -> gl.tensor:
    return item.tile.row_start + gl.arange(0, state.row_sum.shape[0], state.row_sum.type.layout)


@gluon.jit
def _store_columns(
    starts: gl.tensor, values: gl.tensor, valid: gl.tensor, FIRST: gl.constexpr, C: HopperConstants
) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = FIRST + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))[None, :]
    pointers, mask = gl.convert_layout(starts, BY_ROW)[:, None] + dims, gl.convert_layout(valid, BY_ROW)[:, None]
    gl.store(pointers, values, mask & (dims < C.HEAD_DIM_V) if FIRST + values.shape[1] > C.HEAD_DIM_V else mask)
