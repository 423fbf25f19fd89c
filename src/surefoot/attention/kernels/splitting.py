"""Chooses how long a piece may be."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import PlanConstants, Recipe
from surefoot.runtime.kernels.common import INF

_CANDIDATES = tl.constexpr(8)
_BLOCK = tl.constexpr(32)  # tiles at a time: a warp then takes one candidate, and sums it without the others
_AT_ONCE = tl.constexpr(4)  # blocks whose loads are in flight together
_FINE_ENOUGH = tl.constexpr(6)  # items per worker, past which an uneven last wave costs less than splitting


class Census(NamedTuple):
    """Of a lane's tiles, for one KV head."""

    tiles: tl.tensor
    blocks: tl.tensor  # float32
    longest: tl.tensor  # in blocks
    grain: tl.tensor  # a piece is a multiple of this many blocks, a power of two


@triton.jit
def choose_limit(recipe: Recipe, heads: tl.tensor, room: tl.tensor, census: Census, C: PlanConstants) -> tl.tensor:
    """The most blocks in a piece: of a few candidates, the one under which the lane is estimated to end first."""
    limit = census.longest
    shares = census.longest * recipe.workers.to(tl.float32) / (census.blocks * heads)  # in the longest tile
    if (census.longest > 1) & (shares * _FINE_ENOUGH > 1):
        # The candidates cut the longest tile into 1, 2, 3... pieces, or into half to four times as many as its shares.
        candidate = tl.arange(0, _CANDIDATES)
        by_shares = tl.where(candidate > 0, shares * tl.exp2((candidate - 3) * 0.5), 0)
        cuts = tl.maximum(candidate + 1, (by_shares + 1e-3).to(tl.int32))
        limits = piece_length(census.longest, cuts, census)
        times = _estimate(recipe, heads, room, census, limits, C)
        limit = tl.max(tl.where(times == tl.min(times), limits, 1))
    return limit


@triton.jit
def piece_length(blocks: tl.tensor, pieces: tl.tensor, census: Census) -> tl.tensor:
    return tl.minimum((tl.cdiv(blocks, pieces) + census.grain - 1) & -census.grain, blocks)


@triton.jit
def partials_of(recipe: Recipe, index: tl.tensor, pieces: tl.tensor, C: PlanConstants) -> tl.tensor:
    """The results that each of a tile's rows has, when it is cut into this many pieces."""
    return tl.load(recipe.tile_segments + index, mask=pieces > 1, other=1) if C.INVARIANT else pieces


@triton.jit
def _estimate(
    recipe: Recipe, heads: tl.tensor, room: tl.tensor, census: Census, limits: tl.tensor, C: PlanConstants
) -> tl.tensor:
    """The long items run in waves, and the short ones fill the gaps. Infinite if the partial results would not fit."""
    items = tl.zeros([_CANDIDATES, _BLOCK], tl.float32)
    vectors, long_items, long_blocks = items, items, items
    for first in range(0, census.tiles, _AT_ONCE * _BLOCK):
        for part in tl.static_range(_AT_ONCE):
            index = tl.broadcast_to(tl.arange(0, _BLOCK)[None, :] + first + part * _BLOCK, items.shape)
            blocks = tl.load(recipe.tile_blocks + index, mask=index < census.tiles, other=0)
            rows = tl.load(recipe.tile_rows + index, mask=index < census.tiles, other=0)
            pieces = tl.cdiv(blocks, limits[:, None]).to(tl.float32)
            is_long = blocks > limits[:, None] // 2
            items += pieces
            vectors += tl.where(pieces > 1, partials_of(recipe, index, pieces, C).to(tl.float32) * rows, 0)
            long_items += tl.where(is_long, pieces, 0)
            long_blocks += tl.where(is_long, blocks, 0)

    evenly = (census.blocks + tl.sum(items, 1) * recipe.item_cost) * heads / recipe.workers
    long_count = tl.sum(long_items, 1)
    waves = long_count * heads / recipe.workers
    wave_time = tl.sum(long_blocks, 1) / long_count + recipe.item_cost
    full_waves = tl.ceil(waves - 1e-4) - 1
    busy = tl.minimum(waves - full_waves, 0.9999)  # the share of the workers in the last wave
    # Once the others have used up the short items, the last wave speeds up, but only as far as saturation allows.
    crowded = tl.minimum((evenly - waves * wave_time) / (1 - busy), wave_time)
    in_waves = full_waves * wave_time + crowded + (wave_time - crowded) * tl.maximum(busy, recipe.saturation)
    alone = recipe.saturation * (limits + recipe.item_cost)
    merging = tl.where(limits < census.longest, recipe.merge_cost * (1 + census.longest / limits / 64), 0)
    time = tl.maximum(tl.maximum(evenly, in_waves), alone) + recipe.jitter * limits + merging
    return tl.where(tl.sum(vectors, 1) * heads <= room, time, INF)
