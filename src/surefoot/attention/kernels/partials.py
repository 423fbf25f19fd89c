"""A split's partial results in the workspace. Each is one row's `Softmax` over some of its keys, as it stood."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, FinishConstants, Work
from surefoot.attention.kernels.packing import load_vectors, store_vectors
from surefoot.attention.kernels.softmax import FLOOR, Softmax
from surefoot.attention.kernels.tickets import Item


@triton.jit
def partial_vectors(item: Item, row: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Where these packed rows keep one of the item's partial results."""
    return item.first_vector + (row - item.tile.row_start) * item.partials + index


@triton.jit
def store_partials(work: Work, vectors: tl.tensor, state: Softmax, live: tl.tensor, C: AttendConstants) -> None:
    store_vectors(work.partial_out + vectors * C.HEAD_DIM, state.weighted, live, C)
    store_sums(work, vectors, state, live)


@triton.jit
def store_sums(work: Work, vectors: tl.tensor, state: Softmax, live: tl.tensor) -> None:
    tl.store(work.partial_sums + 2 * vectors, state.total, mask=live)
    tl.store(work.partial_sums + 2 * vectors + 1, state.peak, mask=live)


@triton.jit
def load_partials(work: Work, vectors: tl.tensor, live: tl.tensor, C: FinishConstants) -> Softmax:
    """Those that are not live are empty."""
    weighted, sums = load_vectors(work.partial_out + vectors * C.HEAD_DIM, live, C), work.partial_sums + 2 * vectors
    return Softmax(weighted, tl.load(sums, mask=live, other=0.0), tl.load(sums + 1, mask=live, other=FLOOR))
