"""Cuts an item's keys into blocks, and passes it from the scheduler to the other warps."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from surefoot.ops.attention.kernels.arguments import MAX_SEQ_LEN, BlockTable
from surefoot.ops.attention.kernels.hopper.arguments import BOX_SLOTS, HopperConstants
from surefoot.ops.attention.kernels.paging import first_block
from surefoot.ops.attention.kernels.scheduler import WorkItem
from surefoot.ops.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    new_pipeline,
    producer_acquire,
    stage_of,
)

BOX = gl.constexpr(BOX_SLOTS)
_STAGES = gl.constexpr(4)
_FIELDS, _PARTIALS = gl.constexpr(15), gl.constexpr(9)  # an `Item`'s words, and the place of that one
_ONE_PAGE = gl.constexpr(MAX_SEQ_LEN)  # as a page size


class Span(NamedTuple):
    """An item's keys as slots, counted through the request's pages."""

    origin: gl.tensor  # of the first block
    start: gl.tensor
    stop: gl.tensor
    blocks: gl.tensor  # at least 1


class Item(NamedTuple):
    """A `WorkItem`, with its span."""

    tile: Tile
    kv_head: gl.tensor
    partials: gl.tensor
    first_vector: gl.tensor
    span: Span


@gluon.jit
def is_one_page(table: BlockTable) -> gl.tensor:
    """As dense K and V are. A box may then begin at any slot."""
    return table.page_size == _ONE_PAGE


@gluon.jit
def span_of(tile: Tile, table: BlockTable, C: HopperConstants) -> Span:
    """Blocks begin at the first key if they can. Any earlier, and a causal tile ends just inside one block more."""
    has_keys = tile.key_start < tile.key_stop
    start = gl.where(has_keys, tile.kv_start + tile.key_start, 0)
    stop = gl.where(has_keys, tile.kv_start + tile.key_stop, 0)
    if C.INVARIANT:
        origin = gl.where(has_keys, tile.kv_start + first_block(tile, C), 0)
    else:
        origin = start if C.GATHERS else gl.where(is_one_page(table), start, start & -BOX)
    return Span(origin, start, stop, gl.maximum(gl.cdiv(stop - origin, C.BLOCK_N), 1))


@gluon.jit
def new_item_pipeline(CONSUMERS: gl.constexpr) -> Pipeline:
    words = gl.allocate_shared_memory(gl.int32, [_STAGES * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return new_pipeline(words, _STAGES, 1, CONSUMERS)


@gluon.jit
def send_item(pipeline: Pipeline, n: gl.tensor, item: WorkItem, span: Span) -> None:
    full, at = producer_acquire(pipeline, n), stage_of(pipeline, n) * _FIELDS
    words = item.tile[:] + item[1:] + span[:]
    for field in gl.static_range(_FIELDS):
        _store(pipeline, at + field, words[field])
    mbarrier.arrive(full)


@gluon.jit
def send_end(pipeline: Pipeline, n: gl.tensor) -> None:
    """An item with no results."""
    full = producer_acquire(pipeline, n)
    _store(pipeline, stage_of(pipeline, n) * _FIELDS + _PARTIALS, 0)
    mbarrier.arrive(full)


@gluon.jit
def take_item(pipeline: Pipeline, n: gl.tensor) -> Item:
    item = peek_item(pipeline, n)
    consumer_release(pipeline, n)
    return item


@gluon.jit
def peek_item(pipeline: Pipeline, n: gl.tensor) -> Item:
    consumer_wait(pipeline, n)
    at = stage_of(pipeline, n) * _FIELDS
    words: gl.tuple = ()
    for field in gl.static_range(_FIELDS):
        words = words + (_load(pipeline, at + field),)  # noqa: RUF005
    return Item(Tile(*words[:8]), *words[8:11], Span(*words[11:]))  # type: ignore[call-arg]


@gluon.jit
def _store(pipeline: Pipeline, index: gl.tensor, value: gl.tensor) -> None:
    pipeline.data.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def _load(pipeline: Pipeline, index: gl.tensor) -> gl.tensor:
    """The sum of one element is how a tensor becomes a scalar."""
    return gl.sum(pipeline.data.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
