"""A consumer's warpgroup: the matrix products and the softmax for 64 of an item's rows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma_wait

from surefoot.ops.attention.kernels.arguments import BlockTable, CacheTensor, MaskArgs, Scale
from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.ops.attention.kernels.hopper.epilogue import EpilogueArgs, close_segment, epilogue
from surefoot.ops.attention.kernels.hopper.heads import block_operands
from surefoot.ops.attention.kernels.hopper.items import Item, Span, peek_item
from surefoot.ops.attention.kernels.hopper.products import (
    new_accumulators,
    release_if,
    start_pv,
    start_qk,
    take_queries,
    wait_for_block,
    zero_out_of_range_rows,
)
from surefoot.ops.attention.kernels.hopper.softmax import (
    accumulator_layout,
    as_state,
    first_softmax,
    masked_scores,
    next_row_max,
    next_softmax,
    pack,
    rescaled,
    reset_if,
    unpacked,
)
from surefoot.ops.attention.kernels.packing import unpack
from surefoot.ops.attention.kernels.paging import prefetch_kv, scale_of
from surefoot.ops.attention.kernels.scores import ScoreParams, score_params
from surefoot.ops.attention.kernels.segments import segment_stop
from surefoot.ops.attention.kernels.worklist import with_rows
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pdl import pdl_wait
from surefoot.runtime.kernels.pipeline import Pipeline, consumer_release, consumer_wait
from surefoot.runtime.kernels.wgmma import wait_for_products

_WG_ROWS = gl.constexpr(CONSUMER_ROWS)


class Pipelines(NamedTuple):
    items: Pipeline
    queries: Pipeline
    k: Pipeline
    v: Pipeline
    pingpong: gl.shared_memory_descriptor  # a barrier for each consumer


class Progress(NamedTuple):
    """What this program has used of its pipelines."""

    items: gl.tensor
    blocks: gl.tensor


@gluon.jit
def consume(
    inputs: Pipelines,
    k: CacheTensor,
    v: CacheTensor,
    scales: gl.tuple,
    table: BlockTable,
    mask_args: MaskArgs,
    to: EpilogueArgs,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    done, item = first_item(inputs.items, k, v, table, RANK == 0, C)
    k_scale, v_scale = scale_of(scales[0]), scales[1]

    while item.partials > 0:
        own = _own_rows(item, RANK)
        if own.tile.row_start < own.tile.row_stop:
            params = params_of(own, k_scale, mask_args, to, accumulator_layout(C.BLOCK_N), C)
            _attend(inputs, done, own, params, mask_args, v_scale, to, RANK, C)
        else:
            _skip_item(inputs, done, item.span, RANK, C)
        consumer_release(inputs.items, done.items)
        done = Progress(done.items + 1, done.blocks + item.span.blocks)
        item = peek_item(inputs.items, done.items)


@gluon.jit
def first_item(
    items: Pipeline, k: CacheTensor, v: CacheTensor, table: BlockTable, PREFETCHES: gl.constexpr, C: HopperConstants
) -> tuple[Progress, Item]:
    """Returns when the kernel before this one has ended."""
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    item = peek_item(items, done.items)
    if PREFETCHES and C.PREFETCH_N:
        prefetch_kv(k, v, table, item, gl.arange(0, C.PREFETCH_N, gl.BlockedLayout([1], [32], [4], [0])), C)
    pdl_wait(C.PDL)
    return done, item


@gluon.jit
def params_of(
    item: Item, k_scale: gl.tensor, mask_args: MaskArgs, to: EpilogueArgs, SCORES: gl.constexpr, C: HopperConstants
) -> ScoreParams:
    """For scores in this layout."""
    row = item.tile.row_start + gl.arange(0, min(C.BLOCK_M, _WG_ROWS), gl.SliceLayout(1, SCORES))
    rows = unpack(row, item.tile, item.kv_head, to.sizes)
    return score_params(item.tile, rows, to.sizes, k_scale, to.score_args, mask_args, C)


@gluon.jit
def _attend(
    inputs: Pipelines,
    done: Progress,
    item: Item,
    params: ScoreParams,
    mask_args: MaskArgs,
    v_scale: Scale,
    to: EpilogueArgs,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    """The mainloop. The tensor cores compute one block's PV product while the next block's softmax runs.

    With batch invariance that goes on across segments: each is closed while the next one's first P waits.
    No register is spare, so little is held through the loop: the item and V's scale are loaded after it.
    """
    dtype: gl.constexpr = inputs.v.data[0].dtype
    span = item.span
    first_key = span.origin - item.tile.kv_start
    segments, next_segment = gl.to_tensor(0), segment_stop(first_key, mask_args)
    continues = gl.to_tensor(True)  # whether the next block adds to `accs`, or begins a segment
    accs = new_accumulators(C.HEAD_DIM_V)
    n, queries = done.blocks, take_queries(inputs.queries, done.items, RANK, C)
    wait_for_block(inputs.k, n, C)
    qk = warpgroup_mma_wait(0, deps=[start_qk(queries, inputs.k, n, C)])
    consumer_release(inputs.k, n)
    RELEASES_EARLY: gl.constexpr = C.Q_STAGES == 1 and not C.Q_IN_REGS  # the next item's queries wait for the room
    if RELEASES_EARLY:
        release_if(inputs.queries, done.items, span.blocks == 1)
    p, stats = first_softmax(masked_scores(qk, params, first_key, C), params.factor)
    packed = pack(p, dtype)
    start, stop = span.start - span.origin, span.stop - span.origin
    zero_out_of_range_rows(inputs.v, n, start, start, stop, C)

    last_stop = first_key + span.blocks * C.BLOCK_N
    for key in range(first_key + C.BLOCK_N, last_stop, C.BLOCK_N):
        wait_for_block(inputs.k, n + 1, C)
        _pingpong_wait(inputs.pingpong, n - done.items, RANK, C)
        qk_gemm = start_qk(queries, inputs.k, n + 1, C)
        wait_for_block(inputs.v, n, C)
        pv_gemms = start_pv(unpacked(packed, dtype), block_operands(inputs.v, n, C.HEAD_DIM_V), accs, continues)
        _pingpong_arrive(inputs.pingpong, RANK, C)

        qk = warpgroup_mma_wait(len(accs), deps=[qk_gemm])
        consumer_release(inputs.k, n + 1)
        if RELEASES_EARLY:
            release_if(inputs.queries, done.items, key + C.BLOCK_N >= last_stop)
        earlier = stats
        raw = masked_scores(qk, params, key, C)
        if C.INVARIANT:
            continues = key != next_segment
            stats = reset_if(stats, not continues)
        stats, factors, rescale = next_row_max(raw, params.factor, stats)
        if C.INTRA_WG_OVERLAP:
            p, stats = next_softmax(raw, factors, stats)
            consumer_wait(inputs.v, n)  # never waits, but stops ptxas from lifting the next line above the softmax
            accs, p = _finished_after(pv_gemms, p)
            consumer_release(inputs.v, n)
        else:
            accs, rescale = _finished_after(pv_gemms, rescale)
            consumer_release(inputs.v, n)
            p, stats = next_softmax(raw, factors, stats)
        packed = pack(p, dtype)
        if not C.INVARIANT or continues:
            accs = [rescaled(acc, rescale) for acc in accs]
        else:
            own = _own_rows(peek_item(inputs.items, done.items), RANK)
            accs = close_segment(as_state(accs, earlier, params.factor), own, segments, to, C)
            segments, next_segment = segments + 1, segment_stop(key, mask_args)
        n += 1

    if not C.Q_IN_REGS and not RELEASES_EARLY:
        consumer_release(inputs.queries, done.items)
    zero_out_of_range_rows(inputs.v, n, stop, 0, stop, C)  # the rows before `start` are zeros by now
    wait_for_block(inputs.v, n, C)
    accs = wait_for_products(
        start_pv(unpacked(packed, dtype), block_operands(inputs.v, n, C.HEAD_DIM_V), accs, continues)
    )
    consumer_release(inputs.v, n)
    item = _own_rows(peek_item(inputs.items, done.items), RANK)
    epilogue(as_state(accs, stats, params.factor), 0, scale_of(v_scale), item, segments, to, C)


@gluon.jit
def _finished_after(started: gl.tuple, value: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """Waits for the products, but not until the value has been computed."""
    results = warpgroup_mma_wait(0, deps=started + (value,))  # noqa: RUF005
    return results[: len(started)], results[len(started)]


@gluon.jit
def _skip_item(inputs: Pipelines, done: Progress, span: Span, RANK: gl.constexpr, C: HopperConstants) -> None:
    """Keep in step with the other consumers through an item that has no rows for this one."""
    _skip(inputs.queries, done.items)
    _skip(inputs.k, done.blocks)
    for n in range(done.blocks, done.blocks + span.blocks - 1):
        _pingpong_wait(inputs.pingpong, n - done.items, RANK, C)
        _pingpong_arrive(inputs.pingpong, RANK, C)
        _skip(inputs.k, n + 1)
        _skip(inputs.v, n)
    _skip(inputs.v, done.blocks + span.blocks - 1)


@gluon.jit
def _skip(pipeline: Pipeline, n: gl.tensor) -> None:
    consumer_wait(pipeline, n)
    barrier()
    consumer_release(pipeline, n)


@gluon.jit
def _pingpong_wait(
    pingpong: gl.shared_memory_descriptor, round: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> None:
    """With pingpong, one consumer's softmax falls beside another's products."""
    if C.PINGPONG:
        mbarrier.wait(pingpong.index(RANK), round & 1 ^ (1 if RANK == 0 else 0))


@gluon.jit
def _pingpong_arrive(pingpong: gl.shared_memory_descriptor, RANK: gl.constexpr, C: HopperConstants) -> None:
    if C.PINGPONG:
        mbarrier.arrive(pingpong.index((RANK + 1) % (C.BLOCK_M // _WG_ROWS)))


@gluon.jit
def _own_rows(item: Item, RANK: gl.constexpr) -> Item:
    start = item.tile.row_start + RANK * _WG_ROWS
    tile = with_rows(item.tile, start, gl.minimum(start + _WG_ROWS, item.tile.row_stop))
    return Item(tile, item.kv_head, item.partials, item.first_vector + RANK * _WG_ROWS * item.partials, item.span)
