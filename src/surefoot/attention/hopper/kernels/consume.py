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

from surefoot.attention.hopper.kernels.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.attention.hopper.kernels.compat import barrier
from surefoot.attention.hopper.kernels.items import Span, span_of, take_item
from surefoot.attention.hopper.kernels.pipes import BOX, Pipe, box, box_width, matrix, receive, release, stage_of
from surefoot.attention.hopper.kernels.results import Destination, write_partial, write_result
from surefoot.attention.hopper.kernels.weights import (
    accumulator_layout,
    as_operand,
    as_softmax,
    decayed,
    first_weights,
    masked_scores,
    next_peak,
    next_weights,
    pack,
)
from surefoot.attention.kernels.arguments import Pool, Table, Visibility
from surefoot.attention.kernels.packing import unpack
from surefoot.attention.kernels.paging import scale_of, warm_up
from surefoot.attention.kernels.scores import Lens, lens_of
from surefoot.attention.kernels.segments import count_segments, segment_from
from surefoot.attention.kernels.softmax import FLOOR, Softmax, fold_partial, log2_sum_of, normalised
from surefoot.attention.kernels.tickets import Item
from surefoot.attention.kernels.worklist import Tile, with_rows
from surefoot.runtime.kernels.common import wait_for_previous_kernel

_ROWS = gl.constexpr(CONSUMER_ROWS)


class Feeds(NamedTuple):
    items: Pipe
    queries: Pipe
    k: Pipe
    v: Pipe
    turns: gl.shared_memory_descriptor  # a barrier for each consumer
    stashes: gl.shared_memory_descriptor


class Progress(NamedTuple):
    """What this program has used of its pipes."""

    items: gl.tensor
    sweeps: gl.tensor  # over an item's keys, or with batch invariance a segment's
    blocks: gl.tensor


@gluon.jit
def consume(
    feeds: Feeds,
    k: Pool,
    v: Pool,
    table: Table,
    visibility: Visibility,
    to: Destination,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    done = Progress(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0))
    item = take_item(feeds.items, done.items)
    if RANK == 0 and C.WARM_KEYS:
        warm_up(k, v, table, item, gl.arange(0, C.WARM_KEYS, gl.BlockedLayout([1], [32], [4], [0])), C)
    wait_for_previous_kernel(C.PDL)
    k_scale, v_scale = scale_of(k), scale_of(v)

    while item.partials > 0:
        own = _own_rows(item, RANK)
        tile = own.tile
        sweeps = count_segments(tile, visibility, C) if C.INVARIANT else 1
        if tile.row_start < tile.row_stop:
            row = tile.row_start + gl.arange(0, _ROWS, gl.SliceLayout(1, accumulator_layout(C.KEYS)))
            lens = lens_of(tile, unpack(row, tile, item.kv_head, to.extent, C), k_scale, to.scoring, visibility, C)
            queries = _take_queries(feeds.queries, done.items, RANK, C)
            if C.INVARIANT:
                _sweep_segments(feeds, done, queries, own, sweeps, lens, visibility, v_scale, to, RANK, C)
            else:
                state = _sweep_keys(feeds, done, queries, tile, lens, True, RANK, C)
                if item.partials == 1:
                    write_result(state, v_scale, own, to, C)
                else:
                    write_partial(state, v_scale, own, 0, to, C)
        else:
            _skip(feeds.queries, done.items)
            swept, key = done, tile.key_start
            for _ in range(sweeps):
                part = segment_from(tile, key, visibility, C) if C.INVARIANT else tile
                _sit_out(feeds, swept, span_of(part, C), RANK, C)
                swept, key = _after(swept, part, C), part.key_stop
        done = Progress(done.items + 1, done.sweeps + sweeps, done.blocks + span_of(tile, C).blocks)
        item = take_item(feeds.items, done.items)


@gluon.jit
def _after(done: Progress, swept: Tile, C: HopperConstants) -> Progress:
    return Progress(done.items, done.sweeps + 1, done.blocks + span_of(swept, C).blocks)


@gluon.jit
def _sweep_segments(feeds, done, queries, item, segments, lens, visibility, v_scale, to, RANK: gl.constexpr, C) -> None:
    LAYOUT: gl.constexpr = accumulator_layout(C.DIMS)
    total = gl.zeros([_ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    peak, key = total + FLOOR, item.tile.key_start
    held = gl.zeros([_ROWS, C.DIMS], gl.float32, LAYOUT)
    for index in range(segments):
        segment, is_last = segment_from(item.tile, key, visibility, C), index == segments - 1
        state = _sweep_keys(feeds, done, queries, segment, lens, is_last, RANK, C)
        done, key = _after(done, segment, C), segment.key_stop
        if item.partials > 1:
            write_partial(state, v_scale, item, index, to, C)
        else:
            if C.STASH:
                weighted = gl.zeros([_ROWS, C.DIMS], gl.float32, LAYOUT)
                if index > 0:
                    weighted = feeds.stashes.index(RANK).load(LAYOUT)
            else:
                weighted = held
            whole = fold_partial(Softmax(weighted, total, peak), log2_sum_of(state), normalised(state, v_scale))
            total, peak = whole.total, whole.peak
            if C.STASH:
                if is_last:
                    write_result(whole, 1.0, item, to, C)
                else:
                    feeds.stashes.index(RANK).store(whole.weighted)
            else:
                held = whole.weighted
    if not C.STASH and item.partials == 1:
        write_result(Softmax(held, total, peak), 1.0, item, to, C)


@gluon.jit
def _sweep_keys(
    feeds: Feeds, done: Progress, queries: gl.tensor, tile: Tile, lens: Lens, is_last: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> Softmax:
    """The tensor cores multiply one block's weights by its values while the next block's weights are computed."""
    dtype: gl.constexpr = feeds.v.data.dtype
    unused = gl.zeros([_ROWS, C.KEYS], gl.float32, accumulator_layout(C.KEYS))
    weighted = gl.zeros([_ROWS, C.DIMS], gl.float32, accumulator_layout(C.DIMS))
    n, span = done.blocks, span_of(tile, C)
    first_key = span.origin - tile.kv_start
    receive(feeds.k, n)
    products = warpgroup_mma(queries, matrix(feeds.k, n).permute((1, 0)), unused, use_acc=False)
    release(feeds.k, n)
    weights, tally = first_weights(masked_scores(products, lens, first_key, C))
    packed = pack(weights, dtype)
    _clear_strangers(feeds.v, n, span.start, span, C)

    for block in range(1, span.blocks):
        receive(feeds.k, n + 1)
        _await_turn(feeds.turns, n - done.sweeps, RANK, C)
        scoring = warpgroup_mma(queries, matrix(feeds.k, n + 1).permute((1, 0)), unused, use_acc=False, is_async=True)
        receive(feeds.v, n)
        weighting = warpgroup_mma(as_operand(packed, dtype, C), matrix(feeds.v, n), weighted, is_async=True)
        _pass_turn(feeds.turns, RANK, C)

        products = warpgroup_mma_wait(1, deps=[scoring])
        release(feeds.k, n + 1)
        scores = masked_scores(products, lens, first_key + block * C.KEYS, C)
        tally, decay = next_peak(scores, tally)
        if C.OVERLAPS:
            powers, tally = next_weights(scores, tally)
            receive(feeds.v, n)  # never waits, but stops ptxas from lifting the next line above the exponentials
            weighted, powers = warpgroup_mma_wait(0, deps=[weighting, powers])
            release(feeds.v, n)
        else:
            weighted, decay = warpgroup_mma_wait(0, deps=[weighting, decay])
            release(feeds.v, n)
            powers, tally = next_weights(scores, tally)
        packed, weighted = pack(powers, dtype), decayed(weighted, decay)
        n += 1

    if not C.HOLD_Q and is_last:
        release(feeds.queries, done.items)
    _clear_strangers(feeds.v, n, span.stop, span, C)
    receive(feeds.v, n)
    weighted = warpgroup_mma(as_operand(packed, dtype, C), matrix(feeds.v, n), weighted)
    release(feeds.v, n)
    return as_softmax(weighted, tally)


@gluon.jit
def _take_queries(pipe: Pipe, n: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> gl.tensor:
    receive(pipe, n)
    queries = pipe.data.index(stage_of(pipe, n) * (C.ROWS // _ROWS) + RANK)
    if C.HOLD_Q:
        queries = queries.load(gl.DotOperandLayout(0, accumulator_layout(C.KEYS), 2))
        barrier()
        release(pipe, n)
    else:
        fence_async_shared()
    return queries


@gluon.jit
def _clear_strangers(values: Pipe, n: gl.tensor, edge: gl.tensor, span: Span, C: HopperConstants) -> None:
    """If an end of the span falls inside a box, zero the rows outside it: their weight is 0, but 0 * NaN is NaN.

    Every consumer writes the same bytes, so none need wait for another.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    offset = edge - span.origin
    if offset & BOX - 1 != 0:
        slots = span.origin + (offset & -BOX) + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))
        own = (slots >= span.start) & (slots < span.stop)
        receive(values, n)
        for column in gl.static_range(C.DIMS // box_width(C.DIMS, values.data.dtype)):
            target = box(values.data, stage_of(values, n), offset % C.KEYS // BOX, column, 2)
            elements = target.load(LAYOUT)
            target.store(gl.where(own[:, None], elements, gl.zeros_like(elements)))
        fence_async_shared()
        barrier()


@gluon.jit
def _sit_out(feeds: Feeds, done: Progress, span: Span, RANK: gl.constexpr, C: HopperConstants) -> None:
    """Keep in step with the other consumers through a sweep that has no rows for this one."""
    _skip(feeds.k, done.blocks)
    for n in range(done.blocks, done.blocks + span.blocks - 1):
        _await_turn(feeds.turns, n - done.sweeps, RANK, C)
        _pass_turn(feeds.turns, RANK, C)
        _skip(feeds.k, n + 1)
        _skip(feeds.v, n)
    _skip(feeds.v, done.blocks + span.blocks - 1)


@gluon.jit
def _skip(pipe: Pipe, n: gl.tensor) -> None:
    receive(pipe, n)
    barrier()
    release(pipe, n)


@gluon.jit
def _await_turn(turns: gl.shared_memory_descriptor, round: gl.tensor, RANK: gl.constexpr, C: HopperConstants) -> None:
    """In rotation, one consumer's softmax falls beside another's products."""
    if C.TURNS:
        mbarrier.wait(turns.index(RANK), round & 1 ^ (1 if RANK == 0 else 0))


@gluon.jit
def _pass_turn(turns: gl.shared_memory_descriptor, RANK: gl.constexpr, C: HopperConstants) -> None:
    if C.TURNS:
        mbarrier.arrive(turns.index((RANK + 1) % (C.ROWS // _ROWS)))


@gluon.jit
def _own_rows(item: Item, RANK: gl.constexpr) -> Item:
    start = item.tile.row_start + RANK * _ROWS
    tile = with_rows(item.tile, start, gl.minimum(start + _ROWS, item.tile.row_stop))
    return Item(tile, item.kv_head, item.partials, item.first_vector + RANK * _ROWS * item.partials)
