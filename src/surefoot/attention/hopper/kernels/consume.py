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
from surefoot.attention.hopper.kernels.results import Destination, not_before_now, uniform, write_results
from surefoot.attention.hopper.kernels.weights import Tally, accumulator_layout, as_operand, as_softmax, decayed, empty_tally, next_weights, no_sum, no_weights, pack
from surefoot.attention.kernels.arguments import Pool, Table, Visibility
from surefoot.attention.kernels.packing import unpack
from surefoot.attention.kernels.paging import scale_of, warm_up
from surefoot.attention.kernels.scores import Lens, lens_of
from surefoot.attention.kernels.tickets import Item
from surefoot.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import wait_for_previous_kernel

_ROWS = gl.constexpr(CONSUMER_ROWS)


class Feeds(NamedTuple):
    items: Pipe
    queries: Pipe
    k: Pipe
    v: Pipe
    turns: gl.shared_memory_descriptor  # a barrier for each consumer


class Sums(NamedTuple):
    """An item's softmax so far. Its latest block has weights, which have not yet been multiplied by the values."""

    weights: gl.tensor  # packed
    weighted: gl.tensor
    tally: Tally


class Sweep(NamedTuple):
    """What stays the same through an item. Blocks are numbered as their pipes count them."""

    queries: gl.tensor
    lens: Lens
    first_key: gl.tensor  # that block 0 would have
    first: gl.tensor
    last: gl.tensor
    run_start: gl.tensor  # the first block since this consumer last sat an item out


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
    """The tensor cores multiply one block's weights by its values while the next block's weights are computed.

    That goes on from one item to the next, so an item's results are written during its successor's first block.
    """
    taken, n = gl.to_tensor(0), gl.to_tensor(0)  # items and blocks so far
    item = take_item(feeds.items, taken)
    if RANK == 0 and C.WARM_KEYS:
        warm_up(k, v, table, item, gl.arange(0, C.WARM_KEYS, gl.BlockedLayout([1], [32], [4], [0])), C)
    wait_for_previous_kernel(C.PDL)
    k_scale, v_scale = scale_of(k), scale_of(v)

    while item.pieces > 0:
        if _has_rows(item, RANK):
            run_start, previous, sums = n, item, Sums(no_weights(C), no_sum(C), empty_tally(C))
            while _has_rows(item, RANK):
                item, span = _own_rows(item, RANK), span_of(item.tile, C)
                row = item.tile.row_start + gl.arange(0, _ROWS, gl.SliceLayout(1, accumulator_layout(C.KEYS)))
                rows = unpack(row, item.tile, item.kv_head, to.extent, C)
                lens = lens_of(item.tile, rows, k_scale, to.scoring, visibility, C)
                queries = _take_queries(feeds.queries, taken, RANK, C)
                sweep = Sweep(queries, lens, span.origin - item.tile.kv_start, n, n + span.blocks - 1, run_start)

                # The first block takes the general step, and so does any at an edge. The rest take a leaner one.
                finished, sums = sums.tally, Sums(sums.weights, sums.weighted, empty_tally(C))
                while n <= sweep.last:
                    sums = _step(feeds, sweep, n, sums, False, RANK, C)
                    if not C.HOLD_Q and n == sweep.last:
                        release(feeds.queries, taken)
                    if n == sweep.first:
                        if n > run_start:
                            write_results(as_softmax(sums.weighted, finished), v_scale, previous, to, C)
                        sums = Sums(sums.weights, no_sum(C), sums.tally)
                        if span.origin < span.start:
                            _clear_strangers(feeds.v, n, not_before_now(span.origin), span, C)
                    n += 1
                    stop = _end_of_plain_blocks(sweep, n, C)
                    while n < stop:
                        sums = _step(feeds, sweep, n, sums, True, RANK, C)
                        n += 1
                if span.stop % BOX != 0:
                    _clear_strangers(feeds.v, sweep.last, span.stop & -BOX, span, C)
                previous, taken = item, taken + 1
                item = take_item(feeds.items, taken)
            write_results(as_softmax(_drain(feeds, n, run_start, sums, C), sums.tally), v_scale, previous, to, C)
        else:
            blocks = span_of(item.tile, C).blocks
            _sit_out(feeds, taken, n, blocks, RANK, C)
            taken, n = taken + 1, n + blocks
            item = take_item(feeds.items, taken)


@gluon.jit
def _step(
    feeds: Feeds, sweep: Sweep, n: gl.tensor, sums: Sums, PLAIN: gl.constexpr, RANK: gl.constexpr, C: HopperConstants
) -> Sums:
    """Weighs block n, and adds the block before it to the sum.

    At the start of a run there is none. The second product is then of whatever the stage holds, and is thrown away.
    """
    dtype: gl.constexpr = feeds.v.data.dtype
    if PLAIN:
        behind = True
    else:
        behind = n > sweep.run_start
    if not PLAIN or not C.AHEAD:
        receive(feeds.k, n)
    _await_turn(feeds.turns, n, RANK, C)
    unused = gl.zeros([_ROWS, C.KEYS], gl.float32, accumulator_layout(C.KEYS))
    scoring = warpgroup_mma(sweep.queries, matrix(feeds.k, n).permute((1, 0)), unused, use_acc=False, is_async=True)
    receive(feeds.v, n - 1, behind)
    weighting = warpgroup_mma(as_operand(sums.weights, dtype, C), matrix(feeds.v, n - 1), sums.weighted, is_async=True)
    _pass_turn(feeds.turns, RANK, C)
    if C.LATE:
        release(feeds.k, n - 1, behind)
        release(feeds.v, n - 2, n - 1 > sweep.run_start)
        barrier()

    products = warpgroup_mma_wait(1, deps=[scoring])
    if not C.LATE:
        release(feeds.k, n)
    first_key = sweep.first_key + (n - sweep.first) * C.KEYS
    powers, tally, decay = next_weights(products, sums.tally, sweep.lens, first_key, PLAIN, C)
    if C.AHEAD:
        receive(feeds.k, gl.minimum(n + 1, sweep.last), C.LATE or n < sweep.last)

    weighted, powers = warpgroup_mma_wait(0, deps=[weighting, powers])
    if not C.LATE:
        release(feeds.v, n - 1, behind)
    if not PLAIN:
        decay = gl.where(n > sweep.first, decay, 1.0)  # the sum is still the previous item's
    return Sums(pack(powers, dtype), decayed(weighted, decay, C), tally)


@gluon.jit
def _end_of_plain_blocks(sweep: Sweep, n: gl.tensor, C: HopperConstants) -> gl.tensor:
    """The first block from n on that needs the general step."""
    common, first_key = sweep.lens.common, sweep.first_key + (n - sweep.first) * C.KEYS
    plain = (first_key >= common.start) & (sweep.lens.scale > 0)
    stop = n + gl.where(plain, (common.stop - first_key) // C.KEYS, 0)
    return uniform(stop if C.HOLD_Q else gl.minimum(stop, sweep.last))


@gluon.jit
def _drain(feeds: Feeds, n: gl.tensor, run_start: gl.tensor, sums: Sums, C: HopperConstants) -> gl.tensor:
    """Ends a run at block n: adds its last block to the sum."""
    receive(feeds.v, n - 1)
    weighted = warpgroup_mma(as_operand(sums.weights, feeds.v.data.dtype, C), matrix(feeds.v, n - 1), sums.weighted)
    if C.LATE:
        release(feeds.k, n - 1)
        release(feeds.v, n - 2, n - 1 > run_start)
    release(feeds.v, n - 1)
    return weighted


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
def _clear_strangers(values: Pipe, n: gl.tensor, first_slot: gl.tensor, span: Span, C: HopperConstants) -> None:
    """Zero the rows of one box that lie outside the item: their weight is 0, but 0 * NaN is NaN.

    Every consumer writes the same bytes, so none need wait for another.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    slots = first_slot + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))
    own = (slots >= span.start) & (slots < span.stop)
    receive(values, n)
    for column in gl.static_range(C.DIMS // box_width(C.DIMS, values.data.dtype)):
        target = box(values.data, stage_of(values, n), (first_slot - span.origin) % C.KEYS // BOX, column, 2)
        elements = target.load(LAYOUT)
        target.store(gl.where(own[:, None], elements, gl.zeros_like(elements)))
    fence_async_shared()
    barrier()


@gluon.jit
def _sit_out(
    feeds: Feeds, taken: gl.tensor, first: gl.tensor, blocks: gl.tensor, RANK: gl.constexpr, C: HopperConstants
) -> None:
    """Keep in step with the other consumers through an item that has no rows for this one."""
    _skip(feeds.queries, taken)
    for n in range(first, first + blocks):
        _await_turn(feeds.turns, n, RANK, C)
        _pass_turn(feeds.turns, RANK, C)
        _skip(feeds.k, n)
        _skip(feeds.v, n)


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
def _has_rows(item: Item, RANK: gl.constexpr) -> gl.tensor:
    return (item.pieces > 0) & (item.tile.row_start + RANK * _ROWS < item.tile.row_stop)


@gluon.jit
def _own_rows(item: Item, RANK: gl.constexpr) -> Item:
    tile = item.tile
    start = tile.row_start + RANK * _ROWS
    stop = gl.minimum(start + _ROWS, tile.row_stop)
    tile = Tile(
        tile.request, tile.first_token, tile.first_position, tile.kv_start, start, stop, tile.key_start, tile.key_stop
    )
    return Item(tile, item.kv_head, item.piece, item.pieces, item.first_vector + RANK * _ROWS * item.pieces)
