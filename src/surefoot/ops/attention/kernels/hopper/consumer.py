"""A consumer's warpgroup: the matrix products and the softmax for 64 of an item's rows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from surefoot.ops.attention.kernels.arguments import BlockTable, CacheTensor, MaskArgs, Scale
from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.ops.attention.kernels.hopper.epilogue import EpilogueArgs, close_segment, epilogue
from surefoot.ops.attention.kernels.hopper.items import BOX, Span, span_of, take_item
from surefoot.ops.attention.kernels.hopper.softmax import (
    accumulator_layout,
    as_operand,
    as_state,
    first_softmax,
    masked_scores,
    next_row_max,
    next_softmax,
    pack,
    rescaled,
    reset_if,
)
from surefoot.ops.attention.kernels.packing import unpack
from surefoot.ops.attention.kernels.paging import prefetch_kv, scale_of
from surefoot.ops.attention.kernels.scheduler import WorkItem
from surefoot.ops.attention.kernels.scores import ScoreParams, score_params
from surefoot.ops.attention.kernels.segments import segment_stop
from surefoot.ops.attention.kernels.worklist import with_rows
from surefoot.runtime.kernels.gluon_compat import barrier
from surefoot.runtime.kernels.pdl import pdl_wait
from surefoot.runtime.kernels.pipeline import Pipeline, consumer_release, consumer_wait, stage_buffer, stage_of
from surefoot.runtime.kernels.swizzle import box, box_width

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
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    item = take_item(inputs.items, done.items)
    if RANK == 0 and C.PREFETCH_N:
        prefetch_kv(k, v, table, item, gl.arange(0, C.PREFETCH_N, gl.BlockedLayout([1], [32], [4], [0])), C)
    pdl_wait(C.PDL)
    k_scale, v_scale = scale_of(scales[0]), scales[1]

    while item.partials > 0:
        own, span = _own_rows(item, RANK), span_of(item.tile, C)
        tile = own.tile
        if tile.row_start < tile.row_stop:
            row = tile.row_start + gl.arange(0, _WG_ROWS, gl.SliceLayout(1, accumulator_layout(C.BLOCK_N)))
            params = score_params(
                tile, unpack(row, tile, item.kv_head, to.sizes), to.sizes, k_scale, to.score_args, mask_args, C
            )
            _attend(inputs, done, own, params, mask_args, v_scale, to, RANK, C)
        else:
            _skip_item(inputs, done, span, RANK, C)
        done = Progress(done.items + 1, done.blocks + span.blocks)
        item = take_item(inputs.items, done.items)


@gluon.jit
def _attend(
    inputs: Pipelines,
    done: Progress,
    item: WorkItem,
    params: ScoreParams,
    mask_args: MaskArgs,
    v_scale: Scale,
    to: EpilogueArgs,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    """The mainloop. The tensor cores compute one block's PV product while the next block's softmax runs.

    With batch invariance that goes on across segments: each is closed while the next one's first P waits.
    No register is spare, so little is held through the loop: V's scale, for one, is loaded after it.
    """
    dtype: gl.constexpr = inputs.v.data.dtype
    span = span_of(item.tile, C)
    first_key = span.origin - item.tile.kv_start
    segments, next_segment = gl.to_tensor(0), segment_stop(first_key, mask_args)
    continues = gl.to_tensor(True)  # whether the next block adds to `acc`, or begins a segment
    unused = gl.zeros([_WG_ROWS, C.BLOCK_N], gl.float32, accumulator_layout(C.BLOCK_N))
    acc = gl.zeros([_WG_ROWS, C.BLOCK_D], gl.float32, accumulator_layout(C.BLOCK_D))
    n, queries = done.blocks, _take_queries(inputs.queries, done.items, RANK, C)
    consumer_wait(inputs.k, n)
    qk = warpgroup_mma(queries, stage_buffer(inputs.k, n).permute((1, 0)), unused, use_acc=False)
    consumer_release(inputs.k, n)
    p, stats = first_softmax(masked_scores(qk, params, first_key, C), params.factor)
    packed = pack(p, dtype)
    start, stop = span.start - span.origin, span.stop - span.origin
    _zero_out_of_range_rows(inputs.v, n, start, start, stop, C)

    for key in range(first_key + C.BLOCK_N, first_key + span.blocks * C.BLOCK_N, C.BLOCK_N):
        consumer_wait(inputs.k, n + 1)
        _pingpong_wait(inputs.pingpong, n - done.items, RANK, C)
        qk_gemm = warpgroup_mma(
            queries, stage_buffer(inputs.k, n + 1).permute((1, 0)), unused, use_acc=False, is_async=True
        )
        consumer_wait(inputs.v, n)
        pv_gemm = warpgroup_mma(
            as_operand(packed, dtype, C), stage_buffer(inputs.v, n), acc, use_acc=continues, is_async=True
        )
        _pingpong_arrive(inputs.pingpong, RANK, C)

        qk = warpgroup_mma_wait(1, deps=[qk_gemm])
        consumer_release(inputs.k, n + 1)
        earlier = stats
        raw = masked_scores(qk, params, key, C)
        if C.INVARIANT:
            continues = key != next_segment
            stats = reset_if(stats, not continues)
        stats, factors, rescale = next_row_max(raw, params.factor, stats)
        if C.INTRA_WG_OVERLAP:
            p, stats = next_softmax(raw, factors, stats)
            consumer_wait(inputs.v, n)  # never waits, but stops ptxas from lifting the next line above the softmax
            acc, p = warpgroup_mma_wait(0, deps=[pv_gemm, p])
            consumer_release(inputs.v, n)
        else:
            acc, rescale = warpgroup_mma_wait(0, deps=[pv_gemm, rescale])
            consumer_release(inputs.v, n)
            p, stats = next_softmax(raw, factors, stats)
        packed = pack(p, dtype)
        if not C.INVARIANT or continues:
            acc = rescaled(acc, rescale)
        else:
            acc = close_segment(as_state(acc, earlier, params.factor), item, segments, to, C)
            segments, next_segment = segments + 1, segment_stop(key, mask_args)
        n += 1

    if not C.Q_IN_REGS:
        consumer_release(inputs.queries, done.items)
    _zero_out_of_range_rows(inputs.v, n, stop, 0, stop, C)  # the rows before `start` are zeros by now
    consumer_wait(inputs.v, n)
    acc = warpgroup_mma(as_operand(packed, dtype, C), stage_buffer(inputs.v, n), acc, use_acc=continues)
    consumer_release(inputs.v, n)
    epilogue(as_state(acc, stats, params.factor), scale_of(v_scale), item, segments, to, C)


@gluon.jit
def _take_queries(pipeline: Pipeline, n: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> gl.tensor:
    consumer_wait(pipeline, n)
    queries = pipeline.data.index(stage_of(pipeline, n) * (C.BLOCK_M // _WG_ROWS) + RANK)
    if C.Q_IN_REGS:
        queries = queries.load(gl.DotOperandLayout(0, accumulator_layout(C.BLOCK_N), 2))
        barrier()
        consumer_release(pipeline, n)
    else:
        fence_async_shared()
    return queries


@gluon.jit
def _zero_out_of_range_rows(
    values: Pipeline, n: gl.tensor, edge: gl.tensor, start: gl.tensor, stop: gl.tensor, C: HopperConstants
) -> None:
    """If an end of the span falls inside a box, zero the rows outside it: their weight is 0, but 0 * NaN is NaN.

    Slots count from the span's origin. Every consumer writes the same bytes, so none need wait for another.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    if edge % BOX != 0:
        slots = (edge & -BOX) + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))
        own = (slots >= start) & (slots < stop)
        consumer_wait(values, n)
        for column in gl.static_range(C.BLOCK_D // box_width(C.BLOCK_D, values.data.dtype)):
            target = box(values.data, stage_of(values, n), edge % C.BLOCK_N // BOX, column, BOX, 2)
            elements = target.load(LAYOUT)
            target.store(gl.where(own[:, None], elements, gl.zeros_like(elements)))
        fence_async_shared()
        barrier()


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
def _own_rows(item: WorkItem, RANK: gl.constexpr) -> WorkItem:
    start = item.tile.row_start + RANK * _WG_ROWS
    tile = with_rows(item.tile, start, gl.minimum(start + _WG_ROWS, item.tile.row_stop))
    return WorkItem(tile, item.kv_head, item.partials, item.first_vector + RANK * _WG_ROWS * item.partials)
