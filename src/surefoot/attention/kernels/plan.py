"""Turns a batch's lengths into the two work lists, without the host seeing them."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import LONGEST, Lane, PlanConstants, Recipe, Requests, Visibility
from surefoot.attention.kernels.worklist import Counts, Cut, Split, Tile, load_tile, store_records
from surefoot.runtime.kernels.common import follow_previous_kernel, is_given

_LONGEST = tl.constexpr(LONGEST)


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor


@triton.jit
def plan(
    batch: Requests,
    visibility: Visibility,
    decode: Lane,
    decode_recipe: Recipe,
    prefill: Lane,
    prefill_recipe: Recipe,
    C: PlanConstants,
) -> None:
    """Grid: one program per lane. Every length is clamped, so junk gives a useless plan but never an unsafe one."""
    follow_previous_kernel(C.PDL)
    is_decode = tl.program_id(0) == 0
    if is_decode:
        lane, recipe = decode, decode_recipe
    else:
        lane, recipe = prefill, prefill_recipe
    tiles = _count_tiles(batch, recipe, is_decode, C.BLOCK)
    tl.debug_barrier()
    cost = _write_tiles(batch, visibility, lane, recipe, tiles, C.BLOCK)
    tl.debug_barrier()
    splits, split_rows = _write_cuts(lane, recipe, tiles, cost, C.BLOCK)
    tokens = _clamp(tl.load(batch.cu_seqlens_q + batch.requests), 0, batch.max_tokens)
    store_records(lane.counts, 0, Counts(tiles, splits, split_rows, tokens), True)


@triton.jit
def _count_tiles(batch: Requests, recipe: Recipe, is_decode: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros([], tl.int64)
    for first in range(0, batch.requests, BLOCK):
        request = first + tl.arange(0, BLOCK)
        live = request < batch.requests
        rows = _queries(batch, request, live).length * batch.group
        tiles = tl.where((rows <= batch.decode_rows) == is_decode, tl.cdiv(rows, recipe.rows), 0)
        total = _store_running_total(recipe.tile_ends + request, tiles, live, total)
    return tl.minimum(total, recipe.max_tiles).to(tl.int32)


@triton.jit
def _write_tiles(
    batch: Requests, visibility: Visibility, lane: Lane, recipe: Recipe, tiles: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns their total cost."""
    cost = tl.zeros([], tl.int64)
    for first in range(0, tiles, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live = index < tiles
        request, tiles_before = _search(recipe.tile_ends, batch.requests, index)
        queries = _queries(batch, request, live)
        keys = _clamp(tl.load(batch.seq_lens + request, mask=live, other=0), 0, _LONGEST)
        kv_start = tl.load(batch.kv_starts + request, mask=live & is_given(batch.kv_starts), other=0)

        row_start = (index - tiles_before.to(tl.int32)) * recipe.rows
        row_stop = tl.minimum(row_start + recipe.rows, queries.length * batch.group)
        position = keys - queries.length
        key_stop = tl.where(visibility.causal != 0, tl.maximum(position + tl.cdiv(row_stop, batch.group), 0), keys)
        key_start = _clamp(position + row_start // batch.group + 1 - visibility.window, 0, key_stop)

        kv_start = _clamp(kv_start, 0, _LONGEST)
        tile = Tile(request, queries.start, position, kv_start, row_start, row_stop, key_start, key_stop)
        store_records(lane.tiles, index, tile, live)
        cost = _store_running_total(recipe.cost_ends + index, _blocks(tile, recipe) + recipe.tile_cost, live, cost)
    return cost


@triton.jit
def _write_cuts(
    lane: Lane, recipe: Recipe, tiles: tl.tensor, cost: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Also lists the splits. Returns their number, and the most rows in any."""
    share = tl.maximum(tl.cdiv(cost, lane.workers), recipe.least_piece)
    pitch = share * lane.split_every  # between the cuts that may split
    splits = tl.zeros([], tl.int32)
    split_rows = tl.zeros([], tl.int32)
    for first in range(0, lane.workers + 1, BLOCK):
        worker = first + tl.arange(0, BLOCK)
        index, tile_begins = _search(recipe.cost_ends, tiles, worker * share)
        tile = load_tile(lane.tiles, tl.where(index < tiles, index, 0))
        blocks = _blocks(tile, recipe)

        # A cut that may not split falls back to the last one that may, or to the start of its own tile. A cut that
        # would leave a piece too small to be worth merging moves to the nearer end of the tile.
        cut = worker // lane.split_every
        offset = tl.maximum(cut * pitch - tile_begins, 0)
        last_offset = blocks - recipe.least_piece
        inside = (index < tiles) & (offset >= recipe.least_piece) & (offset <= last_offset)
        forward = (index < tiles) & ~inside & (2 * offset > blocks)
        keys = tl.where(inside, offset * recipe.keys, 0).to(tl.int32)
        store_records(lane.cuts, worker, Cut(index + forward.to(tl.int32), keys), worker <= lane.workers)

        # The first cut inside a tile lists it.
        opens = inside & (worker % lane.split_every == 0) & (offset - pitch < recipe.least_piece)
        later_cuts = tl.minimum((last_offset - offset) // pitch, (lane.workers - 1) // lane.split_every - cut)
        split = Split(2 * cut - 2, 2 + later_cuts.to(tl.int32), tile.first_token, tile.row_start, tile.row_stop)
        store_records(lane.splits, splits + tl.cumsum(opens.to(tl.int32), 0) - 1, split, opens)
        splits += tl.sum(opens.to(tl.int32))
        split_rows = tl.maximum(split_rows, tl.max(tl.where(opens, tile.row_stop - tile.row_start, 0)))
    return splits, split_rows


@triton.jit
def _queries(batch: Requests, request: tl.tensor, live: tl.tensor) -> Span:
    start = _clamp(tl.load(batch.cu_seqlens_q + request, mask=live, other=0), 0, batch.max_tokens)
    stop = _clamp(tl.load(batch.cu_seqlens_q + request + 1, mask=live, other=0), start, batch.max_tokens)
    return Span(start, stop - start)


@triton.jit
def _blocks(tile: Tile, recipe: Recipe) -> tl.tensor:
    return tl.cdiv(tile.key_stop - tile.key_start, recipe.keys)


@triton.jit
def _store_running_total(ends: tl.tensor, amounts: tl.tensor, live: tl.tensor, total: tl.tensor) -> tl.tensor:
    amounts = tl.where(live, amounts, 0).to(tl.int64)
    tl.store(ends, total + tl.cumsum(amounts, 0), mask=live)
    return total + tl.sum(amounts)


@triton.jit
def _search(ends: tl.tensor, count: tl.tensor, points: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of the intervals with these running totals holds each point (``count``: none), and where it begins."""
    index = tl.zeros(points.shape, tl.int32)
    begins = tl.zeros(points.shape, tl.int64)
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
