"""From a consumer's accumulators to the output, or to the workspace if the item is one piece of several."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.kernels.arguments import Extent, Lse, Rows, Scoring, Work
from surefoot.attention.kernels.packing import store_lse, unpack
from surefoot.attention.kernels.softmax import Softmax, fold_sinks, normalise
from surefoot.attention.kernels.tickets import Item
from surefoot.attention.kernels.worklist import Tile


@gluon.jit
def write_results(
    state: Softmax,
    v_scale: gl.tensor,
    item: Item,
    tile: Tile,
    scoring: Scoring,
    out: Rows,
    lse: Lse,
    extent: Extent,
    work: Work,
    C: HopperConstants,
) -> None:
    """``tile`` is the consumer's own rows of the item."""
    LAYOUT: gl.constexpr = state.weighted.type.layout
    row = tile.row_start + gl.arange(0, state.total.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = unpack(row, tile, item.kv_head, extent, C)
    values, log2_sum = normalise(fold_sinks(state, scoring, rows, item.piece), v_scale)
    if item.pieces == 1:
        # The four threads that share a row trade elements, so that each stores 16 bytes at a time.
        rounded = gl.convert_layout(values.to(out.base.dtype.element_ty), gl.DotOperandLayout(0, LAYOUT, 4))
        _store_vectors(out.base + rows.token * out.token_stride + rows.head * out.head_stride, rounded, rows.live)
        store_lse(lse, rows, log2_sum)
    else:
        vectors = item.first_vector + (row - item.tile.row_start) * item.pieces
        _store_vectors(work.partial_out + vectors * C.HEAD_DIM, values, rows.live)
        gl.store(work.partial_lse + vectors, log2_sum, mask=rows.live)


@gluon.jit
def _store_vectors(starts: gl.tensor, values: gl.tensor, live: gl.tensor) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(gl.convert_layout(starts, ROWS)[:, None] + dims[None, :], values, gl.convert_layout(live, ROWS)[:, None])
