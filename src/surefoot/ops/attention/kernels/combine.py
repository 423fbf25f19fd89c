"""Split-KV's combine step. It writes the rows that the attention kernels left: split tiles, and the padding."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import (
    BlockTable,
    CombineConstants,
    GqaSizes,
    HeadTensor,
    Lse,
    MaskArgs,
    Scale,
    ScoreArgs,
    WorkList,
)
from surefoot.ops.attention.kernels.packing import PackedRows, at_columns, row_starts, store_lse, store_result, unpack
from surefoot.ops.attention.kernels.paging import scale_of
from surefoot.ops.attention.kernels.partials import load_partials
from surefoot.ops.attention.kernels.scheduler import reachable_stop
from surefoot.ops.attention.kernels.segments import count_segments
from surefoot.ops.attention.kernels.softmax import (
    SoftmaxState,
    add_sinks,
    empty_softmax,
    lse2_of,
    merge_state,
    merge_states,
    normalised,
)
from surefoot.ops.attention.kernels.worklist import (
    DECODE,
    PREFILL,
    Counts,
    entry,
    load_counts,
    load_splits,
    load_tile,
    read,
    vector_of,
    with_keys,
)
from surefoot.runtime.kernels.common import INF, is_given
from surefoot.runtime.kernels.own_code import prefetch_own_code
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def combine(
    v_scale: Scale,
    table: BlockTable,
    mask_args: MaskArgs,
    out: HeadTensor,
    lse: Lse,
    sizes: GqaSizes,
    work: WorkList,
    score_args: ScoreArgs,
    C: CombineConstants,
) -> None:
    """Merges each split tile's partial results, always in the same order, and writes them as `attend` would.

    Grid: any; the programs take the work in turn. One with none leaves without waiting, to make room on its SM.
    """
    if C.PREFETCH_CODE:
        prefetch_own_code()
    pdl_launch_dependents(C.PDL)
    decode, prefill = load_counts(work, DECODE), load_counts(work, PREFILL)
    arguments = v_scale, table, mask_args, out, lse, sizes, work, score_args
    for queue in range(2):
        # The queues are dealt from opposite ends, so that a few split tiles in each are merged side by side.
        if queue == DECODE:
            counts, turn = decode, tl.program_id(0)
        else:
            counts, turn = prefill, tl.num_programs(0) - 1 - tl.program_id(0)
        if counts.split_partials <= 4:
            _combine_queue(arguments, queue, counts, turn, 4, C)
        elif counts.split_partials <= 8:
            _combine_queue(arguments, queue, counts, turn, 8, C)
        elif C.INVARIANT or counts.split_partials <= 32:
            _combine_queue(arguments, queue, counts, turn, 16 if C.INVARIANT else 32, C)
        else:
            _combine_queue(arguments, queue, counts, turn, 128, C)
    _clear_padding(out, lse, sizes, decode.tokens, C)
    if tl.program_id(0) == 0:
        pdl_wait(C.PDL)
        tl.store(work.claims + tl.arange(0, 2), 0)


@triton.jit
def _combine_queue(
    arguments: tl.tuple, queue: tl.tensor, counts: Counts, turn: tl.tensor, AT_ONCE: tl.constexpr, C: CombineConstants
) -> None:
    """A unit of work is BLOCK_M rows of a split tile for one KV head. Their partial results load AT_ONCE at a time.

    Each load waits for the one before, so where one row's do not fit, programs share its columns.
    """
    COLUMNS: tl.constexpr = min(C.BLOCK_DV, C.ELEMENTS // AT_ONCE)
    BLOCK_M: tl.constexpr = C.ELEMENTS // AT_ONCE // COLUMNS
    PARTS: tl.constexpr = (C.HEAD_DIM_V + COLUMNS - 1) // COLUMNS
    v_scale, table, mask_args, out, lse, sizes, work, score_args = arguments
    units = counts.split_tiles * sizes.heads * tl.cdiv(counts.split_rows, BLOCK_M)
    for part in range(turn, units * PARTS, tl.num_programs(0)):
        unit, columns = part // PARTS, part % PARTS * COLUMNS + tl.arange(0, COLUMNS)
        kv_head, record = (
            unit % sizes.heads,
            read(work.split_tiles + entry(queue, unit // sizes.heads % counts.split_tiles)),
        )
        tile, splits = load_tile(work, record), load_splits(work, record)
        row = tile.row_start + unit // (sizes.heads * counts.split_tiles) * BLOCK_M + tl.arange(0, BLOCK_M)
        rows = unpack(row, tile, kv_head, sizes)
        stored = splits.partials
        if C.INVARIANT:  # no worker visits a segment past the end of the table
            stored = count_segments(with_keys(tile, tile.key_start, reachable_stop(tile, table)), mask_args)
        pdl_wait(C.PDL)

        state, scale, vectors = (
            empty_softmax(BLOCK_M, COLUMNS),
            scale_of(v_scale),
            vector_of(tile, splits, kv_head, row),
        )
        for first in range(0, stored, AT_ONCE):
            left = tl.where(rows.valid, stored - first, 0)
            state = _merge_stored(state, work, vectors + first, columns, left, AT_ONCE, C)
        state = add_sinks(state, score_args, rows)
        pointers, mask = at_columns(row_starts(out, rows), rows.valid, columns, C.HEAD_DIM_V)
        tl.store(pointers, normalised(state, scale), mask=mask)
        if is_given(lse.base) and part % PARTS == 0:
            store_lse(lse, rows, lse2_of(state))


@triton.jit
def _merge_stored(
    state: SoftmaxState,
    work: WorkList,
    vectors: tl.tensor,
    columns: tl.tensor,
    left: tl.tensor,
    AT_ONCE: tl.constexpr,
    C: CombineConstants,
) -> SoftmaxState:
    """Each row has ``left`` partial results from its vector on. With batch invariance they go in one by one."""
    if C.INVARIANT:
        loaded = ()
        for index in tl.static_range(AT_ONCE):
            loaded += (load_partials(work, vectors + index, columns, index < left, C),)  # type: ignore[assignment]
        for index in tl.static_range(AT_ONCE):
            state = merge_state(state, SoftmaxState(*loaded[index]))
    else:
        index = tl.arange(0, AT_ONCE)[None, :]
        state = merge_states(state, load_partials(work, vectors[:, None] + index, columns, index < left[:, None], C))
    return state


@triton.jit
def _clear_padding(out: HeadTensor, lse: Lse, sizes: GqaSizes, first_token: tl.tensor, C: CombineConstants) -> None:
    HEADS: tl.constexpr = C.ELEMENTS // C.BLOCK_DV
    heads = sizes.heads * sizes.group
    zeros, no_lse = tl.zeros([HEADS, C.BLOCK_DV], tl.float32), tl.full([HEADS], -INF, tl.float32)
    for token in range(first_token + tl.program_id(0), sizes.tokens, tl.num_programs(0)):
        pdl_wait(C.PDL)
        for first in range(0, heads, HEADS):
            head = first + tl.arange(0, HEADS)
            store_result(out, lse, PackedRows(token + tl.zeros_like(head), head, head < heads), zeros, no_lse, C)
