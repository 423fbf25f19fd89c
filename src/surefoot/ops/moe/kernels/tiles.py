"""A *tile* is up to ``capacity`` slots that chose one expert. An *item* is a tile by some rows of that expert's weight.

A tile's record is at a place that follows from its number, so that reading it takes no chain of loads:

    expert | count | - | - | slot, slot, ... (``capacity`` of them, of which ``count`` are valid)
"""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.schedule import tile_of
from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import Routing, Schedule, Tiles
from surefoot.runtime.kernels.common import is_given
from surefoot.runtime.kernels.pdl import pdl_wait

HEADER = tl.constexpr(arguments.RECORD_HEADER)
NO_EXPERT = tl.constexpr(-1)


@triton.jit
def record_of(tiles: Tiles, tile: tl.tensor) -> tl.tensor:
    return tiles.records + tile.to(tl.int64) * (tiles.capacity + HEADER)


@triton.jit
def local_experts(routing: Routing, ids: tl.tensor) -> tl.tensor:
    """Each id's place among this layer's experts, or NO_EXPERT."""
    is_mapped = (ids >= 0) & (ids < tl.where(is_given(routing.expert_map), routing.choices, 0))
    places = tl.where(is_given(routing.expert_map), tl.load(routing.expert_map + ids, is_mapped, NO_EXPERT), ids)
    return tl.where((places >= 0) & (places < routing.experts), places, NO_EXPERT)


@triton.jit
def write_lone_tiles(tiles: Tiles, slots: tl.tensor, experts: tl.tensor, valid: tl.tensor) -> None:
    """Each slot becomes the tile of its number. So few tokens seldom share an expert that grouping would not pay."""
    records = record_of(tiles, slots)
    tl.store(records, tl.maximum(experts, 0), valid)
    tl.store(records + 1, (experts != NO_EXPERT).to(tl.int32), valid)
    tl.store(records + HEADER, slots, valid)


@triton.jit
def wait_for_tiles(tiles: Tiles, schedule: Schedule, PDL: tl.constexpr) -> tl.tensor:
    """Returns how many there are. The second product need not wait, and so streams weights while the first ends."""
    if schedule.is_planned == 0:
        pdl_wait(PDL)
    count = schedule.most_tiles
    if is_given(tiles.count):
        count = tl.load(tiles.count, volatile=True)
    return count


@triton.jit
def item_of(item: tl.tensor, count: tl.tensor, schedule: Schedule) -> tuple[tl.tensor, tl.tensor]:
    """Its tile, and its first row of the weight."""
    tile, row_tile = tile_of(item, count, schedule.row_tiles, schedule.band)
    return tile, row_tile * schedule.rows
