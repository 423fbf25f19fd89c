"""Merges two attention results over disjoint keys."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import Extent, Lse, MergeConstants, Rows
from surefoot.attention.kernels.packing import Packed, load_rows, store_result
from surefoot.attention.kernels.softmax import Softmax, empty_softmax, fold_partial, log2_sum_of, normalised
from surefoot.runtime.kernels.common import INF, LOG2_E, follow_previous_kernel


@triton.jit
def merge(
    out_a: Rows, lse_a: Lse, out_b: Rows, lse_b: Lse, out: Rows, lse: Lse, extent: Extent, C: MergeConstants
) -> None:
    """lse = log(e^lse_a + e^lse_b); out = e^(lse_a - lse) * out_a + e^(lse_b - lse) * out_b.

    Grid: blocks of (token, head) pairs.
    """
    follow_previous_kernel(C.PDL)
    pair = tl.program_id(0).to(tl.int64) * C.ROWS + tl.arange(0, C.ROWS)
    rows = Packed(pair // extent.heads, pair % extent.heads, pair // extent.heads < extent.tokens)
    state = _fold(_fold(empty_softmax(C.ROWS, C.DIMS), out_a, lse_a, rows, C), out_b, lse_b, rows, C)
    store_result(out, lse, rows, normalised(state, 1.0), log2_sum_of(state), C)


@triton.jit
def _fold(state: Softmax, out: Rows, lse: Lse, rows: Packed, C: MergeConstants) -> Softmax:
    """A side that saw no keys adds nothing, whatever its output holds."""
    log2_sum = tl.load(lse.base + rows.token * lse.token_stride + rows.head, mask=rows.live, other=-INF) * LOG2_E
    values = tl.where(log2_sum[:, None] == -INF, 0.0, load_rows(out, rows, C).to(tl.float32))
    return fold_partial(state, Softmax(values, 1.0, log2_sum))
