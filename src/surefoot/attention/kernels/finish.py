"""Writes the rows that `attend` left: those of split tiles, and the padding."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import Extent, FinishConstants, Lane, Lse, Rows
from surefoot.attention.kernels.packing import Packed, load_vectors, partial_addresses, store_result, unpack
from surefoot.attention.kernels.softmax import empty_softmax, fold_partials, normalise
from surefoot.attention.kernels.worklist import Counts, load_counts, load_split, slot_of_piece
from surefoot.runtime.kernels.common import INF, follow_previous_kernel, is_given


@triton.jit
def finish(out: Rows, lse: Lse, extent: Extent, decode: Lane, prefill: Lane, C: FinishConstants) -> None:
    """out = sum(2^lse_i * out_i) / sum(2^lse_i) over the pieces of each split, always in the same order.

    Grid: any; the programs take the work in turn. ``prefill`` has no slots if that lane was not launched.
    """
    follow_previous_kernel(C.PDL)
    decode_counts, prefill_counts = load_counts(decode), load_counts(prefill)
    # A decode split has few rows and many pieces; a prefill split, the reverse.
    _merge_splits(out, lse, extent, decode, decode_counts, C.DECODE_ROWS, 1, C.VECTORS, C)
    if is_given(prefill.partial_out):
        _merge_splits(out, lse, extent, prefill, prefill_counts, C.PREFILL_ROWS, C.VECTORS // 2, 2, C)
    _clear_padding(out, lse, extent, decode_counts.tokens, C)


@triton.jit
def _merge_splits(
    out: Rows,
    lse: Lse,
    extent: Extent,
    lane: Lane,
    counts: Counts,
    TILE_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
    C: FinishConstants,
) -> None:
    """A unit of work is ROWS rows of one split for one KV head, merged PIECES pieces at a time."""
    units = counts.splits * extent.heads * tl.cdiv(counts.split_rows, ROWS)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        kv_head = unit % extent.heads
        split = load_split(lane, unit // extent.heads % counts.splits)
        row = unit // (extent.heads * counts.splits) * ROWS + tl.arange(0, ROWS)
        rows = unpack(split.row_start + row, split.row_stop, split.first_token, kv_head, extent, C)

        state = empty_softmax(ROWS, C.DIMS)
        for first in range(0, split.pieces, PIECES):
            piece = first + tl.arange(0, PIECES)[None, :]
            live = rows.live[:, None] & (piece < split.pieces)
            slot = slot_of_piece(split.first_slot, piece)
            vectors, sums = partial_addresses(lane, slot, kv_head, row[:, None], extent, TILE_ROWS, C)
            state = fold_partials(state, tl.load(sums, mask=live, other=-INF), load_vectors(vectors, live, C))
        values, log2_sum = normalise(state, 1.0)
        store_result(out, lse, rows, values, log2_sum, C)


@triton.jit
def _clear_padding(out: Rows, lse: Lse, extent: Extent, first_token: tl.tensor, C: FinishConstants) -> None:
    heads = extent.heads * C.GROUP
    zeros, nothing = tl.zeros([C.VECTORS, C.DIMS], tl.float32), tl.full([C.VECTORS], -INF, tl.float32)
    for token in range(first_token + tl.program_id(0), extent.tokens, tl.num_programs(0)):
        for first in range(0, heads, C.VECTORS):
            head = first + tl.arange(0, C.VECTORS)
            store_result(out, lse, Packed(token + tl.zeros_like(head), head, head < heads), zeros, nothing, C)
