"""Turns a batch's lengths into the work list, without the host seeing them."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import CLASSES, LONGEST, PlanConstants, Recipe, Requests, Visibility, Work
from surefoot.attention.kernels.segments import count_segments, pieces_origin, segment_index, segment_length
from surefoot.attention.kernels.splitting import Census, choose_limit, partials_of, piece_length
from surefoot.attention.kernels.worklist import (
    DECODE,
    Counts,
    Pieces,
    Tile,
    entry,
    read,
    store_counts,
    store_pieces,
    store_tile,
)
from surefoot.runtime.kernels.common import admit_next_kernel, is_given, prefetch, wait_for_previous_kernel

_LONGEST = tl.constexpr(LONGEST)
_CLASSES = tl.constexpr(CLASSES)


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor


@triton.jit
def plan(
    batch: Requests, visibility: Visibility, work: Work, decode: Recipe, prefill: Recipe, C: PlanConstants
) -> None:
    """Grid: one program per lane. Every length is clamped, so junk gives a useless plan but never an unsafe one.

    Unless the work `is_pending`, it does not admit the next kernel early, and ends with a release. That is what lets
    others read it without waiting.
    """
    if C.PDL:
        _prefetch_lengths(batch, C.BLOCK)
    if work.is_pending:
        admit_next_kernel(C.PDL)
    wait_for_previous_kernel(C.PDL)
    lane = tl.program_id(0)
    if lane == DECODE:
        recipe = decode
    else:
        recipe = prefill
    tokens = _clamp(tl.load(batch.cu_seqlens_q + batch.requests), 0, batch.max_tokens)
    tl.store(recipe.class_sizes + tl.arange(0, _CLASSES), 0)

    tiles, one_each = _count_tiles(batch, lane, recipe, C.BLOCK)
    tl.debug_barrier()
    counts = Counts(tiles, tiles, tiles, tiles, tokens)
    if tiles > 0:
        census = _write_tiles(batch, visibility, work, lane, recipe, tiles, one_each, C)
        tl.debug_barrier()
        room = Span(recipe.first_vector, recipe.vectors)
        if C.INVARIANT:
            room = _share_room(batch, visibility, lane, decode.vectors, prefill.vectors, C.BLOCK)
        limit = choose_limit(recipe, batch.heads, room.length, census, C)
        _classify(recipe, census, limit, C.BLOCK)
        tl.debug_barrier()
        items, splits, split_rows, split_partials = _write_items(
            work, lane, recipe, batch.heads, room.start, census, limit, C
        )
        counts = Counts(items, splits, split_rows, split_partials, tokens)
    store_counts(work, lane, counts)
    if work.is_pending:
        tl.store(work.claims + lane, 0)
    else:
        tl.debug_barrier()
        tl.atomic_xchg(work.claims + lane, 0, sem="release")


@triton.jit
def _prefetch_lengths(batch: Requests, BLOCK: tl.constexpr) -> None:
    """A layer's keys push them out of the L2. Each thread takes a sector of 32 bytes."""
    request = tl.minimum(8 * tl.arange(0, BLOCK), tl.maximum(batch.requests - 1, 0))
    prefetch(batch.cu_seqlens_q + request)
    prefetch(batch.seq_lens + request)


@triton.jit
def _count_tiles(batch: Requests, lane: tl.tensor, recipe: Recipe, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Their number, and whether tile i belongs to request i, as in a step of decodes."""
    total, strays = tl.zeros([], tl.int64), tl.zeros([], tl.int32)
    for first in range(0, batch.requests, BLOCK):
        request = first + tl.arange(0, BLOCK)
        live = request < batch.requests
        rows = _queries(batch, request, live).length * batch.group
        tiles = tl.where((rows <= batch.decode_rows) == (lane == DECODE), tl.cdiv(rows, recipe.rows), 0)
        ends = total + tl.cumsum(tiles.to(tl.int64), 0)
        tl.store(recipe.tile_ends + request, tl.minimum(ends, recipe.max_tiles).to(tl.int32), mask=live)
        total = tl.max(ends)
        strays += tl.sum(((tiles > 1) | ((tiles == 1) & (ends != request + 1))).to(tl.int32))
    return tl.minimum(total, recipe.max_tiles).to(tl.int32), strays == 0


@triton.jit
def _write_tiles(
    batch: Requests,
    visibility: Visibility,
    work: Work,
    lane: tl.tensor,
    recipe: Recipe,
    tiles: tl.tensor,
    one_each: tl.tensor,
    C: PlanConstants,
) -> Census:
    total, longest, furthest = (
        tl.zeros([C.BLOCK], tl.float32),
        tl.zeros([C.BLOCK], tl.int32),
        tl.zeros([C.BLOCK], tl.int32),
    )
    for first in range(0, tiles, C.BLOCK):
        index = first + tl.arange(0, C.BLOCK)
        live = index < tiles
        request, tiles_before = index, index
        if not one_each:
            request, tiles_before = _search(recipe.tile_ends, batch.requests, index)
        queries = _queries(batch, request, live)
        keys = _keys(batch, request, live)
        kv_start = _clamp(_optional(batch.kv_starts, request, live), 0, _LONGEST)

        row_start = (index - tiles_before) * recipe.rows
        row_stop = tl.minimum(row_start + recipe.rows, queries.length * batch.group)
        position = keys - queries.length
        key_stop = tl.where(visibility.causal != 0, tl.maximum(position + tl.cdiv(row_stop, batch.group), 0), keys)
        key_start = _clamp(position + row_start // batch.group + 1 - visibility.window, 0, key_stop)

        tile = Tile(request, queries.start, position, kv_start, row_start, row_stop, key_start, key_stop)
        store_tile(work, entry(lane, index), tile, live)
        if C.INVARIANT:
            tl.store(recipe.tile_segments + index, count_segments(tile, visibility), mask=live)
            key_start, furthest = pieces_origin(tile, visibility), tl.maximum(furthest, tl.where(live, key_stop, 0))
        # At least one, so that a tile with no keys is still an item, and writes its zeros.
        blocks = tl.where(live, tl.maximum(tl.cdiv(key_stop - key_start, recipe.keys), 1), 0)
        tl.store(recipe.tile_blocks + index, blocks, mask=live)
        tl.store(recipe.tile_rows + index, row_stop - row_start, mask=live)
        total, longest = total + blocks, tl.maximum(longest, blocks)
    grain = segment_length(tl.max(furthest) - 1, visibility) // recipe.keys if C.INVARIANT else 1
    return Census(tiles, tl.sum(total), tl.max(longest), grain)


@triton.jit
def _share_room(
    batch: Requests, visibility: Visibility, lane: tl.tensor, decode: tl.tensor, prefill: tl.tensor, BLOCK: tl.constexpr
) -> Span:
    """The lane's vectors: its own, and those that the other could not use if it stored every segment."""
    total = decode + prefill
    decode_needs, prefill_needs = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    for first in range(0, batch.requests, BLOCK):
        request = first + tl.arange(0, BLOCK)
        queries = _queries(batch, request, request < batch.requests).length
        keys = tl.maximum(_keys(batch, request, request < batch.requests), 1)
        oldest = tl.maximum(keys - queries + 1 - visibility.window, 0)
        segments = segment_index(keys - 1, visibility) - segment_index(oldest, visibility) + 1
        needs = tl.where(segments > 1, segments.to(tl.int64) * queries * batch.group * batch.heads, 0)
        is_decode = queries * batch.group <= batch.decode_rows
        decode_needs += tl.where(is_decode, needs, 0)
        prefill_needs += tl.where(is_decode, 0, needs)
    border = tl.minimum(tl.sum(decode_needs), tl.maximum(decode, total - tl.sum(prefill_needs)))
    border = _clamp(border, 0, total).to(tl.int32)
    return Span(tl.where(lane == DECODE, 0, border), tl.where(lane == DECODE, border, total - border))


@triton.jit
def _classify(recipe: Recipe, census: Census, limit: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Begins a counting sort of the items by length: gives each tile's pieces their place within their class."""
    for first in range(0, census.tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        number, _, kind = _cut(recipe, index, census, limit)
        place = tl.atomic_add(recipe.class_sizes + kind, number, mask=index < census.tiles, sem="relaxed")
        tl.store(recipe.tile_places + index, place, mask=index < census.tiles)


@triton.jit
def _write_items(
    work: Work,
    lane: tl.tensor,
    recipe: Recipe,
    heads: tl.tensor,
    next_vector: tl.tensor,
    census: Census,
    limit: tl.tensor,
    C: PlanConstants,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Ends the sort, and lists the splits. Returns the lane's `Counts` but the last."""
    BLOCK: tl.constexpr = C.BLOCK
    sizes = read(recipe.class_sizes + tl.arange(0, _CLASSES))
    class_starts = tl.cumsum(sizes, 0) - sizes
    splits, split_rows, split_partials = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, census.tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live, record = index < census.tiles, entry(lane, index)
        number, keys, kind = _cut(recipe, index, census, limit)
        partials = partials_of(recipe, index, number, C)
        split_partials = tl.maximum(split_partials, partials)
        first_item = tl.load(recipe.tile_places + index, mask=live, other=0) + tl.gather(class_starts, kind, 0)
        tl.store(work.items + entry(lane, first_item), record, mask=live)

        first_vector, most = tl.zeros([BLOCK], tl.int32), tl.max(number)
        if most > 1:
            rows = tl.load(recipe.tile_rows + index, mask=number > 1, other=0)
            # One scan counts both: vectors in the high bits, and splits in the low.
            both = heads * rows * partials * (2 * BLOCK) + (number > 1)
            before, total = tl.cumsum(both, 0) - both, tl.sum(both)
            first_vector = next_vector + before // (2 * BLOCK)
            tl.store(work.splits + entry(lane, splits + before % (2 * BLOCK)), record, mask=number > 1)
            for piece in tl.range(1, most, loop_unroll_factor=4):
                tl.store(work.items + entry(lane, first_item + piece), record, mask=piece < number)
            next_vector += total // (2 * BLOCK)
            splits += total % (2 * BLOCK)
            split_rows = tl.maximum(split_rows, tl.max(rows))
        store_pieces(work, record, Pieces(partials, keys, first_vector, first_item), live)
    return tl.sum(sizes), splits, split_rows, tl.max(split_partials)


@triton.jit
def _cut(recipe: Recipe, index: tl.tensor, census: Census, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's number of pieces, the keys in each, and their class, which is 0 for the longest."""
    blocks = tl.load(recipe.tile_blocks + index, mask=index < census.tiles, other=1)
    number = tl.cdiv(blocks, limit)
    length = piece_length(blocks, number, census)
    return number, length * recipe.keys, (limit - length) // tl.cdiv(limit, _CLASSES)


@triton.jit
def _queries(batch: Requests, request: tl.tensor, live: tl.tensor) -> Span:
    start = _clamp(tl.load(batch.cu_seqlens_q + request, mask=live, other=0), 0, batch.max_tokens)
    stop = _clamp(tl.load(batch.cu_seqlens_q + request + 1, mask=live, other=0), start, batch.max_tokens)
    return Span(start, stop - start)


@triton.jit
def _keys(batch: Requests, request: tl.tensor, live: tl.tensor) -> tl.tensor:
    keys = tl.load(batch.seq_lens + request, mask=live, other=0) - _optional(batch.key_offsets, request, live)
    return _clamp(keys, 0, _LONGEST)


@triton.jit
def _optional(values: tl.tensor, request: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(values + request, mask=tl.where(is_given(values), live, False), other=0)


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


@triton.jit
def _clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, least), most)
