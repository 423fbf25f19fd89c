"""Passes items from the scheduler to the other warps, and cuts an item's keys into blocks the same way for all."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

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
_FIELDS = gl.constexpr(11)


class Span(NamedTuple):
    """An item's keys as slots, counted through the request's pages. Blocks begin at a box, or at `first_block`."""

    origin: gl.tensor  # of the first block
    start: gl.tensor
    stop: gl.tensor
    blocks: gl.tensor  # at least 1


@gluon.jit
def span_of(tile: Tile, C: HopperConstants) -> Span:
    has_keys = tile.key_start < tile.key_stop
    start = gl.where(has_keys, tile.kv_start + tile.key_start, 0)
    stop = gl.where(has_keys, tile.kv_start + tile.key_stop, 0)
    origin = gl.where(has_keys, tile.kv_start + first_block(tile, C), 0) if C.INVARIANT else start & -BOX
    return Span(origin, start, stop, gl.maximum(gl.cdiv(stop - origin, C.BLOCK_N), 1))


@gluon.jit
def new_item_pipeline(CONSUMERS: gl.constexpr) -> Pipeline:
    words = gl.allocate_shared_memory(gl.int32, [_STAGES * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return new_pipeline(words, _STAGES, 1, CONSUMERS)


@gluon.jit
def send_item(pipeline: Pipeline, n: gl.tensor, item: WorkItem) -> None:
    full, at = producer_acquire(pipeline, n), stage_of(pipeline, n) * _FIELDS
    for field in gl.static_range(len(item.tile)):
        _store(pipeline, at + field, item.tile[field])
    for field in gl.static_range(1, len(item)):
        _store(pipeline, at + len(item.tile) + field - 1, item[field])
    mbarrier.arrive(full)


@gluon.jit
def send_end(pipeline: Pipeline, n: gl.tensor) -> None:
    """An item with no results."""
    full = producer_acquire(pipeline, n)
    _store(pipeline, stage_of(pipeline, n) * _FIELDS + 9, 0)
    mbarrier.arrive(full)


@gluon.jit
def take_item(pipeline: Pipeline, n: gl.tensor) -> WorkItem:
    item = peek_item(pipeline, n)
    consumer_release(pipeline, n)
    return item


@gluon.jit
def peek_item(pipeline: Pipeline, n: gl.tensor) -> WorkItem:
    consumer_wait(pipeline, n)
    at = stage_of(pipeline, n) * _FIELDS
    tile = Tile(
        _load(pipeline, at), _load(pipeline, at + 1), _load(pipeline, at + 2), _load(pipeline, at + 3),
        _load(pipeline, at + 4), _load(pipeline, at + 5), _load(pipeline, at + 6), _load(pipeline, at + 7),
    )  # fmt: skip
    return WorkItem(tile, _load(pipeline, at + 8), _load(pipeline, at + 9), _load(pipeline, at + 10))


@gluon.jit
def _store(pipeline: Pipeline, index: gl.tensor, value: gl.tensor) -> None:
    pipeline.data.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def _load(pipeline: Pipeline, index: gl.tensor) -> gl.tensor:
    """The sum of one element is how a tensor becomes a scalar."""
    return gl.sum(pipeline.data.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
