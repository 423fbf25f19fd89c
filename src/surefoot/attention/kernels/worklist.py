"""The work list: what `plan` writes, and `attend` and `finish` read.

A request's queries are packed into rows, one per token and query head of a GQA group, so that a KV head is read once
for the whole group. A *tile* is ROWS consecutive rows and the keys they can see. Short requests' tiles go to the decode
lane and the rest to the prefill lane. A lane lays its tiles end to end and *cuts* the line into one equal share for
each *worker*; every KV head has its own set of workers, and all follow the same list.

    tiles     |  0  |  1  |                  2                  | 3 |    4    |
    cuts      0           1            2            3           4             5
    workers   '---- 0 ----'---- 1 -----'---- 2 -----'---- 3 ----'----- 4 -----'
    slots                       2            3            5

A tile with a cut inside is a *split*. Its pieces write partial results to slots, and `finish` merges them. Cut c owns
slot 2c - 1, for the piece that starts there, and slot 2c - 2, for a first piece that ends there. So the room for
partial results depends on the number of workers alone, never on the batch or the context. To fit a smaller workspace,
only every n-th cut may fall inside a tile, and c counts those.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import CUT_FIELDS, SPLIT_FIELDS, TILE_FIELDS, Lane, Strays
from surefoot.runtime.kernels.common import load_or

_CUT = tl.constexpr(CUT_FIELDS)
_TILE = tl.constexpr(TILE_FIELDS)
_SPLIT = tl.constexpr(SPLIT_FIELDS)
UNSPLIT = tl.constexpr(-1)


class Counts(NamedTuple):
    tiles: tl.tensor
    splits: tl.tensor
    split_rows: tl.tensor  # the most live rows in any split
    tokens: tl.tensor  # of the whole batch; rows of q past this are padding


class Tile(NamedTuple):
    request: tl.tensor
    first_token: tl.tensor  # the request's first row of q
    first_position: tl.tensor  # of that token among the request's keys; negative if it precedes them all
    kv_start: tl.tensor
    row_start: tl.tensor  # packed rows, counted within the request
    row_stop: tl.tensor
    key_start: tl.tensor
    key_stop: tl.tensor


class Cut(NamedTuple):
    tile: tl.tensor
    offset: tl.tensor  # in keys from the tile's first; 0 is between two tiles


class Split(NamedTuple):
    first_slot: tl.tensor
    pieces: tl.tensor
    first_token: tl.tensor
    row_start: tl.tensor
    row_stop: tl.tensor


class Item(NamedTuple):
    """A tile, narrowed to one worker's keys, and where its result goes."""

    tile: Tile
    slot: tl.tensor


@triton.jit
def store_records(records: tl.tensor, index: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(records + index * len(fields) + field, fields[field], mask=live)


@triton.jit
def load_counts(lane: Lane) -> Counts:
    at = lane.counts
    return Counts(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def load_tile(tiles: tl.tensor, index: tl.tensor) -> Tile:
    at = tiles + index * _TILE
    return Tile(
        tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5), tl.load(at + 6), tl.load(at + 7),
    )  # fmt: skip


@triton.jit
def load_cut(lane: Lane, index: tl.tensor) -> Cut:
    at = lane.cuts + index * _CUT
    return Cut(tl.load(at), tl.load(at + 1))


@triton.jit
def load_split(lane: Lane, index: tl.tensor) -> Split:
    at = lane.splits + index * _SPLIT
    return Split(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@triton.jit
def slot_of_piece(first_slot: tl.tensor, piece: tl.tensor) -> tl.tensor:
    return first_slot + tl.maximum(2 * piece - 1, 0)


@triton.jit
def is_first_piece(item: Item) -> tl.tensor:
    return (item.slot == UNSPLIT) | (item.slot % 2 == 0)


@triton.jit
def count_items(begin: Cut, end: Cut) -> tl.tensor:
    empty = (begin.tile == end.tile) & (begin.offset == end.offset)
    return tl.where(empty, 0, end.tile - begin.tile + tl.minimum(end.offset, 1))


@triton.jit
def load_item(lane: Lane, worker: tl.tensor, begin: Cut, end: Cut, step: tl.tensor) -> Item:
    """The ``step``-th item of the worker whose share runs from ``begin`` to ``end``."""
    tile = load_tile(lane.tiles, begin.tile + step)
    skipped = tl.where(step == 0, begin.offset, 0)
    cut_short = begin.tile + step == end.tile
    key_stop = tl.where(cut_short, tile.key_start + end.offset, tile.key_stop)
    cut = worker // lane.split_every
    slot = tl.where(skipped > 0, 2 * cut - 1, tl.where(cut_short, 2 * cut, UNSPLIT))
    return Item(_narrowed(tile, tile.row_start, tile.row_stop, tile.key_start + skipped, key_stop), slot)


@triton.jit
def count_strays(strays: Strays, worker: tl.tensor, workers: tl.tensor) -> tl.tensor:
    """Strays are dealt to the workers in turn and never split: a wrong hint costs time, not correctness."""
    return tl.cdiv(load_or(strays.counts, 0, 0) * strays.parts - worker, workers)


@triton.jit
def load_stray(strays: Strays, index: tl.tensor, ROWS: tl.constexpr) -> Item:
    tile = load_tile(strays.tiles, index // strays.parts)
    row_start = tile.row_start + index % strays.parts * ROWS
    row_stop = tl.minimum(row_start + ROWS, tile.row_stop)
    key_stop = tl.where(row_start < row_stop, tile.key_stop, tile.key_start)
    return Item(_narrowed(tile, row_start, row_stop, tile.key_start, key_stop), tl.full([], UNSPLIT, tl.int32))


@triton.jit
def _narrowed(tile: Tile, row_start: tl.tensor, row_stop: tl.tensor, key_start: tl.tensor, key_stop: tl.tensor) -> Tile:
    request, first_token, first_position, kv_start = tile.request, tile.first_token, tile.first_position, tile.kv_start
    return Tile(request, first_token, first_position, kv_start, row_start, row_stop, key_start, key_stop)
