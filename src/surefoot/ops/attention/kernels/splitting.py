"""Chooses how long a split may be, and how many KV heads a section has."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import PlanConstants, QueueParams
from surefoot.runtime.kernels.common import INF

_CANDIDATES = tl.constexpr(8)
_BLOCK = tl.constexpr(32)  # tiles at a time: a warp then takes one candidate, and sums it without the others
_AT_ONCE = tl.constexpr(4)  # blocks whose loads are in flight together
_FINE_ENOUGH = tl.constexpr(6)  # items per worker, past which an uneven last wave costs less than splitting


class QueueStats(NamedTuple):
    """Of a queue's tiles, for one KV head."""

    tiles: tl.tensor
    blocks: tl.tensor  # float32
    longest: tl.tensor  # in blocks
    granularity: tl.tensor  # a split is a multiple of this many blocks, a power of two
    is_mixed: tl.tensor  # whether the other queue has tiles too


@triton.jit
def choose_limit(
    params: QueueParams, heads: tl.tensor, capacity: tl.tensor, stats: QueueStats, C: PlanConstants
) -> tl.tensor:
    """The most blocks in a split: of a few candidates, the one under which the queue is estimated to end first."""
    limit = stats.longest
    shares = stats.longest * params.workers.to(tl.float32) / (stats.blocks * heads)  # in the longest tile
    if (stats.longest > 1) & (shares * _FINE_ENOUGH > 1):
        # The candidates cut the longest tile into 1, 2, 3... splits, or into half to four times as many as its shares.
        candidate = tl.arange(0, _CANDIDATES)
        by_shares = tl.where(candidate > 0, shares * tl.exp2((candidate - 3) * 0.5), 0)
        counts = tl.maximum(candidate + 1, (by_shares + 1e-3).to(tl.int32))
        limits = split_length(stats.longest, counts, stats)
        times = _estimate(params, heads, capacity, stats, limits, C)
        limit = tl.max(tl.where(times == tl.min(times), limits, 1))
    return limit


@triton.jit
def choose_section(params: QueueParams, heads: tl.tensor, stats: QueueStats, limit: tl.tensor) -> tl.tensor:
    """The fewest KV heads that give each worker twice as much to do as the longest item. Fewer end unevenly."""
    section = heads
    while (section % 2 == 0) & (stats.blocks * (section // 2) >= params.workers * (2.0 * limit)):
        section //= 2
    return section


@triton.jit
def split_length(blocks: tl.tensor, splits: tl.tensor, stats: QueueStats) -> tl.tensor:
    return tl.minimum((tl.cdiv(blocks, splits) + stats.granularity - 1) & -stats.granularity, blocks)


@triton.jit
def partials_of(params: QueueParams, index: tl.tensor, splits: tl.tensor, C: PlanConstants) -> tl.tensor:
    """The results that each of a tile's rows has, when it is cut into this many splits."""
    return tl.load(params.tile_segments + index, mask=splits > 1, other=1) if C.INVARIANT else splits


@triton.jit
def _estimate(
    params: QueueParams, heads: tl.tensor, capacity: tl.tensor, stats: QueueStats, limits: tl.tensor, C: PlanConstants
) -> tl.tensor:
    """The long items run in waves, and the short ones fill the gaps. Infinite if the partial results would not fit."""
    items = tl.zeros([_CANDIDATES, _BLOCK], tl.float32)
    vectors, long_items, long_blocks = items, items, items
    for first in range(0, stats.tiles, _AT_ONCE * _BLOCK):
        for part in tl.static_range(_AT_ONCE):
            index = tl.broadcast_to(tl.arange(0, _BLOCK)[None, :] + first + part * _BLOCK, items.shape)
            blocks = tl.load(params.tile_blocks + index, mask=index < stats.tiles, other=0)
            rows = tl.load(params.tile_rows + index, mask=index < stats.tiles, other=0)
            splits = tl.cdiv(blocks, limits[:, None]).to(tl.float32)
            is_long = blocks > limits[:, None] // 2
            items += splits
            vectors += tl.where(splits > 1, partials_of(params, index, splits, C).to(tl.float32) * rows, 0)
            long_items += tl.where(is_long, splits, 0)
            long_blocks += tl.where(is_long, blocks, 0)

    evenly = (stats.blocks + tl.sum(items, 1) * params.item_cost) * heads / params.workers
    long_count = tl.sum(long_items, 1)
    waves = long_count * heads / params.workers
    wave_time = tl.sum(long_blocks, 1) / long_count + params.item_cost
    full_waves = tl.ceil(waves - 1e-4) - 1
    busy = tl.minimum(waves - full_waves, 0.9999)  # the share of the workers in the last wave
    # Once the others have used up the short items, the last wave speeds up, but only as far as saturation allows.
    crowded = tl.minimum((evenly - waves * wave_time) / (1 - busy), wave_time)
    in_waves = full_waves * wave_time + crowded + (wave_time - crowded) * tl.maximum(busy, params.saturation)
    alone = params.saturation * (limits + params.item_cost)
    merging = tl.where(limits < stats.longest, params.merge_cost * (1 + stats.longest / limits / 64), 0)
    lateness = params.jitter + tl.where(stats.is_mixed, params.stagger, 0.0)
    time = tl.maximum(tl.maximum(evenly, in_waves), alone) + lateness * limits + merging
    time += tl.sum(vectors, 1) * heads / params.workers * params.vector_cost
    return tl.where(tl.sum(vectors, 1) * heads <= capacity, time, INF)
