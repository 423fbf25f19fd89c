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
from surefoot.attention.hopper.kernels.results import Destination, close_segment, write_results
from surefoot.attention.hopper.kernels.weights import (
    accumulator_layout,
    afresh,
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
from surefoot.attention.kernels.segments import segment_stop
from surefoot.attention.kernels.tickets import Item
from surefoot.attention.kernels.worklist import with_rows
from surefoot.runtime.kernels.common import wait_for_previous_kernel

_ROWS = gl.constexpr(CONSUMER_ROWS)


class Feeds(NamedTuple):
    items: Pipe
    queries: Pipe
    k: Pipe
    v: Pipe
    turns: gl.shared_memory_descriptor  # a barrier for each consumer


class Progress(NamedTuple):
    """What this program has used of its pipes."""

    items: gl.tensor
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
    done = Progress(gl.to_tensor(0), gl.to_tensor(0))
    item = take_item(feeds.items, done.items)
    if RANK == 0 and C.WARM_KEYS:
        warm_up(k, v, table, item, gl.arange(0, C.WARM_KEYS, gl.BlockedLayout([1], [32], [4], [0])), C)
    wait_for_previous_kernel(C.PDL)
    k_scale, v_scale = scale_of(k), scale_of(v)

    while item.partials > 0:
        own, span = _own_rows(item, RANK), span_of(item.tile, C)
        tile = own.tile
        if tile.row_start < tile.row_stop:
            row = tile.row_start + gl.arange(0, _ROWS, gl.SliceLayout(1, accumulator_layout(C.KEYS)))
            lens = lens_of(tile, unpack(row, tile, item.kv_head, to.extent, C), k_scale, to.scoring, visibility, C)
            _attend(feeds, done, own, lens, visibility, v_scale, to, RANK, C)
        else:
            _sit_out(feeds, done, span, RANK, C)
        done = Progress(done.items + 1, done.blocks + span.blocks)
        item = take_item(feeds.items, done.items)


@gluon.jit
def _attend(
    feeds: Feeds,
    done: Progress,
    item: Item,
    lens: Lens,
    visibility: Visibility,
    v_scale: gl.tensor,
    to: Destination,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    """The tensor cores multiply one block's weights by its values while the next block's weights are computed.

    With batch invariance that goes on across segments: each is closed while the next one's first weights wait.
    """
    dtype: gl.constexpr = feeds.v.data.dtype
    span = span_of(item.tile, C)
    first_key = span.origin - item.tile.kv_start
    segments, next_segment = gl.to_tensor(0), segment_stop(first_key, visibility)
    continues = gl.to_tensor(True)  # whether the next block adds to `weighted`, or begins a segment
    unused = gl.zeros([_ROWS, C.KEYS], gl.float32, accumulator_layout(C.KEYS))
    weighted = gl.zeros([_ROWS, C.DIMS], gl.float32, accumulator_layout(C.DIMS))
    n, queries = done.blocks, _take_queries(feeds.queries, done.items, RANK, C)
    receive(feeds.k, n)
    products = warpgroup_mma(queries, matrix(feeds.k, n).permute((1, 0)), unused, use_acc=False)
    release(feeds.k, n)
    weights, tally = first_weights(masked_scores(products, lens, first_key, C))
    packed = pack(weights, dtype)
    _clear_strangers(feeds.v, n, span.start, span, C)

    for block in range(1, span.blocks):
        receive(feeds.k, n + 1)
        _await_turn(feeds.turns, n - done.items, RANK, C)
        scoring = warpgroup_mma(queries, matrix(feeds.k, n + 1).permute((1, 0)), unused, use_acc=False, is_async=True)
        receive(feeds.v, n)
        weighting = warpgroup_mma(
            as_operand(packed, dtype, C), matrix(feeds.v, n), weighted, use_acc=continues, is_async=True
        )
        _pass_turn(feeds.turns, RANK, C)

        products = warpgroup_mma_wait(1, deps=[scoring])
        release(feeds.k, n + 1)
        key, earlier = first_key + block * C.KEYS, tally
        scores = masked_scores(products, lens, key, C)
        if C.INVARIANT:
            continues = key != next_segment
            tally = afresh(tally, not continues)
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
        packed = pack(powers, dtype)
        if not C.INVARIANT or continues:
            weighted = decayed(weighted, decay)
        else:
            weighted = close_segment(as_softmax(weighted, earlier), item, segments, to, C)
            segments, next_segment = segments + 1, segment_stop(key, visibility)
        n += 1

    if not C.HOLD_Q:
        release(feeds.queries, done.items)
    _clear_strangers(feeds.v, n, span.stop, span, C)
    receive(feeds.v, n)
    weighted = warpgroup_mma(as_operand(packed, dtype, C), matrix(feeds.v, n), weighted, use_acc=continues)
    release(feeds.v, n)
    write_results(as_softmax(weighted, tally), v_scale, item, segments, to, C)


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
    if offset % BOX != 0:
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
    """Keep in step with the other consumers through an item that has no rows for this one."""
    _skip(feeds.queries, done.items)
    _skip(feeds.k, done.blocks)
    for n in range(done.blocks, done.blocks + span.blocks - 1):
        _await_turn(feeds.turns, n - done.items, RANK, C)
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
