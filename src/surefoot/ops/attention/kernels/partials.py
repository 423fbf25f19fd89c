"""Split-KV's partial results in the workspace. Each is one row's `SoftmaxState` over some of its keys."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import AttendConstants, CombineConstants, WorkList
from surefoot.ops.attention.kernels.packing import at_columns, store_vectors
from surefoot.ops.attention.kernels.scheduler import WorkItem
from surefoot.ops.attention.kernels.softmax import EMPTY_MAX, SoftmaxState


@triton.jit
def partial_vectors(item: WorkItem, row: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Where these packed rows keep one of the item's partial results."""
    return item.first_vector + (row - item.tile.row_start) * item.partials + index


@triton.jit
def store_partials(
    work: WorkList, vectors: tl.tensor, state: SoftmaxState, valid: tl.tensor, C: AttendConstants
) -> None:
    store_vectors(work.partial_out + vectors * C.HEAD_DIM_V, state.acc, valid, C.HEAD_DIM_V)
    store_sums(work, vectors, state, valid)


@triton.jit
def store_sums(work: WorkList, vectors: tl.tensor, state: SoftmaxState, valid: tl.tensor) -> None:
    tl.store(work.partial_sums + 2 * vectors, state.row_sum, mask=valid)
    tl.store(work.partial_sums + 2 * vectors + 1, state.row_max, mask=valid)


@triton.jit
def load_partials(
    work: WorkList, vectors: tl.tensor, columns: tl.tensor, valid: tl.tensor, C: CombineConstants
) -> SoftmaxState:
    """Those that are not valid are empty."""
    pointers, mask = at_columns(work.partial_out + vectors * C.HEAD_DIM_V, valid, columns, C.HEAD_DIM_V)
    acc = tl.load(pointers, mask=mask, other=0.0)
    sums = work.partial_sums + 2 * vectors
    return SoftmaxState(acc, tl.load(sums, mask=valid, other=0.0), tl.load(sums + 1, mask=valid, other=EMPTY_MAX))
