"""Turns a batch's lengths into the work list, without the host seeing them."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import CLASSES, LONGEST, PlanConstants, Recipe, Requests, Visibility, Work
from surefoot.attention.kernels.splitting import Census, blocks_of, choose_limit
from surefoot.attention.kernels.worklist import (
    DECODE,
    Counts,
    Pieces,
    Tile,
    entry,
    load_pieces,
    load_tile,
    read,
    store_counts,
    store_pieces,
    store_tile,
)
from surefoot.runtime.kernels.common import is_given, wait_for_previous_kernel

_LONGEST = tl.constexpr(LONGEST)
_CLASSES = tl.constexpr(CLASSES)
_PIECES = tl.constexpr(8)  # of each tile, listed at a time


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor


@triton.jit
def plan(
    batch: Requests, visibility: Visibility, work: Work, decode: Recipe, prefill: Recipe, C: PlanConstants
) -> None:
    """Grid: one program per lane. Every length is clamped, so junk gives a useless plan but never an unsafe one.

    It does not admit the next kernel early, and ends with a release. That is what lets others read it without waiting.
    """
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
        census = _write_tiles(batch, visibility, work, lane, recipe, tiles, one_each, C.BLOCK)
        tl.debug_barrier()
        limit = choose_limit(work, lane, recipe, batch.heads, census)
        splits, split_rows = _write_pieces(work, lane, recipe, batch.heads, tiles, limit, C.BLOCK)
        tl.debug_barrier()
        items = _write_items(work, lane, recipe, tiles, limit, C.BLOCK)
        counts = Counts(items, splits, split_rows, tl.cdiv(census.longest, limit), tokens)
    store_counts(work, lane, counts)
    tl.debug_barrier()
    tl.atomic_xchg(work.claims + lane, 0, sem="release")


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
    BLOCK: tl.constexpr,
) -> Census:
    total, longest = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live = index < tiles
        request, tiles_before = index, index
        if not one_each:
            request, tiles_before = _search(recipe.tile_ends, batch.requests, index)
        queries = _queries(batch, request, live)
        keys = _clamp(tl.load(batch.seq_lens + request, mask=live, other=0), 0, _LONGEST)
        kv_start = tl.zeros_like(keys)
        if is_given(batch.kv_starts):
            kv_start = _clamp(tl.load(batch.kv_starts + request, mask=live, other=0), 0, _LONGEST)

        row_start = (index - tiles_before) * recipe.rows
        row_stop = tl.minimum(row_start + recipe.rows, queries.length * batch.group)
        position = keys - queries.length
        key_stop = tl.where(visibility.causal != 0, tl.maximum(position + tl.cdiv(row_stop, batch.group), 0), keys)
        key_start = _clamp(position + row_start // batch.group + 1 - visibility.window, 0, key_stop)

        tile = Tile(request, queries.start, position, kv_start, row_start, row_stop, key_start, key_stop)
        store_tile(work, entry(lane, index), tile, live)
        blocks = tl.where(live, blocks_of(tile, recipe), 0)
        total, longest = total + blocks, tl.maximum(longest, blocks)
    return Census(tiles, tl.sum(total), tl.max(longest))


@triton.jit
def _write_pieces(
    work: Work,
    lane: tl.tensor,
    recipe: Recipe,
    heads: tl.tensor,
    tiles: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Cuts each tile, and gives it a place within its class. Returns the number of splits, and the most rows in any."""
    splits, split_rows, next_vector = tl.zeros([], tl.int32), tl.zeros([], tl.int32), recipe.first_vector
    for first in range(0, tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live, record = index < tiles, entry(lane, tl.minimum(index, tiles - 1))
        tile = load_tile(work, record)
        number = tl.cdiv(blocks_of(tile, recipe), limit)
        keys = tl.cdiv(blocks_of(tile, recipe), number) * recipe.keys
        place = tl.atomic_add(recipe.class_sizes + _class_of(keys, limit, recipe), number, mask=live, sem="relaxed")

        first_vector = tl.zeros([BLOCK], tl.int32)
        is_split = live & (number > 1)
        rows = tl.where(is_split, tile.row_stop - tile.row_start, 0)
        most_rows = tl.max(rows)
        if most_rows > 0:
            vectors = heads * rows * number
            first_vector = next_vector + tl.cumsum(vectors, 0) - vectors
            tl.store(work.splits + entry(lane, splits + tl.cumsum(is_split.to(tl.int32), 0) - 1), record, mask=is_split)
            next_vector += tl.sum(vectors)
            splits += tl.sum(is_split.to(tl.int32))
            split_rows = tl.maximum(split_rows, most_rows)
        store_pieces(work, record, Pieces(number, keys, first_vector, place), live)
    return splits, split_rows


@triton.jit
def _write_items(
    work: Work, lane: tl.tensor, recipe: Recipe, tiles: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Ends the counting sort. Returns the number of items."""
    sizes = read(recipe.class_sizes + tl.arange(0, _CLASSES))
    class_starts = tl.cumsum(sizes, 0) - sizes
    for first in range(0, tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live, record = index < tiles, entry(lane, tl.minimum(index, tiles - 1))
        pieces = load_pieces(work, record)
        first_item = pieces.first_item + tl.gather(class_starts, _class_of(pieces.keys, limit, recipe), 0)
        number = tl.where(live, pieces.number, 0)
        most = tl.max(number)
        store_pieces(work, record, Pieces(number, pieces.keys, pieces.first_vector, first_item), live)
        for listed in range(0, most, _PIECES):
            for step in tl.static_range(_PIECES):
                tl.store(work.items + entry(lane, first_item + listed + step), record, mask=listed + step < number)
    return tl.sum(sizes)


@triton.jit
def _class_of(keys: tl.tensor, limit: tl.tensor, recipe: Recipe) -> tl.tensor:
    """0 for the longest pieces."""
    return (limit * recipe.keys - keys) // tl.cdiv(limit * recipe.keys, _CLASSES)


@triton.jit
def _queries(batch: Requests, request: tl.tensor, live: tl.tensor) -> Span:
    start = _clamp(tl.load(batch.cu_seqlens_q + request, mask=live, other=0), 0, batch.max_tokens)
    stop = _clamp(tl.load(batch.cu_seqlens_q + request + 1, mask=live, other=0), start, batch.max_tokens)
    return Span(start, stop - start)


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
