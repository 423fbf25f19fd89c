"""How persistent workers share out the work list.

A *ticket* names a lane, one of its items, and a KV head. Each worker is dealt its first, and then claims the next of
the same lane from a counter. When that lane runs out it moves to the other. So in a launch that serves both, a few
workers keep memory busy with decodes while the rest keep the tensor cores busy with prefill.

Who does an item never changes its result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, Crew, Extent, Table, Visibility, Work
from surefoot.attention.kernels.segments import pieces_origin, segment_index
from surefoot.attention.kernels.worklist import (
    DECODE,
    PREFILL,
    Tile,
    entry,
    load_counts,
    load_pieces,
    load_tile,
    read,
    vector_of,
    with_keys,
    with_rows,
)
from surefoot.runtime.kernels.common import wait_for_previous_kernel

NO_TICKET = tl.constexpr(-1)


class Queues(NamedTuple):
    decode: tl.tensor  # tickets in each lane
    prefill: tl.tensor
    decoders: tl.tensor  # workers that are dealt a decode ticket


class Item(NamedTuple):
    tile: Tile  # narrowed to this worker's rows and keys
    kv_head: tl.tensor
    partials: tl.tensor  # for each row of the whole tile; 1 unless that is a split
    first_vector: tl.tensor  # of its first row's first partial result


@triton.jit
def open_queues(work: Work, crew: Crew, extent: Extent, C: AttendConstants) -> Queues:
    """It must come before any other read of the plan or the block table."""
    if work.is_pending:
        wait_for_previous_kernel(C.PDL)
    decode = load_counts(work, DECODE).items * extent.heads * crew.decode
    prefill = load_counts(work, PREFILL).items * extent.heads * crew.prefill * C.PARTS
    return Queues(decode, prefill, tl.minimum(decode, tl.maximum(crew.decoders, tl.num_programs(0) - prefill)))


@triton.jit
def first_ticket(queues: Queues) -> tl.tensor:
    worker = tl.program_id(0)
    index = worker - queues.decoders
    in_prefill = tl.where(index < queues.prefill, entry(PREFILL, index), NO_TICKET)
    return tl.where(index < 0, entry(DECODE, worker), in_prefill)


@triton.jit
def next_ticket(work: Work, queues: Queues, ticket: tl.tensor) -> tl.tensor:
    """Only after waiting for the previous kernel: the `finish` before this launch resets the counters."""
    lane = ticket & 1
    ticket = _claim(work, queues, lane)
    if ticket == NO_TICKET:
        ticket = _claim(work, queues, 1 - lane)
    return ticket


@triton.jit
def _claim(work: Work, queues: Queues, lane: tl.tensor) -> tl.tensor:
    tickets = tl.where(lane == DECODE, queues.decode, queues.prefill)
    index = tl.where(lane == DECODE, queues.decoders, tl.num_programs(0) - queues.decoders)
    if index < tickets:
        index += tl.atomic_add(work.claims + lane, 1, sem="relaxed")
    return tl.where(index < tickets, entry(lane, index), NO_TICKET)


@triton.jit
def reachable_stop(tile: Tile, table: Table) -> tl.tensor:
    """Keys that the request's row of the table cannot address are left out."""
    return tl.minimum(tile.key_stop, tl.where(tile.request < table.requests, table.capacity - tile.kv_start, 0))


@triton.jit
def load_item(
    work: Work, ticket: tl.tensor, table: Table, visibility: Visibility, extent: Extent, C: AttendConstants
) -> Item:
    """A kernel with short tiles takes a prefill item in PARTS parts: a wrong hint costs time, not correctness."""
    lane, kv_head, index = ticket & 1, (ticket >> 1) % extent.heads, (ticket >> 1) // extent.heads
    part = tl.where(lane == PREFILL, index % C.PARTS, 0)
    index = tl.where(lane == PREFILL, index // C.PARTS, index)
    record = read(work.items + entry(lane, index))
    whole, pieces = load_tile(work, record), load_pieces(work, record)
    piece = index - pieces.first_item

    row_start = whole.row_start + part * C.ROWS
    row_stop = tl.minimum(row_start + C.ROWS, whole.row_stop)
    if C.INVARIANT:
        origin = pieces_origin(whole, visibility) + piece * pieces.keys
        key_start = tl.maximum(origin, whole.key_start)
        partial = segment_index(key_start, visibility) - segment_index(whole.key_start, visibility)
    else:
        origin = whole.key_start + piece * pieces.keys
        key_start, partial = origin, piece
    key_stop = tl.where(row_start < row_stop, reachable_stop(whole, table), 0)
    key_stop = tl.maximum(origin + tl.minimum(key_stop - origin, pieces.keys), key_start)

    tile = with_keys(with_rows(whole, row_start, row_stop), key_start, key_stop)
    return Item(tile, kv_head, pieces.partials, vector_of(whole, pieces, kv_head, row_start) + partial)
