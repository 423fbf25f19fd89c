"""A loader's warp: it streams blocks of K, or of V, from their pages into a pipe."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from surefoot.attention.hopper.kernels.arguments import HopperConstants
from surefoot.attention.hopper.kernels.compat import tma_load
from surefoot.attention.hopper.kernels.items import span_of, take_item
from surefoot.attention.hopper.kernels.pipes import BOX, Pipe, acquire, box, box_width, stage_of
from surefoot.attention.kernels.arguments import Table
from surefoot.runtime.kernels.common import wait_for_previous_kernel

_NOTICE = gl.constexpr(2)  # blocks left to load when the next item is asked for
_NO_PAGE = gl.constexpr(-1)


@gluon.jit
def stream(
    items: Pipe,
    blocks: Pipe,
    wanted: gl.shared_memory_descriptor,
    cache: tma.tensor_descriptor,
    table: Table,
    ASKS: gl.constexpr,
    C: HopperConstants,
) -> None:
    """TMA reads zeros outside the cache. That makes a junk page id harmless, and fills the boxes past an item's end."""
    WIDTH: gl.constexpr = box_width(C.DIMS, blocks.data.dtype)
    taken, n = gl.to_tensor(0), gl.to_tensor(0)
    item = take_item(items, taken)
    while item.pieces > 0:
        span, row = span_of(item.tile, C), table.base + item.tile.request * table.stride
        for block in range(span.blocks):
            if ASKS:
                mbarrier.arrive(wanted, pred=block == gl.maximum(span.blocks - _NOTICE, 0))
            first = span.origin + block * C.KEYS
            pages = ()
            for index in gl.static_range(C.KEYS // BOX):
                pages += (_page_of(row, first + index * BOX, span.stop, C),)  # type: ignore[assignment]
            wait_for_previous_kernel(C.PDL)

            full = acquire(blocks, n)
            mbarrier.expect(full, C.KEYS * C.DIMS * blocks.data.dtype.primitive_bitwidth // 8)
            for index in gl.static_range(C.KEYS // BOX):
                slot = _within_page(first + index * BOX, C)
                for column in gl.static_range(C.DIMS // WIDTH):
                    target = box(blocks.data, stage_of(blocks, n), index, column, 4)
                    tma_load(cache, [pages[index], item.kv_head, slot, column * WIDTH], full, target)
            n += 1
        taken += 1
        item = take_item(items, taken)


@gluon.jit
def _page_of(row: gl.tensor, slot: gl.tensor, stop: gl.tensor, C: HopperConstants) -> gl.tensor:
    if C.PAGE_SIZE != 0:
        row += slot.to(gl.uint32) // C.PAGE_SIZE
    return gl.load(row, mask=slot < stop, other=_NO_PAGE, cache_modifier=".cg")


@gluon.jit
def _within_page(slot: gl.tensor, C: HopperConstants) -> gl.tensor:
    if C.PAGE_SIZE == BOX:
        slot = gl.to_tensor(0)
    elif C.PAGE_SIZE != 0:
        slot = (slot.to(gl.uint32) % C.PAGE_SIZE).to(gl.int32)
    return slot
