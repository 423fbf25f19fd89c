"""Turns a batch's lengths into the work list, without the host seeing them."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import (
    CLASSES,
    MAX_SEQ_LEN,
    MaskArgs,
    PlanConstants,
    QueueParams,
    Requests,
    WorkList,
)
from surefoot.ops.attention.kernels.capacity import capacity_of
from surefoot.ops.attention.kernels.requests import Span, clamp, keys_of, load_optional, queries_of
from surefoot.ops.attention.kernels.segments import count_segments, segment_length, splits_origin
from surefoot.ops.attention.kernels.splitting import QueueStats, choose_limit, choose_section, partials_of, split_length
from surefoot.ops.attention.kernels.worklist import (
    DECODE,
    Counts,
    Splits,
    Tile,
    entry,
    read,
    store_counts,
    store_splits,
    store_tile,
)
from surefoot.runtime.kernels.common import is_given, prefetch
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_MAX_SEQ_LEN = tl.constexpr(MAX_SEQ_LEN)
_CLASSES = tl.constexpr(CLASSES)


@triton.jit
def plan(
    batch: Requests, mask_args: MaskArgs, work: WorkList, decode: QueueParams, prefill: QueueParams, C: PlanConstants
) -> None:
    """Grid: one program per queue. Every length is clamped, so junk gives a useless plan but never an unsafe one.

    Unless the work `is_pending`, it does not let the next kernel start early, and ends with a release. That is
    what lets others read it without waiting.
    """
    if C.PDL:
        _prefetch_lengths(batch, C.BLOCK)
    if work.is_pending:
        pdl_launch_dependents(C.PDL)
    pdl_wait(C.PDL)
    queue = tl.program_id(0)
    if queue == DECODE:
        params = decode
    else:
        params = prefill
    tokens = clamp(tl.load(batch.cu_seqlens_q + batch.requests), 0, batch.max_tokens)
    tl.store(params.class_sizes + tl.arange(0, _CLASSES), 0)

    tiles, one_each, is_mixed = _count_tiles(batch, queue, params, C.BLOCK)
    tl.debug_barrier()
    counts = Counts(tiles, tiles, tiles, batch.heads, tokens, tiles, tiles)
    if tiles > 0:
        stats = _write_tiles(batch, mask_args, work, queue, params, tiles, one_each, is_mixed, C)
        tl.debug_barrier()
        capacity = capacity_of(queue, batch, mask_args, decode.vectors, prefill.vectors, is_mixed, C)
        limit = choose_limit(params, batch.heads, capacity.length, stats, C)
        _classify(params, stats, limit, C.BLOCK)
        tl.debug_barrier()
        items, split_tiles, vectors = _write_items(work, queue, params, batch.heads, capacity.start, stats, limit, C)
        section = batch.heads if queue == DECODE else choose_section(params, batch.heads, stats, limit)
        keys = tl.minimum(stats.blocks * params.block_n * batch.heads, _MAX_SEQ_LEN).to(tl.int32)
        counts = Counts(items, split_tiles, vectors, section, tokens, keys, limit * params.block_n)
    store_counts(work, queue, counts)
    if work.is_pending:
        tl.store(work.claims + queue, 0)
    else:
        tl.debug_barrier()
        tl.atomic_xchg(work.claims + queue, 0, sem="release")


@triton.jit
def _prefetch_lengths(batch: Requests, BLOCK: tl.constexpr) -> None:
    """A layer's keys push them out of the L2. Each thread takes a sector of 32 bytes."""
    request = tl.minimum(8 * tl.arange(0, BLOCK), tl.maximum(batch.requests - 1, 0))
    prefetch(batch.cu_seqlens_q + request)
    prefetch(batch.seq_lens + request)


@triton.jit
def _count_tiles(
    batch: Requests, queue: tl.tensor, params: QueueParams, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Their number, whether tile i is request i's, as in a step of decodes, and whether the other queue has any."""
    total, flags = tl.zeros([], tl.int64), tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.requests, BLOCK):
        request = first + tl.arange(0, BLOCK)
        valid = request < batch.requests
        rows = queries_of(batch, request, valid).length * batch.group
        tiles = tl.where((rows <= batch.decode_rows) == (queue == DECODE), tl.cdiv(rows, params.block_m), 0)
        ends = total + tl.cumsum(tiles.to(tl.int64), 0)
        tl.store(params.tile_ends + request, tl.minimum(ends, params.max_tiles).to(tl.int32), mask=valid)
        total = tl.max(ends)
        is_stray, is_other = (tiles > 1) | ((tiles == 1) & (ends != request + 1)), (tiles == 0) & (rows > 0)
        flags |= is_stray.to(tl.int32) | is_other.to(tl.int32) << 16
    counts = tl.sum(flags)  # one sum counts both
    return tl.minimum(total, params.max_tiles).to(tl.int32), counts & 0xFFFF == 0, counts > 0xFFFF


@triton.jit
def _write_tiles(
    batch: Requests,
    mask_args: MaskArgs,
    work: WorkList,
    queue: tl.tensor,
    params: QueueParams,
    tiles: tl.tensor,
    one_each: tl.tensor,
    is_mixed: tl.tensor,
    C: PlanConstants,
) -> QueueStats:
    total, longest, furthest = (
        tl.zeros([C.BLOCK], tl.float32),
        tl.zeros([C.BLOCK], tl.int32),
        tl.zeros([C.BLOCK], tl.int32),
    )
    for first in range(0, tiles, C.BLOCK):
        index = first + tl.arange(0, C.BLOCK)
        valid = index < tiles
        request, tiles_before = index, index
        if not one_each:
            request, tiles_before = _search(params.tile_ends, batch.requests, index)
        queries = queries_of(batch, request, valid)
        keys = keys_of(batch, request, valid)
        kv_start = clamp(load_optional(batch.kv_starts, request, valid), 0, _MAX_SEQ_LEN)

        row_start = (index - tiles_before) * params.block_m
        row_stop = tl.minimum(row_start + params.block_m, queries.length * batch.group)
        position = keys - queries.length
        key_stop = tl.where(mask_args.causal != 0, tl.maximum(position + tl.cdiv(row_stop, batch.group), 0), keys)
        if is_given(mask_args.key_stops):
            offsets = Span(row_start // batch.group, tl.cdiv(row_stop, batch.group) - row_start // batch.group)
            furthest_stop = _greatest(mask_args.key_stops + queries.start, offsets, valid)
            key_stop = clamp(furthest_stop, key_stop, keys)
        key_start = clamp(position + row_start // batch.group + 1 - mask_args.window, 0, key_stop)

        tile = Tile(request, queries.start, position, kv_start, row_start, row_stop, key_start, key_stop)
        store_tile(work, entry(queue, index), tile, valid)
        if C.INVARIANT:
            tl.store(params.tile_segments + index, count_segments(tile, mask_args), mask=valid)
            key_start, furthest = splits_origin(tile, mask_args), tl.maximum(furthest, tl.where(valid, key_stop, 0))
        # At least one, so that a tile with no keys is still an item, and writes its zeros.
        blocks = tl.where(valid, tl.maximum(tl.cdiv(key_stop - key_start, params.block_n), 1), 0)
        tl.store(params.tile_blocks + index, blocks, mask=valid)
        tl.store(params.tile_rows + index, row_stop - row_start, mask=valid)
        total, longest = total + blocks, tl.maximum(longest, blocks)
    granularity = segment_length(tl.max(furthest) - 1, mask_args) // params.block_n if C.INVARIANT else 1
    return QueueStats(tiles, tl.sum(total), tl.max(longest), granularity, is_mixed)


@triton.jit
def _classify(params: QueueParams, stats: QueueStats, limit: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Begins a counting sort of the items by length: gives each tile's splits their place within their class."""
    for first in range(0, stats.tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        number, _, kind = _splits_of(params, index, stats, limit)
        place = tl.atomic_add(params.class_sizes + kind, number, mask=index < stats.tiles, sem="relaxed")
        tl.store(params.tile_places + index, place, mask=index < stats.tiles)


@triton.jit
def _write_items(
    work: WorkList,
    queue: tl.tensor,
    params: QueueParams,
    heads: tl.tensor,
    origin: tl.tensor,
    stats: QueueStats,
    limit: tl.tensor,
    C: PlanConstants,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Ends the sort, and lists the split tiles, whose vectors begin at ``origin``. Returns the first three `Counts`."""
    BLOCK: tl.constexpr = C.BLOCK
    sizes = read(params.class_sizes + tl.arange(0, _CLASSES))
    class_starts, items = tl.cumsum(sizes, 0) - sizes, tl.sum(sizes)
    split_tiles, vectors = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for first in range(0, stats.tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        valid, record = index < stats.tiles, entry(queue, index)
        number, keys, kind = _splits_of(params, index, stats, limit)
        partials = partials_of(params, index, number, C)
        first_item = tl.load(params.tile_places + index, mask=valid, other=0) + tl.gather(class_starts, kind, 0)
        tl.store(work.items + entry(queue, first_item), record, mask=valid)

        first_vector, most = tl.zeros([BLOCK], tl.int32), tl.max(number)
        if most > 1:
            rows = tl.load(params.tile_rows + index, mask=number > 1, other=0)
            # One scan counts both: vectors in the high bits, and split tiles in the low.
            both = heads * rows * partials * (2 * BLOCK) + (number > 1)
            before, total = tl.cumsum(both, 0) - both, tl.sum(both)
            first_vector, place = origin + vectors + before // (2 * BLOCK), split_tiles + before % (2 * BLOCK)
            end = vectors + (before + both) // (2 * BLOCK)
            tl.store(work.split_tiles + entry(queue, place), record, mask=number > 1)
            tl.store(work.items + entry(queue, items + place), end, mask=number > 1)
            for split in tl.range(1, most, loop_unroll_factor=4):
                tl.store(work.items + entry(queue, first_item + split), record, mask=split < number)
            vectors += total // (2 * BLOCK)
            split_tiles += total % (2 * BLOCK)
        store_splits(work, record, Splits(partials, keys, first_vector, first_item), valid)
    return items, split_tiles, vectors


@triton.jit
def _splits_of(
    params: QueueParams, index: tl.tensor, stats: QueueStats, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's number of splits, the keys in each, and their class, which is 0 for the longest."""
    blocks = tl.load(params.tile_blocks + index, mask=index < stats.tiles, other=1)
    number = tl.cdiv(blocks, limit)
    length = split_length(blocks, number, stats)
    return number, length * params.block_n, (limit - length) // tl.cdiv(limit, _CLASSES)


@triton.jit
def _greatest(values: tl.tensor, spans: Span, valid: tl.tensor) -> tl.tensor:
    """In each span of values, and at least 0."""
    lengths, greatest = tl.where(valid, spans.length, 0), tl.zeros_like(spans.start)
    for index in tl.range(0, tl.max(lengths), loop_unroll_factor=4):
        greatest = tl.maximum(greatest, tl.load(values + spans.start + index, mask=index < lengths, other=0))
    return greatest


@triton.jit
def _search(ends: tl.tensor, count: tl.tensor, points: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of the intervals with these running totals holds each point (``count``: none), and where it begins."""
    index, begins = tl.zeros(points.shape, tl.int32), tl.zeros(points.shape, tl.int32)
    span = count
    while span > 0:
        span = span // 2
        probe = index + span
        end = tl.load(ends + probe, mask=probe < count, other=0)
        passed = (probe < count) & (end <= points)
        index = tl.where(passed, probe + 1, index)
        begins = tl.where(passed, end, begins)
    return index, begins
