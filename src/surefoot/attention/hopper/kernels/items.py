"""Passes items from the scheduler to the other warps, and cuts an item's keys into blocks the same way for all."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.hopper.kernels.pipes import BOX, Pipe, acquire, new_pipe, receive, release, stage_of
from surefoot.attention.kernels.paging import first_block
from surefoot.attention.kernels.tickets import Item
from surefoot.attention.kernels.worklist import Tile

_STAGES = gl.constexpr(2)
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
    return Span(origin, start, stop, gl.maximum(gl.cdiv(stop - origin, C.KEYS), 1))


@gluon.jit
def new_item_pipe(READERS: gl.constexpr) -> Pipe:
    words = gl.allocate_shared_memory(gl.int32, [_STAGES * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return new_pipe(words, _STAGES, 1, READERS)


@gluon.jit
def send_item(pipe: Pipe, n: gl.tensor, item: Item) -> None:
    full, at = acquire(pipe, n), stage_of(pipe, n) * _FIELDS
    for field in gl.static_range(len(item.tile)):
        _store(pipe, at + field, item.tile[field])
    for field in gl.static_range(1, len(item)):
        _store(pipe, at + len(item.tile) + field - 1, item[field])
    mbarrier.arrive(full)


@gluon.jit
def send_end(pipe: Pipe, n: gl.tensor) -> None:
    """An item with no results."""
    full = acquire(pipe, n)
    _store(pipe, stage_of(pipe, n) * _FIELDS + 9, 0)
    mbarrier.arrive(full)


@gluon.jit
def take_item(pipe: Pipe, n: gl.tensor) -> Item:
    receive(pipe, n)
    at = stage_of(pipe, n) * _FIELDS
    tile = Tile(
        _load(pipe, at), _load(pipe, at + 1), _load(pipe, at + 2), _load(pipe, at + 3),
        _load(pipe, at + 4), _load(pipe, at + 5), _load(pipe, at + 6), _load(pipe, at + 7),
    )  # fmt: skip
    item = Item(tile, _load(pipe, at + 8), _load(pipe, at + 9), _load(pipe, at + 10))
    release(pipe, n)
    return item


@gluon.jit
def _store(pipe: Pipe, index: gl.tensor, value: gl.tensor) -> None:
    pipe.data.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def _load(pipe: Pipe, index: gl.tensor) -> gl.tensor:
    """The sum of one element is how a tensor becomes a scalar."""
    return gl.sum(pipe.data.index(index).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)
