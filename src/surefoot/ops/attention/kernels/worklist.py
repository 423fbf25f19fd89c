"""The work list: what `plan` writes, and the attention kernels and `combine` read.

A request's queries are packed into rows, one per token and query head of a GQA group, so that a KV head is read once
for the whole group. A *tile* is some consecutive rows and the keys they can see. Short requests' tiles go to the decode
*queue* and the rest to the prefill queue. A tile too long for one worker has its keys cut into equal *splits*
(split-KV), which write partial results for `combine` to merge. A *work item* is one split, or a whole tile.

    tiles    | 0 |   1   |             2             |  3  |
    splits                |    a    |    b    |   c   |
    items    2a  2b  2c  1  3  0                                longest first; each is done once per KV head

Neighbours in that order mostly read the same keys at the same time, which keeps prefill inside the L2. With many KV
heads, few neighbours would run at once. So the heads go through the list in *sections*, one after another.

Unless it `is_pending`, the plan is complete before any later kernel starts, so it may be read before waiting for the
previous kernel. It is read past the L1, where a kernel that is still running could have left an older plan.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import COUNTS_FIELDS, TILE_FIELDS, WorkList

_COUNTS = tl.constexpr(COUNTS_FIELDS)
_TILE = tl.constexpr(TILE_FIELDS)
DECODE, PREFILL = tl.constexpr(0), tl.constexpr(1)


class Counts(NamedTuple):
    items: tl.tensor
    split_tiles: tl.tensor
    vectors: tl.tensor  # of their partial results
    section: tl.tensor  # KV heads that go through the items together
    tokens: tl.tensor  # of the whole batch; rows of q past this are padding
    keys: tl.tensor  # in all the items of every KV head, up to MAX_SEQ_LEN
    longest: tl.tensor  # the keys in an item, at most


class Tile(NamedTuple):
    request: tl.tensor
    first_token: tl.tensor  # the request's first row of q
    first_position: tl.tensor  # of that token among the request's keys; negative if it precedes them all
    kv_start: tl.tensor
    row_start: tl.tensor  # packed rows, counted within the request
    row_stop: tl.tensor
    key_start: tl.tensor
    key_stop: tl.tensor


class Splits(NamedTuple):
    """The rest of a tile's record."""

    partials: tl.tensor  # results for each row: one for each split, or with batch invariance each segment
    keys: tl.tensor  # in each split but the last
    first_vector: tl.tensor  # its partial results are [kv_heads, rows, partials] vectors from here
    first_item: tl.tensor


@triton.jit
def with_rows(tile: Tile, start: tl.tensor, stop: tl.tensor) -> Tile:
    return Tile(tile[0], tile[1], tile[2], tile[3], start, stop, tile.key_start, tile.key_stop)


@triton.jit
def with_keys(tile: Tile, start: tl.tensor, stop: tl.tensor) -> Tile:
    return Tile(tile[0], tile[1], tile[2], tile[3], tile.row_start, tile.row_stop, start, stop)


@triton.jit
def entry(queue: tl.tensor, index: tl.tensor) -> tl.tensor:
    return 2 * index + queue


@triton.jit
def read(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer, cache_modifier=".cg")


@triton.jit
def load_counts(work: WorkList, queue: tl.tensor) -> Counts:
    at = work.counts + queue * _COUNTS
    return Counts(read(at), read(at + 1), read(at + 2), read(at + 3), read(at + 4), read(at + 5), read(at + 6))


@triton.jit
def load_tile(work: WorkList, index: tl.tensor) -> Tile:
    at = work.tiles + index * _TILE
    return Tile(
        read(at), read(at + 1), read(at + 2), read(at + 3), read(at + 4), read(at + 5), read(at + 6), read(at + 7)
    )


@triton.jit
def load_splits(work: WorkList, index: tl.tensor) -> Splits:
    at = work.tiles + index * _TILE
    return Splits(read(at + 8), read(at + 9), read(at + 10), read(at + 11))


@triton.jit
def store_counts(work: WorkList, queue: tl.tensor, counts: Counts) -> None:
    _store_fields(work.counts + queue * _COUNTS, counts, True)


@triton.jit
def store_tile(work: WorkList, index: tl.tensor, tile: Tile, valid: tl.tensor) -> None:
    _store_fields(work.tiles + index * _TILE, tile, valid)


@triton.jit
def store_splits(work: WorkList, index: tl.tensor, splits: Splits, valid: tl.tensor) -> None:
    _store_fields(work.tiles + index * _TILE + 8, splits, valid)


@triton.jit
def _store_fields(at: tl.tensor, fields: tl.tuple, valid: tl.tensor) -> None:
    for field in tl.static_range(len(fields)):
        tl.store(at + field, fields[field], mask=valid)


@triton.jit
def vector_of(tile: Tile, splits: Splits, kv_head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where the first partial result of one of a split tile's rows is kept. Its others follow."""
    return splits.first_vector + (kv_head * (tile.row_stop - tile.row_start) + row - tile.row_start) * splits.partials
