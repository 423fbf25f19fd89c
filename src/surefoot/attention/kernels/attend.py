"""The portable attention kernel. With a short tile it is split-KV decode; with a tall one, prefill."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import (
    AttendConstants,
    Crew,
    Extent,
    Lse,
    Pool,
    Rows,
    Scoring,
    Table,
    Visibility,
    Work,
)
from surefoot.attention.kernels.packing import load_rows, store_result, unpack
from surefoot.attention.kernels.paging import first_block, holds, load_block, locate, look_up_pages, scale_of, warm_up
from surefoot.attention.kernels.partials import partial_vectors, store_partials
from surefoot.attention.kernels.scores import Lens, hide_unseen, is_plain, lens_of, to_scores
from surefoot.attention.kernels.segments import count_segments, segment_stop
from surefoot.attention.kernels.softmax import (
    Softmax,
    empty_softmax,
    fold_keys,
    fold_partial,
    fold_sinks,
    log2_sum_of,
    normalised,
)
from surefoot.attention.kernels.tickets import NO_TICKET, Item, first_ticket, load_item, next_ticket, open_queues
from surefoot.attention.kernels.worklist import Tile, with_keys
from surefoot.runtime.kernels.common import follow_previous_kernel


class Sweep(NamedTuple):
    """What stays the same for all of an item's keys."""

    queries: tl.tensor
    k: Pool
    v: Pool
    table: Table
    lens: Lens
    item: Item


@triton.jit
def attend(
    k: Pool,
    v: Pool,
    q: Rows,
    table: Table,
    visibility: Visibility,
    out: Rows,
    lse: Lse,
    extent: Extent,
    work: Work,
    scoring: Scoring,
    crew: Crew,
    C: AttendConstants,
) -> None:
    """out = softmax([softcap(q.k * scale) - slope * |distance|, sink]) . [v, 0], over the keys each query sees.

    Grid: the persistent workers. They write whole tiles to ``out`` and ``lse``, and pieces to the workspace.
    """
    queues = open_queues(work, crew, extent, C)
    ticket = first_ticket(queues)
    if tl.program_id(0) == 0 and ticket == NO_TICKET:  # a kernel must not end before the one it follows
        follow_previous_kernel(C.PDL)
    while ticket != NO_TICKET:
        item = load_item(work, ticket, table, visibility, extent, C)
        tile = item.tile
        pages = _first_pages(table, tile, C)
        if C.WARM_KEYS:
            warm_up(k, v, table, item, tl.arange(0, C.WARM_KEYS), C)
        follow_previous_kernel(C.PDL)

        row = tile.row_start + tl.arange(0, C.ROWS)
        rows = unpack(row, tile, item.kv_head, extent, C)
        lens = lens_of(tile, rows, scale_of(k), scoring, visibility, C)
        sweep = Sweep(load_rows(q, rows, C), k, v, table, lens, item)
        if C.INVARIANT:
            state, key = empty_softmax(C.ROWS, C.DIMS), tile.key_start
            for index in range(count_segments(tile, visibility)):
                segment = with_keys(tile, key, tl.minimum(segment_stop(key, visibility), tile.key_stop))
                part, key = _sweep_keys(sweep, segment, _first_pages(table, segment, C), C), segment.key_stop
                if item.partials > 1:
                    store_partials(work, partial_vectors(item, row, index), part, rows.live, C)
                else:
                    state = fold_partial(state, part)
        else:
            state = _sweep_keys(sweep, tile, pages, C)
            if item.partials > 1:
                store_partials(work, partial_vectors(item, row, 0), state, rows.live, C)
        if item.partials == 1:
            state = fold_sinks(state, scoring, rows)
            store_result(out, lse, rows, normalised(state, scale_of(v)), log2_sum_of(state), C)
        ticket = next_ticket(work, queues, ticket)


@triton.jit
def _first_pages(table: Table, tile: Tile, C: AttendConstants) -> tl.tensor:
    return look_up_pages(table, tile, first_block(tile, C) + tl.arange(0, C.KEYS), C, ".cg")


@triton.jit
def _sweep_keys(sweep: Sweep, part: Tile, next_pages: tl.tensor, C: AttendConstants) -> Softmax:
    """Over some of the item's keys. ``next_pages`` are those of their first block."""
    queries, k, v, table, lens, item = sweep
    tile, state = item.tile, empty_softmax(C.ROWS, C.DIMS)
    # If blocks are whole pages long, each has the first one's slots, and their part of the addresses leaves the loop.
    SAME_SLOTS: tl.constexpr = C.PAGE_SIZE != 0 and C.KEYS % C.PAGE_SIZE == 0
    first_keys = first_block(tile, C) + tl.arange(0, C.KEYS)
    for first in range(first_block(part, C), part.key_stop, C.KEYS):
        keys = first + tl.arange(0, C.KEYS)
        pages, slots = locate(table, tile, first_keys if SAME_SLOTS else keys, next_pages, C)
        # Page ids are fetched a block ahead, so that the copies of K and V never wait for them.
        next_pages = look_up_pages(table, tile, keys + C.KEYS, C, "")
        k_block = load_block(k, pages, slots, item.kv_head, holds(tile, keys, C), C).to(queries.dtype)
        v_block = load_block(v, pages, slots, item.kv_head, holds(tile, keys, C), C).to(queries.dtype)

        products = tl.dot(queries, tl.trans(k_block), input_precision="ieee")
        scores = to_scores(products, lens, first, tl.arange(0, C.KEYS), C)
        if not is_plain(scores, lens, first, C):
            scores = hide_unseen(scores, lens, keys)
        state = fold_keys(state, scores, v_block)
    return state
