"""From a request's keys to their places in the cache."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, Pool, Table
from surefoot.attention.kernels.packing import load_vectors
from surefoot.attention.kernels.tickets import Item
from surefoot.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import load_or, prefetch


@triton.jit
def first_block(tile: Tile, C: AttendConstants) -> tl.tensor:
    """The key that it begins at. With batch invariance, a key has the same place in its block for every tile."""
    return tile.key_start & -C.KEYS if C.INVARIANT else tile.key_start


@triton.jit
def holds(tile: Tile, keys: tl.tensor, C: AttendConstants) -> tl.tensor:
    """Which of a block's keys are the tile's."""
    return (keys >= tile.key_start) & (keys < tile.key_stop) if C.INVARIANT else keys < tile.key_stop


@triton.jit
def look_up_pages(table: Table, tile: Tile, keys: tl.tensor, C: AttendConstants, CACHE: tl.constexpr) -> tl.tensor:
    """The table is borrowed with the plan. Like it, it may be read early if that is past the L1 (".cg")."""
    if C.PAGE_SIZE == 0:
        column = keys * 0
    else:
        column = (tile.kv_start + keys).to(tl.uint32) // C.PAGE_SIZE
    entries = table.base + tile.request * table.stride + column
    return tl.load(entries, mask=holds(tile, keys, C), other=0, cache_modifier=CACHE)


@triton.jit
def locate(
    table: Table, tile: Tile, keys: tl.tensor, pages: tl.tensor, C: AttendConstants
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's page and its slot there. Compared as unsigned, one minimum also catches a negative page id."""
    slots = (tile.kv_start + keys).to(tl.uint32)
    if C.PAGE_SIZE != 0:
        slots = slots % C.PAGE_SIZE
    return tl.minimum(pages.to(tl.uint32), (table.pages - 1).to(tl.uint32)), slots


@triton.jit
def addresses(pool: Pool, pages: tl.tensor, slots: tl.tensor, head: tl.tensor) -> tl.tensor:
    return pool.base + head * pool.head_stride + slots * pool.slot_stride + pages * pool.page_stride


@triton.jit
def load_block(
    pool: Pool, pages: tl.tensor, slots: tl.tensor, head: tl.tensor, live: tl.tensor, C: AttendConstants
) -> tl.tensor:
    return load_vectors(addresses(pool, pages, slots, head), live, C)


@triton.jit
def warm_up(k: Pool, v: Pool, table: Table, item: Item, offsets: tl.tensor, C: AttendConstants) -> None:
    """Start the keys at these offsets from an item's first on their way to the L2."""
    LINE: tl.constexpr = 1024 // k.base.dtype.element_ty.primitive_bitwidth
    tile = item.tile
    if tile.key_start < tile.key_stop:
        keys = tl.minimum(tile.key_start + offsets, tile.key_stop - 1)
        pages, slots = locate(table, tile, keys, look_up_pages(table, tile, keys, C, ".cg"), C)
        for dim in tl.static_range(0, C.HEAD_DIM, LINE):
            prefetch(addresses(k, pages, slots, item.kv_head) + dim)
            prefetch(addresses(v, pages, slots, item.kv_head) + dim)


@triton.jit
def scale_of(pool: Pool) -> tl.tensor:
    return load_or(pool.scale_tensor, 0, pool.scale)
