"""The portable attention kernel. With a short tile it is split-KV decode; with a tall one, prefill."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import (
    AttendConstants,
    BlockTable,
    CacheTensor,
    GqaSizes,
    HeadTensor,
    Lse,
    MaskArgs,
    QueueChoice,
    Scale,
    ScoreArgs,
    WorkList,
)
from surefoot.ops.attention.kernels.packing import load_vectors, row_starts, store_result, unpack
from surefoot.ops.attention.kernels.paging import (
    addresses,
    first_block,
    holds,
    is_view,
    locate,
    look_up_pages,
    prefetch_kv,
    scale_of,
)
from surefoot.ops.attention.kernels.partials import partial_vectors, store_partials
from surefoot.ops.attention.kernels.scheduler import NO_WORK, WorkItem, first_work, load_item, next_work, open_queues
from surefoot.ops.attention.kernels.scores import (
    ScoreParams,
    apply_mask,
    is_unmasked,
    raw_scores,
    score_params,
    true_scores,
)
from surefoot.ops.attention.kernels.segments import count_segments, segment_stop
from surefoot.ops.attention.kernels.softmax import (
    SoftmaxState,
    add_sinks,
    empty_softmax,
    lse2_of,
    merge_state,
    normalised,
    update_with_block,
)
from surefoot.ops.attention.kernels.worklist import Tile, with_keys
from surefoot.runtime.kernels.fp8 import from_stored
from surefoot.runtime.kernels.pdl import pdl_sync


class MainloopArgs(NamedTuple):
    """What stays the same for all of an item's keys."""

    queries: tl.tuple  # as `_load_in_parts` gives them
    k: CacheTensor
    v: CacheTensor
    table: BlockTable
    params: ScoreParams
    item: WorkItem


@triton.jit
def attend(
    k: CacheTensor,
    k_scale: Scale,
    v: CacheTensor,
    v_scale: Scale,
    q: HeadTensor,
    table: BlockTable,
    mask_args: MaskArgs,
    out: HeadTensor,
    lse: Lse,
    sizes: GqaSizes,
    work: WorkList,
    score_args: ScoreArgs,
    choice: QueueChoice,
    C: AttendConstants,
) -> None:
    """out = softmax([softcap(q.k * scale) - slope * |distance|, sink]) . [v, 0], over the keys each query sees.

    Grid: the persistent workers. They write whole tiles to ``out`` and ``lse``, and splits to the workspace.
    """
    queues = open_queues(work, choice, sizes, C)
    work_id = first_work(queues)
    if tl.program_id(0) == 0 and work_id == NO_WORK:  # a kernel must not end before the one it follows
        pdl_sync(C.PDL)
    while work_id != NO_WORK:
        item = load_item(work, queues, work_id, table, mask_args, sizes, C)
        tile = item.tile
        pages = _first_pages(table, tile, C)
        if C.PREFETCH_N:
            prefetch_kv(k, v, table, item, tl.arange(0, C.PREFETCH_N), C)
        pdl_sync(C.PDL)

        row = tile.row_start + tl.arange(0, C.BLOCK_M)
        rows = unpack(row, tile, item.kv_head, sizes)
        params = score_params(tile, rows, sizes, scale_of(k_scale), score_args, mask_args, C)
        args = MainloopArgs(_load_in_parts(row_starts(q, rows), rows.valid, C), k, v, table, params, item)
        if C.INVARIANT:
            state, key = empty_softmax(C.BLOCK_M, C.BLOCK_DV), tile.key_start
            for index in range(count_segments(tile, mask_args)):
                segment = with_keys(tile, key, tl.minimum(segment_stop(key, mask_args), tile.key_stop))
                part, key = _attend_keys(args, segment, _first_pages(table, segment, C), C), segment.key_stop
                if item.partials > 1:
                    store_partials(work, partial_vectors(item, row, index), part, rows.valid, C)
                else:
                    state = merge_state(state, part)
        else:
            state = _attend_keys(args, tile, pages, C)
            if item.partials > 1:
                store_partials(work, partial_vectors(item, row, 0), state, rows.valid, C)
        if item.partials == 1:
            state = add_sinks(state, score_args, rows)
            store_result(out, lse, rows, normalised(state, scale_of(v_scale)), lse2_of(state), C)
        work_id = next_work(work, queues, work_id)


@triton.jit
def _first_pages(table: BlockTable, tile: Tile, C: AttendConstants) -> tl.tensor:
    return look_up_pages(table, tile, first_block(tile, C) + tl.arange(0, C.BLOCK_N), C, ".cg")


@triton.jit
def _load_in_parts(starts: tl.tensor, valid: tl.tensor, C: AttendConstants) -> tl.tuple:
    """Rows of q or K: their first BLOCK_D columns, and the tail if they have one."""
    parts = (load_vectors(starts, valid, C.HEAD_DIM, C.BLOCK_D),)
    if C.BLOCK_TAIL:
        parts += (load_vectors(starts + C.BLOCK_D, valid, C.HEAD_DIM - C.BLOCK_D, C.BLOCK_TAIL),)  # type: ignore[assignment]
    return parts


@triton.jit
def _attend_keys(args: MainloopArgs, part: Tile, pages: tl.tensor, C: AttendConstants) -> SoftmaxState:
    """Over some of the item's keys. ``pages`` are those of their first block."""
    if not C.LATENT:
        state = _mainloop(args, part, pages, False, None, C)
    elif is_view(args.v, args.k):
        state = _mainloop(args, part, pages, True, None, C)
    else:  # the tile leaves no shared memory for stages of V
        state = _mainloop(args, part, pages, False, 1, C)
    return state


@triton.jit
def _mainloop(
    args: MainloopArgs,
    part: Tile,
    next_pages: tl.tensor,
    V_IN_K: tl.constexpr,
    STAGES: tl.constexpr,
    C: AttendConstants,
) -> SoftmaxState:
    queries, k, v, table, params, item = args
    dtype: tl.constexpr = queries[0].dtype
    tile, state = item.tile, empty_softmax(C.BLOCK_M, C.BLOCK_DV)
    # If blocks are whole pages long, each has the first one's slots, and their part of the addresses leaves the loop.
    first_keys = first_block(tile, C) + tl.arange(0, C.BLOCK_N)
    for first in tl.range(first_block(part, C), part.key_stop, C.BLOCK_N, num_stages=STAGES):
        keys = first + tl.arange(0, C.BLOCK_N)
        pages, slots = locate(table, tile, first_keys if C.WHOLE_PAGES else keys, next_pages)
        # Page ids are fetched a block ahead, so that the copies of K and V never wait for them.
        next_pages = look_up_pages(table, tile, keys + C.BLOCK_N, C, "")
        k_parts = _load_in_parts(addresses(k, pages, slots, item.kv_head), holds(tile, keys, C), C)
        k_block = from_stored(k_parts[0], dtype)
        if V_IN_K:
            v_block = k_block
        else:
            v_starts = addresses(v, pages, slots, item.kv_head)
            v_block = from_stored(load_vectors(v_starts, holds(tile, keys, C), C.HEAD_DIM_V, C.BLOCK_DV), dtype)

        qk = tl.dot(queries[0], tl.trans(k_block), input_precision="ieee")
        if C.BLOCK_TAIL:
            qk = tl.dot(queries[1], tl.trans(from_stored(k_parts[1], dtype)), qk, input_precision="ieee")
        raw = raw_scores(qk, params, first, tl.arange(0, C.BLOCK_N), C)
        if not is_unmasked(params, first, C):
            raw = apply_mask(raw, params, keys)
        state = update_with_block(state, raw, params.factor, v_block)
    return SoftmaxState(state.acc, state.row_sum, true_scores(state.row_max, params.factor))
