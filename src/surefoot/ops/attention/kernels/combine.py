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
    Splits,
    Tile,
    entry,
    load_counts,
    load_splits,
    load_tile,
    vector_of,
    with_keys,
)
from surefoot.runtime.kernels.common import INF, is_given
from surefoot.runtime.kernels.own_code import prefetch_own_code
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_SEARCHED = tl.constexpr(128)  # split tiles at a time
_NONE = tl.constexpr(2**31 - 1)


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

    Grid: any. Each program takes the tiles that hold its share of the partial results, or its part of one. One with no
    work leaves without waiting, to make room on its SM.
    """
    if C.PREFETCH_CODE:
        prefetch_own_code()
    pdl_launch_dependents(C.PDL)
    decode, prefill = load_counts(work, DECODE), load_counts(work, PREFILL)
    arguments = v_scale, table, mask_args, out, lse, sizes, work, score_args
    share = tl.cdiv(decode.vectors + prefill.vectors, tl.num_programs(0))
    for queue in range(2):
        if queue == DECODE:
            counts, start = decode, tl.program_id(0) * share
        else:
            counts, start = prefill, tl.program_id(0) * share - decode.vectors
        start, stop = tl.maximum(start, 0), tl.minimum(start + share, counts.vectors)
        while start < stop:
            record, end = _find_split_tile(work, queue, counts, start)
            _combine_tile(arguments, record, end - start, end - stop, share, C)
            start = end
    _clear_padding(out, lse, sizes, decode.tokens, C)
    if tl.program_id(0) == 0:
        pdl_wait(C.PDL)
        tl.store(work.claims + tl.arange(0, 2), 0)


@triton.jit
def _find_split_tile(
    work: WorkList, queue: tl.tensor, counts: Counts, vector: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The record of the tile that holds this one of the queue's vectors, and where its own end. Both only ever rise."""
    record, end = tl.full([_SEARCHED], _NONE, tl.int32), tl.full([_SEARCHED], _NONE, tl.int32)
    for first in range(0, counts.split_tiles, _SEARCHED):
        index = first + tl.arange(0, _SEARCHED)
        valid = index < counts.split_tiles
        ends = tl.load(work.items + entry(queue, counts.items + index), mask=valid, other=0, cache_modifier=".cg")
        records = tl.load(work.split_tiles + entry(queue, index), mask=valid, cache_modifier=".cg")
        record = tl.where(ends > vector, tl.minimum(record, records), record)
        end = tl.where(ends > vector, tl.minimum(end, ends), end)
    return tl.min(record), tl.min(end)


@triton.jit
def _combine_tile(
    arguments: tl.tuple, record: tl.tensor, before: tl.tensor, after: tl.tensor, share: tl.tensor, C: CombineConstants
) -> None:
    """``before`` and ``after`` count the tile's vectors that are left, on either side of this program's share.

    A *unit* is some rows and columns of one KV head, whose partial results load AT_ONCE at a time. The more at once,
    the smaller a unit, and the more programs can help. Each load waits for the last, so the fewest in a row wins.
    """
    sizes, work = arguments[5], arguments[6]
    tile, splits = load_tile(work, record), load_splits(work, record)
    rows = tile.row_stop - tile.row_start
    vectors = (sizes.heads * rows * splits.partials).to(tl.float32)
    best, fewest = 0, tl.cast(INF, tl.float32)
    for choice in tl.static_range(_choices(C.INVARIANT)):
        units = _count_units(sizes, rows, _at_once(choice, C.INVARIANT), C)
        loads = tl.ceil(units * share / vectors) * tl.cdiv(splits.partials, _at_once(choice, C.INVARIANT))
        best, fewest = tl.where(loads < fewest, choice, best), tl.minimum(loads, fewest)
    for choice in tl.static_range(_choices(C.INVARIANT)):
        if best == choice:
            units = _count_units(sizes, rows, _at_once(choice, C.INVARIANT), C)
            for unit in range(_units_in(after, vectors, units), _units_in(before, vectors, units)):
                _combine_unit(arguments, tile, splits, tl.cast(unit, tl.int32), _at_once(choice, C.INVARIANT), C)


@triton.constexpr_function
def _choices(invariant: bool) -> int:
    return 3 if invariant else 4


@triton.constexpr_function
def _at_once(choice: int, invariant: bool) -> int:
    return (2, 8, 16 if invariant else 32, 128)[choice]


@triton.jit
def _count_units(sizes: GqaSizes, rows: tl.tensor, AT_ONCE: tl.constexpr, C: CombineConstants) -> tl.tensor:
    COLUMNS: tl.constexpr = min(C.BLOCK_DV, C.ELEMENTS // AT_ONCE)
    return sizes.heads * tl.cdiv(rows, C.ELEMENTS // AT_ONCE // COLUMNS) * ((C.HEAD_DIM_V + COLUMNS - 1) // COLUMNS)


@triton.jit
def _units_in(vectors: tl.tensor, all_vectors: tl.tensor, all_units: tl.tensor) -> tl.tensor:
    """In proportion. However it rounds, two neighbours get the same number for the border between them."""
    return tl.minimum(tl.ceil(tl.maximum(vectors, 0) * (all_units / all_vectors)).to(tl.int32), all_units)


@triton.jit
def _combine_unit(
    arguments: tl.tuple, tile: Tile, splits: Splits, unit: tl.tensor, AT_ONCE: tl.constexpr, C: CombineConstants
) -> None:
    COLUMNS: tl.constexpr = min(C.BLOCK_DV, C.ELEMENTS // AT_ONCE)
    BLOCK_M: tl.constexpr = C.ELEMENTS // AT_ONCE // COLUMNS
    ACROSS: tl.constexpr = (C.HEAD_DIM_V + COLUMNS - 1) // COLUMNS
    v_scale, table, mask_args, out, lse, sizes, work, score_args = arguments
    kv_head, columns = unit // ACROSS % sizes.heads, unit % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    row = tile.row_start + unit // ACROSS // sizes.heads * BLOCK_M + tl.arange(0, BLOCK_M)
    rows, stored = unpack(row, tile, kv_head, sizes), splits.partials
    if C.INVARIANT:  # no worker visits a segment past the end of the table
        stored = count_segments(with_keys(tile, tile.key_start, reachable_stop(tile, table)), mask_args)
    pdl_wait(C.PDL)

    state, scale, vectors = empty_softmax(BLOCK_M, COLUMNS), scale_of(v_scale), vector_of(tile, splits, kv_head, row)
    for first in range(0, stored, AT_ONCE):
        left = tl.where(rows.valid, stored - first, 0)
        if C.INVARIANT or AT_ONCE <= 8:  # one by one, which needs no sum across threads
            loaded = ()
            for index in tl.static_range(AT_ONCE):
                loaded += (load_partials(work, vectors + first + index, columns, index < left, C),)  # type: ignore[assignment]
            for index in tl.static_range(AT_ONCE):
                state = merge_state(state, SoftmaxState(*loaded[index]))
        else:
            places = tl.arange(0, AT_ONCE)[None, :]
            others = load_partials(work, vectors[:, None] + first + places, columns, places < left[:, None], C)
            state = merge_states(state, others)
    state = add_sinks(state, score_args, rows)
    pointers, mask = at_columns(row_starts(out, rows), rows.valid, columns, C.HEAD_DIM_V)
    tl.store(pointers, normalised(state, scale), mask=mask)
    if is_given(lse.base) and unit % ACROSS == 0:
        store_lse(lse, rows, lse2_of(state))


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
