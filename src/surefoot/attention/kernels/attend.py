"""The attention kernel. With a short tile it is split-KV decode; with a tall one, prefill."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import (
    AttendConstants,
    Extent,
    Lane,
    Lse,
    Pool,
    Rows,
    Scoring,
    Strays,
    Table,
    Visibility,
)
from surefoot.attention.kernels.packing import Packed, load_rows, partial_addresses, store_result, store_vectors, unpack
from surefoot.attention.kernels.paging import load_block, locate, look_up_pages, reachable_stop, scale_of
from surefoot.attention.kernels.scores import alibi_bias, band_of, hide_outside, to_scores
from surefoot.attention.kernels.softmax import Softmax, empty_softmax, fold_keys, fold_sinks, normalise
from surefoot.attention.kernels.worklist import (
    UNSPLIT,
    Tile,
    count_items,
    count_strays,
    is_first_piece,
    load_cut,
    load_item,
    load_stray,
)
from surefoot.runtime.kernels.common import INF, LOG2_E, follow_previous_kernel, is_given


@triton.jit
def attend(
    q: Rows,
    k: Pool,
    v: Pool,
    table: Table,
    scoring: Scoring,
    visibility: Visibility,
    out: Rows,
    lse: Lse,
    extent: Extent,
    lane: Lane,
    strays: Strays,
    C: AttendConstants,
) -> None:
    """out = softmax([softcap(q.k * scale) - slope * |distance|, sink]) . [v, 0], over the keys each query sees.

    Grid: (KV heads, workers). A worker writes the tiles that it holds whole to ``out`` and ``lse``, and its pieces of
    split tiles to the lane's slots.
    """
    follow_previous_kernel(C.PDL)
    kv_head, worker = tl.program_id(0), tl.program_id(1)
    begin, end = load_cut(lane, worker), load_cut(lane, worker + 1)
    own = count_items(begin, end)
    items = own
    if C.ADOPTS:
        items += count_strays(strays, worker, lane.workers)

    for step in range(items):
        if C.ADOPTS and step >= own:
            item = load_stray(strays, (step - own) * lane.workers + worker, C.ROWS)
        else:
            item = load_item(lane, worker, begin, end, step)
        tile = item.tile
        rows = unpack(tile.row_start + tl.arange(0, C.ROWS), tile.row_stop, tile.first_token, kv_head, extent, C)

        state = _sweep_keys(q, k, v, table, scoring, visibility, tile, rows, kv_head, C)
        if is_given(scoring.sinks) & is_first_piece(item):
            state = fold_sinks(state, tl.load(scoring.sinks + rows.head, mask=rows.live, other=-INF) * LOG2_E)
        values, log2_sum = normalise(state, scale_of(v))

        if item.slot == UNSPLIT:
            store_result(out, lse, rows, values, log2_sum, C)
        else:
            vectors, sums = partial_addresses(lane, item.slot, kv_head, tl.arange(0, C.ROWS), extent, C.ROWS, C)
            store_vectors(vectors, values, rows.live, C)
            tl.store(sums, log2_sum, mask=rows.live)


@triton.jit
def _sweep_keys(
    q: Rows,
    k: Pool,
    v: Pool,
    table: Table,
    scoring: Scoring,
    visibility: Visibility,
    tile: Tile,
    rows: Packed,
    kv_head: tl.tensor,
    C: AttendConstants,
) -> Softmax:
    stop = reachable_stop(table, tile)
    next_pages = look_up_pages(table, tile, tile.key_start + tl.arange(0, C.KEYS), stop, C)
    queries = load_rows(q, rows, C)
    scale = scoring.scale * scale_of(k)
    if C.ALIBI:
        slopes = tl.load(scoring.slopes + rows.head)

    positions = tile.first_position + (rows.token - tile.first_token)
    band = band_of(positions, stop, visibility)
    # Every row sees the keys from the start of the last row's band to the end of the first row's.
    common_start = band_of(tile.first_position + (tile.row_stop - 1) // C.GROUP, stop, visibility).start
    common_stop = band_of(tile.first_position + tile.row_start // C.GROUP, stop, visibility).stop

    state = empty_softmax(C.ROWS, C.DIMS)
    for first in range(tile.key_start, stop, C.KEYS):
        keys = first + tl.arange(0, C.KEYS)
        pages, slots = locate(table, tile, keys, next_pages, C)
        # Page ids are fetched a block ahead, so that the copies of K and V never wait for them.
        next_pages = look_up_pages(table, tile, keys + C.KEYS, stop, C)
        k_block = load_block(k, pages, slots, kv_head, keys < stop, C).to(queries.dtype)
        v_block = load_block(v, pages, slots, kv_head, keys < stop, C).to(queries.dtype)

        scores = to_scores(tl.dot(queries, tl.trans(k_block), input_precision="ieee"), scale, scoring, C)
        if C.ALIBI:
            scores += alibi_bias(slopes, positions, keys)
        if (first < common_start) | (first + C.KEYS > common_stop):
            scores = hide_outside(scores, band, keys)
        state = fold_keys(state, scores, v_block)
    return state
