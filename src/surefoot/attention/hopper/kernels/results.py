"""From a consumer's accumulators to the output, or to the workspace if the item is one piece of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.hopper.kernels.stash import Stash, get, put
from surefoot.attention.kernels.arguments import Extent, Lse, Rows, Scoring, Work
from surefoot.attention.kernels.packing import Packed, store_lse, unpack
from surefoot.attention.kernels.partials import partial_vectors, store_sums
from surefoot.attention.kernels.softmax import Softmax, fold_partial, fold_sinks, log2_sum_of, normalised
from surefoot.attention.kernels.tickets import Item
from surefoot.runtime.kernels.common import is_given


class Destination(NamedTuple):
    out: Rows
    lse: Lse
    extent: Extent
    work: Work
    scoring: Scoring  # for its sinks
    stash: Stash | tuple[()]  # only with batch invariance


@gluon.jit
def close_segment(state: Softmax, item: Item, index: gl.tensor, to: Destination, C: HopperConstants) -> gl.tensor:
    """For each of an item's segments but the last. Returns junk in place of the accumulator, so as to reuse that."""
    if item.partials == 1:
        state = _with_earlier_segments(state, index, to.stash)
        put(to.stash, state)
    else:
        _write_partial(state, item, index, to, C)
    return state.weighted


@gluon.jit
def write_results(
    state: Softmax, v_scale: gl.tensor, item: Item, index: gl.tensor, to: Destination, C: HopperConstants
) -> None:
    """``state`` is over all the item's keys, or with batch invariance over its last segment, which has this index."""
    out, rows = to.out, _rows_of(state, item, to, C)[1]
    if item.partials == 1:
        if C.INVARIANT:
            state = _with_earlier_segments(state, index, to.stash)
        state = fold_sinks(state, to.scoring, rows)
        rounded = normalised(state, v_scale).to(out.base.dtype.element_ty)
        # The four threads that share a row trade elements, so that together they store whole 32-byte sectors.
        rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, state.weighted.type.layout, 4))
        _store_vectors(out.base + rows.token * out.token_stride + rows.head * out.head_stride, rounded, rows.live)
        if is_given(to.lse.base):
            store_lse(to.lse, rows, log2_sum_of(state))
    else:
        _write_partial(state, item, index, to, C)


@gluon.jit
def _with_earlier_segments(state: Softmax, index: gl.tensor, stash: Stash) -> Softmax:
    """Folding the first into an empty softmax would change no bit."""
    if index > 0:
        state = fold_partial(get(stash, state), state)
    return state


@gluon.jit
def _write_partial(state: Softmax, item: Item, index: gl.tensor, to: Destination, C: HopperConstants) -> None:
    row, rows = _rows_of(state, item, to, C)
    vectors = partial_vectors(item, row, index)
    _store_vectors(to.work.partial_out + vectors * C.HEAD_DIM, state.weighted, rows.live)
    store_sums(to.work, vectors, state, rows.live)


@gluon.jit
def _rows_of(state: Softmax, item: Item, to: Destination, C: HopperConstants) -> tuple[gl.tensor, Packed]:
    row = item.tile.row_start + gl.arange(0, state.total.shape[0], state.total.type.layout)
    return row, unpack(row, item.tile, item.kv_head, to.extent, C)


@gluon.jit
def _store_vectors(starts: gl.tensor, values: gl.tensor, live: gl.tensor) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(gl.convert_layout(starts, ROWS)[:, None] + dims[None, :], values, gl.convert_layout(live, ROWS)[:, None])
