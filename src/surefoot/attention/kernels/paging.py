"""From a request's keys to their places in the cache."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AttendConstants, Pool, Table
from surefoot.attention.kernels.packing import load_vectors
from surefoot.attention.kernels.worklist import Tile
from surefoot.runtime.kernels.common import load_or


@triton.jit
def reachable_stop(table: Table, tile: Tile) -> tl.tensor:
    """The end of the tile's keys, or of those that its row of the table can address."""
    return tl.minimum(tile.key_stop, tl.where(tile.request < table.requests, table.capacity - tile.kv_start, 0))


@triton.jit
def look_up_pages(table: Table, tile: Tile, keys: tl.tensor, stop: tl.tensor, C: AttendConstants) -> tl.tensor:
    if C.PAGE_SIZE == 0:
        column = tl.zeros_like(keys)
    else:
        column = (tile.kv_start + keys).to(tl.uint32) // C.PAGE_SIZE
    return tl.load(table.base + tile.request * table.stride + column, mask=keys < stop, other=0)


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
    return pool.base + head * pool.head_stride + (pages * pool.page_stride + slots * pool.slot_stride)


@triton.jit
def load_block(
    pool: Pool, pages: tl.tensor, slots: tl.tensor, head: tl.tensor, live: tl.tensor, C: AttendConstants
) -> tl.tensor:
    return load_vectors(addresses(pool, pages, slots, head), live, C)


@triton.jit
def scale_of(pool: Pool) -> tl.tensor:
    return load_or(pool.scale_tensor, 0, pool.scale)
