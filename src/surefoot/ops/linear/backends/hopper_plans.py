"""Ranks the Hopper kernel's plans by an estimate of their time, so that no shape needs tuning.

Programs take items in rounds. A round lasts as long as the slowest of three things: the tile's own steps, the L2's
delivery of both operands to each SM, and the first reading of the weight from memory.
"""

from collections.abc import Iterator

from surefoot.ops.linear.backends.hopper_tiles import HopperTile, Pace, step_columns, tiles_for
from surefoot.ops.linear.backends.plans import Plan, most_splits
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import ceil_div

# An H100 SXM's, in bytes a microsecond.
_MEMORY_RATE, _L2_RATE, _SM_RATE = 3.1e6, 1.5e7, 1.5e5
_COMBINE_US, _COMBINE_RATE = 1.2, 4e6
# The order of the norm that stands for "the slowest": two things that are nearly as slow hinder each other.
_OVERLAP = 4


def ranked_plans(spec: LinearSpec, sms: int, tokens: int, aligned: bool) -> list[Plan]:
    """``aligned``: whether TMA can write the result's rows."""
    times = {
        plan: estimate(plan, pace, spec, sms, tokens)
        for tile, pace in tiles_for(spec).items()
        if (aligned or tile.swap_ab) and (tokens <= tile.block_m or not tile.quantizes)
        for plan in _plans_of(tile, spec, sms, tokens)
    }
    return sorted(times, key=times.__getitem__)


def _plans_of(tile: HopperTile, spec: LinearSpec, sms: int, tokens: int) -> Iterator[Plan]:
    """For each number of rounds, the lowest tiles that need no more. And k split among SMs that would have no item."""
    token_tiles, most = ceil_div(tokens, tile.block_m), most_splits(spec, tokens) if tile.swap_ab else 1
    lowest: dict[tuple[int, int], int] = {}
    for rows in tile.heights(spec):
        tiles = token_tiles * ceil_div(spec.n, rows)
        lowest[ceil_div(tiles, sms), 1] = rows
        if (splits := min(most, sms // tiles, ceil_div(spec.k, tile.stage_columns(spec)))) > 1:
            lowest[1, splits] = rows
    return (Plan(tile, rows, splits, sms) for (_, splits), rows in lowest.items())


def estimate(plan: Plan, pace: Pace, spec: LinearSpec, sms: int, tokens: int) -> float:
    """In microseconds."""
    schedule, tile = plan.schedule(spec, tokens), plan.tile
    items, columns = schedule.token_tiles * schedule.row_tiles * tile.cluster * schedule.splits, schedule.split_columns
    weight_bytes = plan.rows * columns * spec.weight_dtype.itemsize
    loaded = weight_bytes + min(tokens, tile.block_m) * columns * (1 if spec.fp8_inputs else 2) / tile.cluster
    own = pace.step * columns / step_columns(spec)

    def one_round(busy: int) -> float:
        from_l2 = loaded * max(busy / _L2_RATE, 1 / _SM_RATE)
        from_memory = weight_bytes * busy / schedule.token_tiles / _MEMORY_RATE
        slowest: float = (own**_OVERLAP + from_l2**_OVERLAP + from_memory**_OVERLAP) ** (1 / _OVERLAP)
        return pace.item + slowest

    rounds, left = divmod(int(items), sms)
    combine = _COMBINE_US + 4 * schedule.splits * tokens * spec.n / _COMBINE_RATE if schedule.splits > 1 else 0
    return pace.call + rounds * one_round(sms) + (one_round(left) if left else 0) + combine
