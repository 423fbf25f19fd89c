"""From a consumer's accumulators to the output, or to the workspace if the item is one piece of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.attention.kernels.arguments import Extent, Lse, Rows, Scoring, Work
from surefoot.attention.kernels.packing import Packed, partial_vectors, store_lse, unpack
from surefoot.attention.kernels.softmax import Softmax, fold_sinks, log2_sum_of, normalised
from surefoot.attention.kernels.tickets import Item
from surefoot.runtime.kernels.common import is_given

_ROWS = gl.constexpr(CONSUMER_ROWS)


class Destination(NamedTuple):
    out: Rows
    lse: Lse
    extent: Extent
    work: Work
    scoring: Scoring  # for its sinks


@gluon.jit
def new_stashes(NUMBER: gl.constexpr, C: HopperConstants) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [NUMBER, _ROWS, C.DIMS], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))


@gluon.jit
def write_result(state: Softmax, scale: gl.tensor, item: Item, to: Destination, C: HopperConstants) -> None:
    out, rows = to.out, _rows_of(state, item, to, C)[1]
    state = fold_sinks(state, to.scoring, rows)
    rounded = normalised(state, scale).to(out.base.dtype.element_ty)
    # The four threads that share a row trade elements, so that together they store whole 32-byte sectors.
    rounded = gl.convert_layout(rounded, gl.DotOperandLayout(0, state.weighted.type.layout, 4))
    _store_vectors(out.base + rows.token * out.token_stride + rows.head * out.head_stride, rounded, rows.live)
    if is_given(to.lse.base):
        store_lse(to.lse, rows, log2_sum_of(state))


@gluon.jit
def write_partial(
    state: Softmax, scale: gl.tensor, item: Item, index: gl.tensor, to: Destination, C: HopperConstants
) -> None:
    row, rows = _rows_of(state, item, to, C)
    vectors = partial_vectors(item, row, index)
    _store_vectors(to.work.partial_out + vectors * C.HEAD_DIM, normalised(state, scale), rows.live)
    gl.store(to.work.partial_lse + vectors, log2_sum_of(state), mask=rows.live)


@gluon.jit
def _rows_of(state: Softmax, item: Item, to: Destination, C: HopperConstants) -> tuple[gl.tensor, Packed]:
    row = item.tile.row_start + gl.arange(0, _ROWS, state.total.type.layout)
    return row, unpack(row, item.tile, item.kv_head, to.extent, C)


@gluon.jit
def _store_vectors(starts: gl.tensor, values: gl.tensor, live: gl.tensor) -> None:
    ROWS: gl.constexpr = gl.SliceLayout(1, values.type.layout)
    dims = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(gl.convert_layout(starts, ROWS)[:, None] + dims[None, :], values, gl.convert_layout(live, ROWS)[:, None])
