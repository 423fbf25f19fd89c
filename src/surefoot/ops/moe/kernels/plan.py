"""Groups the slots by expert, with a counting sort.

Atomics decide a slot's place among its expert's, and so its tile and its column there. No sum depends on either.
"""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Matrix, Quantized, Sizes
from surefoot.ops.linear.kernels.quantize import quantize_slice
from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import Counters, PlanConstants, Routing, Tiles
from surefoot.ops.moe.kernels.tiles import HEADER, NO_EXPERT, local_experts, record_of, write_lone_tiles
from surefoot.runtime.kernels.common import is_given
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_SLOTS = tl.constexpr(arguments.PLAN_SLOTS)
_ROUNDED_COLUMNS = tl.constexpr(arguments.ROUNDED_COLUMNS)
_AT_ONCE = tl.constexpr(8)  # programs' counts whose loads are in flight together
_FEW_SLOTS = tl.constexpr(64)
_SIZE_CLASS = tl.constexpr(32)  # slots


@triton.jit
def plan(
    routing: Routing, tiles: Tiles, counters: Counters, x: Matrix, quantized: Quantized, sizes: Sizes, C: PlanConstants
) -> None:
    """Writes the tiles. Grid: the planners, which take runs of slots in turn, and then slices of x.

    One planner both counts and places. Several must all have counted first, so they take a launch for each.
    """
    pdl_launch_dependents(C.PDL)
    if tl.program_id(0) < counters.planners:
        pdl_wait(C.PDL)
        slots, count = tl.arange(0, _FEW_SLOTS), routing.tokens * routing.top_k
        if not is_given(tiles.count):
            write_lone_tiles(tiles, slots, _experts_of(routing, slots), slots < count)
        elif C.COUNTS and C.PLACES and count <= _FEW_SLOTS:
            _place_few(routing, tiles, slots)
        else:
            if C.COUNTS:
                _count(routing, counters, C)
            if C.PLACES:
                _place(routing, tiles, counters, C)
    elif C.ROUNDS:
        quantize_slice(x, quantized, sizes, tl.program_id(0) - counters.planners, _ROUNDED_COLUMNS, True, C.PDL)


@triton.jit
def _place_few(routing: Routing, tiles: Tiles, slots: tl.tensor) -> None:
    """Each slot is compared with every other, which spares the counters' three round trips to the L2."""
    experts = _experts_of(routing, slots)
    is_same = experts[:, None] == experts[None, :]
    ranks, totals = (
        tl.sum((is_same & (slots[:, None] < slots[None, :])).to(tl.int32), 0),
        tl.sum(is_same.to(tl.int32), 0),
    )
    valid, columns = experts != NO_EXPERT, ranks % tiles.capacity
    opens = valid & (columns == 0)
    keys = experts * _FEW_SLOTS + ranks - columns  # one for each tile
    records = record_of(tiles, tl.sum((opens[:, None] & (keys[:, None] < keys[None, :])).to(tl.int32), 0))
    tl.store(tiles.count, tl.sum(opens.to(tl.int32)))
    _write_slots(records, columns, slots, experts, tl.minimum(tiles.capacity, totals - ranks))


@triton.jit
def _write_slots(
    records: tl.tensor, columns: tl.tensor, slots: tl.tensor, experts: tl.tensor, counts: tl.tensor
) -> None:
    """A tile's first slot also writes its header."""
    valid = experts != NO_EXPERT
    tl.store(records + HEADER + columns, slots, valid)
    tl.store(records, experts, valid & (columns == 0))
    tl.store(records + 1, counts, valid & (columns == 0))


@triton.jit
def _count(routing: Routing, counters: Counters, C: PlanConstants) -> None:
    own = counters.counts + tl.program_id(0) * routing.experts
    tl.store(own + tl.arange(0, C.EXPERTS), 0, tl.arange(0, C.EXPERTS) < routing.experts)
    tl.debug_barrier()
    for first in range(tl.program_id(0) * _SLOTS, routing.tokens * routing.top_k, counters.planners * _SLOTS):
        slots = first + tl.arange(0, _SLOTS)
        experts = _experts_of(routing, slots)
        ranks = tl.atomic_add(own + experts, 1, experts != NO_EXPERT, sem="relaxed")
        tl.store(counters.ranks + slots, ranks, experts != NO_EXPERT)
    tl.debug_barrier()


@triton.jit
def _place(routing: Routing, tiles: Tiles, counters: Counters, C: PlanConstants) -> None:
    """An expert's slots are shared evenly among as few tiles as hold them."""
    first = tl.program_id(0) * _SLOTS
    experts, ranks = _counted(routing, counters, first)
    totals, earlier = _add_up_counts(routing, counters, C)
    counts = tl.cdiv(totals, tiles.capacity)
    sizes = tl.cdiv(totals, tl.maximum(counts, 1))
    first_tiles, count = _largest_first(counts, sizes, tiles.capacity)
    tl.store(tiles.count, count, tl.program_id(0) == 0)
    while first < routing.tokens * routing.top_k:
        index = tl.maximum(experts, 0)
        size, ranks = tl.maximum(tl.gather(sizes, index, 0), 1), ranks + tl.gather(earlier, index, 0)
        records, columns = record_of(tiles, tl.gather(first_tiles, index, 0) + ranks // size), ranks % size
        left = tl.gather(totals, index, 0) - ranks
        _write_slots(records, columns, first + tl.arange(0, _SLOTS), experts, tl.minimum(size, left))
        first += counters.planners * _SLOTS
        experts, ranks = _counted(routing, counters, first)


@triton.jit
def _add_up_counts(routing: Routing, counters: Counters, C: PlanConstants) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's slots: all, and those of the planners before this one."""
    AT_ONCE: tl.constexpr = 1 if C.COUNTS else _AT_ONCE
    experts = tl.arange(0, C.EXPERTS)
    totals, earlier = tl.zeros_like(experts), tl.zeros_like(experts)
    for first in range(0, counters.planners, AT_ONCE):
        for step in tl.static_range(AT_ONCE):
            valid = experts < tl.where(first + step < counters.planners, routing.experts, 0)
            counts = tl.load(counters.counts + (first + step) * routing.experts + experts, valid, 0, volatile=True)
            totals, earlier = totals + counts, earlier + tl.where(first + step < tl.program_id(0), counts, 0)
    return totals, earlier


@triton.jit
def _largest_first(counts: tl.tensor, sizes: tl.tensor, capacity: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each expert's first tile, and the number of tiles. Programs take items in turn, so this balances their work."""
    first_tiles, count = tl.zeros_like(counts), 0
    for size_class in range(tl.cdiv(capacity, _SIZE_CLASS), 0, -1):
        own = tl.where(tl.cdiv(sizes, _SIZE_CLASS) == size_class, counts, 0)
        first_tiles = tl.where(own > 0, count + tl.cumsum(own, 0) - own, first_tiles)
        count += tl.sum(own)
    return first_tiles, count


@triton.jit
def _counted(routing: Routing, counters: Counters, first: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A run of slots' experts and ranks."""
    slots = first + tl.arange(0, _SLOTS)
    ranks = tl.load(counters.ranks + slots, slots < routing.tokens * routing.top_k, 0, volatile=True)
    return _experts_of(routing, slots), ranks


@triton.jit
def _experts_of(routing: Routing, slots: tl.tensor) -> tl.tensor:
    tokens = slots // routing.top_k
    places = tokens * routing.ids_stride + (slots - tokens * routing.top_k)
    return local_experts(routing, tl.load(routing.ids + places, tokens < routing.tokens, NO_EXPERT))
