"""From a request's keys to their places in the cache."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import AttendConstants, BlockTable, CacheTensor, Scale
from surefoot.ops.attention.kernels.scheduler import WorkItem
from surefoot.ops.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import fast_div, load_or, prefetch


@triton.jit
def first_block(tile: Tile, C: AttendConstants) -> tl.tensor:
    """The key that it begins at. With batch invariance, a key has the same place in its block for every tile."""
    return tile.key_start & -C.BLOCK_N if C.INVARIANT else tile.key_start


@triton.jit
def holds(tile: Tile, keys: tl.tensor, C: AttendConstants) -> tl.tensor:
    """Which of a block's keys are the tile's."""
    return (keys >= tile.key_start) & (keys < tile.key_stop) if C.INVARIANT else keys < tile.key_stop


@triton.jit
def column_of(table: BlockTable, slots: tl.tensor) -> tl.tensor:
    """In the block table, for slots that are counted through a request's pages."""
    return fast_div(slots, table.page_multiplier, table.page_shift)


@triton.jit
def slot_in_page(table: BlockTable, slots: tl.tensor) -> tl.tensor:
    return slots - column_of(table, slots) * table.page_size


@triton.jit
def look_up_pages(table: BlockTable, tile: Tile, keys: tl.tensor, C: AttendConstants, CACHE: tl.constexpr) -> tl.tensor:
    """The table is borrowed with the plan. Like it, it may be read early if that is past the L1 (".cg")."""
    entries = table.base + tile.request * table.stride + column_of(table, tile.kv_start + keys)
    return tl.load(entries, mask=holds(tile, keys, C), other=0, cache_modifier=CACHE)


@triton.jit
def locate(table: BlockTable, tile: Tile, keys: tl.tensor, pages: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page and its slot there. Compared as unsigned, one minimum also catches a negative page id."""
    slots = slot_in_page(table, tile.kv_start + keys).to(tl.uint32)
    return tl.minimum(pages.to(tl.uint32), (table.pages - 1).to(tl.uint32)), slots


@triton.jit
def addresses(cache: CacheTensor, pages: tl.tensor, slots: tl.tensor, head: tl.tensor) -> tl.tensor:
    return cache.base + head * cache.head_stride + slots * cache.slot_stride + pages * cache.page_stride


@triton.jit
def is_view(v: CacheTensor, k: CacheTensor) -> tl.tensor:
    """Whether V is K's first columns."""
    same_strides = (v.page_stride == k.page_stride) & (v.slot_stride == k.slot_stride)
    return (v.base.to(tl.int64) == k.base.to(tl.int64)) & same_strides & (v.head_stride == k.head_stride)


@triton.jit
def prefetch_kv(
    k: CacheTensor, v: CacheTensor, table: BlockTable, item: WorkItem, offsets: tl.tensor, C: AttendConstants
) -> None:
    """Start the keys at these offsets from an item's first on their way to the L2."""
    LINE: tl.constexpr = 1024 // k.base.dtype.element_ty.primitive_bitwidth
    tile = item.tile
    if tile.key_start < tile.key_stop:
        keys = tl.minimum(tile.key_start + offsets, tile.key_stop - 1)
        pages, slots = locate(table, tile, keys, look_up_pages(table, tile, keys, C, ".cg"))
        for dim in tl.static_range(0, C.HEAD_DIM, LINE):
            prefetch(addresses(k, pages, slots, item.kv_head) + dim)
            if dim < C.HEAD_DIM_V:
                prefetch(addresses(v, pages, slots, item.kv_head) + dim)


@triton.jit
def scale_of(scale: Scale) -> tl.tensor:
    return load_or(scale.tensor, 0, scale.number)
