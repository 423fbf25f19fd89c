"""Merges two attention results over disjoint keys."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import HeadTensor, Lse, MergeConstants, Sizes
from surefoot.ops.attention.kernels.packing import PackedRows, load_vectors, row_starts, store_result
from surefoot.ops.attention.kernels.softmax import SoftmaxState, empty_softmax, lse2_of, merge_state, normalised
from surefoot.runtime.kernels.common import INF, LOG2_E
from surefoot.runtime.kernels.pdl import pdl_sync


@triton.jit
def merge(
    out_a: HeadTensor,
    lse_a: Lse,
    out_b: HeadTensor,
    lse_b: Lse,
    out: HeadTensor,
    lse: Lse,
    sizes: Sizes,
    C: MergeConstants,
) -> None:
    """lse = log(e^lse_a + e^lse_b); out = e^(lse_a - lse) * out_a + e^(lse_b - lse) * out_b.

    Grid: blocks of (token, head) pairs.
    """
    pdl_sync(C.PDL)
    pair = tl.program_id(0).to(tl.int64) * C.BLOCK_M + tl.arange(0, C.BLOCK_M)
    rows = PackedRows(pair // sizes.heads, pair % sizes.heads, pair // sizes.heads < sizes.tokens)
    state = _merge(_merge(empty_softmax(C.BLOCK_M, C.BLOCK_DV), out_a, lse_a, rows, C), out_b, lse_b, rows, C)
    store_result(out, lse, rows, normalised(state, 1.0), lse2_of(state), C)


@triton.jit
def _merge(state: SoftmaxState, out: HeadTensor, lse: Lse, rows: PackedRows, C: MergeConstants) -> SoftmaxState:
    """A side that saw no keys adds nothing, whatever its output holds. FlashAttention-2 marks one with +inf."""
    given = tl.load(lse.base + rows.token * lse.token_stride + rows.head, mask=rows.valid, other=-INF)
    lse2 = tl.where(given == INF, -INF, given * LOG2_E)
    values = load_vectors(row_starts(out, rows), rows.valid, C.HEAD_DIM_V, C.BLOCK_DV).to(tl.float32)
    return merge_state(state, SoftmaxState(tl.where(lse2[:, None] == -INF, 0.0, values), 1.0, lse2))
