"""From a consumer's accumulators to the output, or to the workspace if the item is one piece of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.kernels.arguments import Extent, Lse, Rows, Scoring, Work
from surefoot.attention.kernels.packing import store_lse, unpack
from surefoot.attention.kernels.softmax import Softmax, fold_sinks, normalise
from surefoot.attention.kernels.tickets import Item


class Destination(NamedTuple):
    out: Rows
    lse: Lse
    extent: Extent
    work: Work
    scoring: Scoring  # for its sinks


@gluon.jit
def not_before_now(value: gl.tensor) -> gl.tensor:
    """Keeps what is computed from ``value`` inside a rare branch. Lifted out of the loop, it would take registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """Shows ptxas that a warp's threads agree, so that a loop up to ``value`` can use the uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def write_results(state: Softmax, v_scale: gl.tensor, item: Item, to: Destination, C: HopperConstants) -> None:
    tile, out, work = item.tile, to.out, to.work
    LAYOUT: gl.constexpr = state.weighted.type.layout
    row = not_before_now(tile.row_start) + gl.arange(0, state.total.shape[0], gl.SliceLayout(1, LAYOUT))
    rows = unpack(row, tile, item.kv_head, to.extent, C)
    values, log2_sum = normalise(fold_sinks(state, to.scoring, rows, item.piece), v_scale)
    if item.pieces == 1:
        # The four threads that share a row trade elements, so that together they store whole 32-byte sectors.
        rounded = gl.convert_layout(values.to(out.base.dtype.element_ty), gl.DotOperandLayout(0, LAYOUT, 4))
        _store_vectors(out.base + rows.token * out.token_stride + rows.head * out.head_stride, rounded, rows.live)
        store_lse(to.lse, rows, log2_sum)
    else:
        vectors = item.first_vector + (row - tile.row_start) * item.pieces
        _store_vectors(work.partial_out + vectors * C.HEAD_DIM, values, rows.live)
        gl.store(work.partial_lse + vectors, log2_sum, mask=rows.live)


@gluon.jit
def _store_vectors(starts: gl.tensor, values: gl.tensor, live: gl.tensor) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(gl.convert_layout(starts, ROWS)[:, None] + dims[None, :], values, gl.convert_layout(live, ROWS)[:, None])
