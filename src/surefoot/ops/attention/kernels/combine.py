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
from surefoot.ops.attention.kernels.packing import PackedRows, store_result, unpack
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
from surefoot.runtime.kernels.common import INF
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
        else:
            _combine_queue(arguments, queue, counts, turn, C.VECTORS, C)
    _clear_padding(out, lse, sizes, decode.tokens, C)
    if tl.program_id(0) == 0:
        pdl_wait(C.PDL)
        tl.store(work.claims + tl.arange(0, 2), 0)


@triton.jit
def _combine_queue(
    arguments: tl.tuple, queue: tl.tensor, counts: Counts, turn: tl.tensor, AT_ONCE: tl.constexpr, C: CombineConstants
) -> None:
    """A unit of work is BLOCK_M rows of a split tile for one KV head. Their partial results load AT_ONCE at a time."""
    BLOCK_M: tl.constexpr = C.VECTORS // AT_ONCE
    v_scale, table, mask_args, out, lse, sizes, work, score_args = arguments
    units = counts.split_tiles * sizes.heads * tl.cdiv(counts.split_rows, BLOCK_M)
    for unit in range(turn, units, tl.num_programs(0)):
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
            empty_softmax(BLOCK_M, C.BLOCK_DV),
            scale_of(v_scale),
            vector_of(tile, splits, kv_head, row),
        )
        for first in range(0, stored, AT_ONCE):
            state = _merge_stored(state, work, vectors + first, tl.where(rows.valid, stored - first, 0), AT_ONCE, C)
        state = add_sinks(state, score_args, rows)
        store_result(out, lse, rows, normalised(state, scale), lse2_of(state), C)


@triton.jit
def _merge_stored(
    state: SoftmaxState, work: WorkList, vectors: tl.tensor, left: tl.tensor, AT_ONCE: tl.constexpr, C: CombineConstants
) -> SoftmaxState:
    """Each row has ``left`` partial results from its vector on. With batch invariance they go in one by one."""
    if C.INVARIANT:
        loaded = ()
        for index in tl.static_range(AT_ONCE):
            loaded += (load_partials(work, vectors + index, index < left, C),)  # type: ignore[assignment]
        for index in tl.static_range(AT_ONCE):
            state = merge_state(state, SoftmaxState(*loaded[index]))
    else:
        index = tl.arange(0, AT_ONCE)[None, :]
        state = merge_states(state, load_partials(work, vectors[:, None] + index, index < left[:, None], C))
    return state


@triton.jit
def _clear_padding(out: HeadTensor, lse: Lse, sizes: GqaSizes, first_token: tl.tensor, C: CombineConstants) -> None:
    heads = sizes.heads * sizes.group
    zeros, no_lse = tl.zeros([C.VECTORS, C.BLOCK_DV], tl.float32), tl.full([C.VECTORS], -INF, tl.float32)
    for token in range(first_token + tl.program_id(0), sizes.tokens, tl.num_programs(0)):
        pdl_wait(C.PDL)
        for first in range(0, heads, C.VECTORS):
            head = first + tl.arange(0, C.VECTORS)
            store_result(out, lse, PackedRows(token + tl.zeros_like(head), head, head < heads), zeros, no_lse, C)
