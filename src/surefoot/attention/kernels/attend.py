"""The portable attention kernel. With a short tile it is split-KV decode; with a tall one, prefill."""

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
from surefoot.attention.kernels.packing import load_rows, store_item, unpack
from surefoot.attention.kernels.paging import load_block, locate, look_up_pages, scale_of, warm_up
from surefoot.attention.kernels.scores import Lens, hide_unseen, is_plain, lens_of, to_scores
from surefoot.attention.kernels.softmax import Softmax, empty_softmax, fold_keys, fold_sinks, log2_sum_of, normalised
from surefoot.attention.kernels.tickets import NO_TICKET, Item, first_ticket, load_item, next_ticket, open_queues
from surefoot.runtime.kernels.common import follow_previous_kernel


@triton.jit
def attend(
    k: Pool,
    v: Pool,
    q: Rows,
    table: Table,
    scoring: Scoring,
    visibility: Visibility,
    out: Rows,
    lse: Lse,
    extent: Extent,
    work: Work,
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
        item = load_item(work, ticket, table, extent, C)
        tile = item.tile
        pages = look_up_pages(table, tile, tile.key_start + tl.arange(0, C.KEYS), C, ".cg")
        if C.WARM_KEYS:
            warm_up(k, v, table, item, tl.arange(0, C.WARM_KEYS), C)
        follow_previous_kernel(C.PDL)

        row = tile.row_start + tl.arange(0, C.ROWS)
        rows = unpack(row, tile, item.kv_head, extent, C)
        lens = lens_of(tile, rows, scale_of(k), scoring, visibility, C)
        state = _sweep_keys(load_rows(q, rows, C), k, v, table, lens, item, pages, C)
        state = fold_sinks(state, scoring, rows, item.piece)
        store_item(out, lse, work, item, row, rows, normalised(state, scale_of(v)), log2_sum_of(state), C)
        ticket = next_ticket(work, queues, ticket)


@triton.jit
def _sweep_keys(
    queries: tl.tensor,
    k: Pool,
    v: Pool,
    table: Table,
    lens: Lens,
    item: Item,
    next_pages: tl.tensor,
    C: AttendConstants,
) -> Softmax:
    tile, state = item.tile, empty_softmax(C.ROWS, C.DIMS)
    # If blocks are whole pages long, each has the first one's slots, and their part of the addresses leaves the loop.
    SAME_SLOTS: tl.constexpr = C.PAGE_SIZE != 0 and C.KEYS % C.PAGE_SIZE == 0
    first_keys = tile.key_start + tl.arange(0, C.KEYS)
    for first in range(tile.key_start, tile.key_stop, C.KEYS):
        keys = first + tl.arange(0, C.KEYS)
        pages, slots = locate(table, tile, first_keys if SAME_SLOTS else keys, next_pages, C)
        # Page ids are fetched a block ahead, so that the copies of K and V never wait for them.
        next_pages = look_up_pages(table, tile, keys + C.KEYS, C, "")
        k_block = load_block(k, pages, slots, item.kv_head, keys < tile.key_stop, C).to(queries.dtype)
        v_block = load_block(v, pages, slots, item.kv_head, keys < tile.key_stop, C).to(queries.dtype)

        products = tl.dot(queries, tl.trans(k_block), input_precision="ieee")
        scores = to_scores(products, lens, first, tl.arange(0, C.KEYS), C)
        if not is_plain(scores, lens, first, C):
            scores = hide_unseen(scores, lens, keys)
        state = fold_keys(state, scores, v_block)
    return state
