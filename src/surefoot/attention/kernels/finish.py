"""Writes the rows that the attention kernels left: those of split tiles, and the padding."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import (
    Extent,
    FinishConstants,
    Lse,
    Pool,
    Rows,
    Scoring,
    Table,
    Visibility,
    Work,
)
from surefoot.attention.kernels.packing import Packed, store_result, unpack
from surefoot.attention.kernels.paging import scale_of
from surefoot.attention.kernels.partials import load_partials
from surefoot.attention.kernels.segments import count_segments
from surefoot.attention.kernels.softmax import (
    Softmax,
    empty_softmax,
    fold_partial,
    fold_partials,
    fold_sinks,
    log2_sum_of,
    normalised,
)
from surefoot.attention.kernels.tickets import reachable_stop
from surefoot.attention.kernels.worklist import (
    DECODE,
    PREFILL,
    Counts,
    entry,
    load_counts,
    load_pieces,
    load_tile,
    read,
    vector_of,
    with_keys,
)
from surefoot.runtime.kernels.common import INF, admit_next_kernel, wait_for_previous_kernel


@triton.jit
def finish(
    v: Pool,
    table: Table,
    visibility: Visibility,
    out: Rows,
    lse: Lse,
    extent: Extent,
    work: Work,
    scoring: Scoring,
    C: FinishConstants,
) -> None:
    """Folds each split's partial results into one softmax, always in the same order, and ends it as `attend` would.

    Grid: any; the programs take the work in turn. One with none leaves without waiting, to make room on its SM.
    """
    admit_next_kernel(C.PDL)
    decode, prefill = load_counts(work, DECODE), load_counts(work, PREFILL)
    arguments = v, table, visibility, out, lse, extent, work, scoring
    for lane in range(2):
        # The lanes are dealt from opposite ends, so that a few splits in each are merged side by side.
        if lane == DECODE:
            counts, turn = decode, tl.program_id(0)
        else:
            counts, turn = prefill, tl.num_programs(0) - 1 - tl.program_id(0)
        if counts.split_partials <= 4:
            _merge_splits(arguments, lane, counts, turn, 4, C)
        elif counts.split_partials <= 8:
            _merge_splits(arguments, lane, counts, turn, 8, C)
        else:
            _merge_splits(arguments, lane, counts, turn, C.VECTORS, C)
    _clear_padding(out, lse, extent, decode.tokens, C)
    if tl.program_id(0) == 0:
        wait_for_previous_kernel(C.PDL)
        tl.store(work.claims + tl.arange(0, 2), 0)


@triton.jit
def _merge_splits(
    arguments: tl.tuple, lane: tl.tensor, counts: Counts, turn: tl.tensor, AT_ONCE: tl.constexpr, C: FinishConstants
) -> None:
    """A unit of work is ROWS rows of one split for one KV head, whose partial results are loaded AT_ONCE at a time."""
    ROWS: tl.constexpr = C.VECTORS // AT_ONCE
    v, table, visibility, out, lse, extent, work, scoring = arguments
    units = counts.splits * extent.heads * tl.cdiv(counts.split_rows, ROWS)
    for unit in range(turn, units, tl.num_programs(0)):
        kv_head, record = unit % extent.heads, read(work.splits + entry(lane, unit // extent.heads % counts.splits))
        tile, pieces = load_tile(work, record), load_pieces(work, record)
        row = tile.row_start + unit // (extent.heads * counts.splits) * ROWS + tl.arange(0, ROWS)
        rows = unpack(row, tile, kv_head, extent, C)
        stored = pieces.partials
        if C.INVARIANT:  # no worker visits a segment past the end of the table
            stored = count_segments(with_keys(tile, tile.key_start, reachable_stop(tile, table)), visibility)
        wait_for_previous_kernel(C.PDL)

        state, scale, vectors = empty_softmax(ROWS, C.DIMS), scale_of(v), vector_of(tile, pieces, kv_head, row)
        for first in range(0, stored, AT_ONCE):
            state = _fold_stored(state, work, vectors + first, tl.where(rows.live, stored - first, 0), AT_ONCE, C)
        state = fold_sinks(state, scoring, rows)
        store_result(out, lse, rows, normalised(state, scale), log2_sum_of(state), C)


@triton.jit
def _fold_stored(
    state: Softmax, work: Work, vectors: tl.tensor, left: tl.tensor, AT_ONCE: tl.constexpr, C: FinishConstants
) -> Softmax:
    """Each row has ``left`` partial results from its vector on. With batch invariance they go in one by one."""
    if C.INVARIANT:
        loaded = ()
        for index in tl.static_range(AT_ONCE):
            loaded += (load_partials(work, vectors + index, index < left, C),)  # type: ignore[assignment]
        for index in tl.static_range(AT_ONCE):
            state = fold_partial(state, Softmax(*loaded[index]))
    else:
        index = tl.arange(0, AT_ONCE)[None, :]
        state = fold_partials(state, load_partials(work, vectors[:, None] + index, index < left[:, None], C))
    return state


@triton.jit
def _clear_padding(out: Rows, lse: Lse, extent: Extent, first_token: tl.tensor, C: FinishConstants) -> None:
    heads = extent.heads * C.GROUP
    zeros, nothing = tl.zeros([C.VECTORS, C.DIMS], tl.float32), tl.full([C.VECTORS], -INF, tl.float32)
    for token in range(first_token + tl.program_id(0), extent.tokens, tl.num_programs(0)):
        wait_for_previous_kernel(C.PDL)
        for first in range(0, heads, C.VECTORS):
            head = first + tl.arange(0, C.VECTORS)
            store_result(out, lse, Packed(token + tl.zeros_like(head), head, head < heads), zeros, nothing, C)
