"""The work list: what `plan` writes, and the attention kernels and `finish` read.

A request's queries are packed into rows, one per token and query head of a GQA group, so that a KV head is read once
for the whole group. A *tile* is some consecutive rows and the keys they can see. Short requests' tiles go to the decode
*lane* and the rest to the prefill lane. A tile too long for one worker is a *split*: its keys are cut into equal
pieces, which write partial results for `finish` to merge. An *item* is one piece, or a whole tile.

    tiles    | 0 |   1   |             2             |  3  |
    pieces                |    a    |    b    |   c   |
    items    2a  2b  2c  1  3  0                                longest first; each is done once per KV head

Neighbours in that order mostly read the same keys at the same time, which keeps prefill inside the L2.

Unless it `is_pending`, the plan is complete before any later kernel starts, so it may be read before waiting for the
previous kernel. It is read past the L1, where a kernel that is still running could have left an older plan.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import COUNTS_FIELDS, TILE_FIELDS, Work

_COUNTS = tl.constexpr(COUNTS_FIELDS)
_TILE = tl.constexpr(TILE_FIELDS)
DECODE, PREFILL = tl.constexpr(0), tl.constexpr(1)


class Counts(NamedTuple):
    items: tl.tensor
    splits: tl.tensor
    split_rows: tl.tensor  # the most in any split
    split_partials: tl.tensor  # likewise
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


class Pieces(NamedTuple):
    """The rest of a tile's record."""

    partials: tl.tensor  # results for each row: one for each piece, or with batch invariance each segment of a split
    keys: tl.tensor  # in each piece but the last
    first_vector: tl.tensor  # its partial results are [kv_heads, rows, partials] vectors from here
    first_item: tl.tensor


@triton.jit
def with_rows(tile: Tile, start: tl.tensor, stop: tl.tensor) -> Tile:
    return Tile(tile[0], tile[1], tile[2], tile[3], start, stop, tile.key_start, tile.key_stop)


@triton.jit
def with_keys(tile: Tile, start: tl.tensor, stop: tl.tensor) -> Tile:
    return Tile(tile[0], tile[1], tile[2], tile[3], tile.row_start, tile.row_stop, start, stop)


@triton.jit
def entry(lane: tl.tensor, index: tl.tensor) -> tl.tensor:
    return 2 * index + lane


@triton.jit
def read(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer, cache_modifier=".cg")


@triton.jit
def load_counts(work: Work, lane: tl.tensor) -> Counts:
    at = work.counts + lane * _COUNTS
    return Counts(read(at), read(at + 1), read(at + 2), read(at + 3), read(at + 4))


@triton.jit
def load_tile(work: Work, index: tl.tensor) -> Tile:
    at = work.tiles + index * _TILE
    return Tile(
        read(at), read(at + 1), read(at + 2), read(at + 3), read(at + 4), read(at + 5), read(at + 6), read(at + 7)
    )


@triton.jit
def load_pieces(work: Work, index: tl.tensor) -> Pieces:
    at = work.tiles + index * _TILE
    return Pieces(read(at + 8), read(at + 9), read(at + 10), read(at + 11))


@triton.jit
def store_counts(work: Work, lane: tl.tensor, counts: Counts) -> None:
    _store_fields(work.counts + lane * _COUNTS, counts, True)


@triton.jit
def store_tile(work: Work, index: tl.tensor, tile: Tile, live: tl.tensor) -> None:
    _store_fields(work.tiles + index * _TILE, tile, live)


@triton.jit
def store_pieces(work: Work, index: tl.tensor, pieces: Pieces, live: tl.tensor) -> None:
    _store_fields(work.tiles + index * _TILE + 8, pieces, live)


@triton.jit
def _store_fields(at: tl.tensor, fields: tl.tuple, live: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(at + field, fields[field], mask=live)


@triton.jit
def vector_of(tile: Tile, pieces: Pieces, kv_head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where the first partial result of one of a split's packed rows is kept. Its others follow."""
    return pieces.first_vector + (kv_head * (tile.row_stop - tile.row_start) + row - tile.row_start) * pieces.partials
