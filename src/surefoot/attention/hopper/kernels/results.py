"""From a consumer's accumulators to the output, or to the workspace if the item is one piece of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.kernels.arguments import Extent, Lse, Rows, Scoring, Work
from surefoot.attention.kernels.packing import store_lse, unpack
from surefoot.attention.kernels.softmax import Softmax, fold_sinks, log2_sum_of, normalised
from surefoot.attention.kernels.tickets import Item
from surefoot.runtime.kernels.common import is_given


class Destination(NamedTuple):
    out: Rows
    lse: Lse
    extent: Extent
    work: Work
    scoring: Scoring  # for its sinks


@gluon.jit
def write_results(state: Softmax, v_scale: gl.tensor, item: Item, to: Destination, C: HopperConstants) -> None:
    tile, out, work = item.tile, to.out, to.work
    LAYOUT: gl.constexpr = state.weighted.type.layout
    row = tile.row_start + gl.arange(0, state.total.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = unpack(row, tile, item.kv_head, to.extent, C)
    state = fold_sinks(state, to.scoring, rows, item.piece)
    values = normalised(state, v_scale)
    if item.pieces == 1:
        # The four threads that share a row trade elements, so that together they store whole 32-byte sectors.
        rounded = gl.convert_layout(values.to(out.base.dtype.element_ty), gl.DotOperandLayout(0, LAYOUT, 4))
        _store_vectors(out.base + rows.token * out.token_stride + rows.head * out.head_stride, rounded, rows.live)
        if is_given(to.lse.base):
            store_lse(to.lse, rows, log2_sum_of(state))
    else:
        vectors = item.first_vector + (row - tile.row_start) * item.pieces
        _store_vectors(work.partial_out + vectors * C.HEAD_DIM, values, rows.live)
        gl.store(work.partial_lse + vectors, log2_sum_of(state), mask=rows.live)


@gluon.jit
def _store_vectors(starts: gl.tensor, values: gl.tensor, live: gl.tensor) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(gl.convert_layout(starts, ROWS)[:, None] + dims[None, :], values, gl.convert_layout(live, ROWS)[:, None])
