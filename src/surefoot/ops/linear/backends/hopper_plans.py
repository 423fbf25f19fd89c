"""Ranks the Hopper kernel's plans by an estimate of their time, so that no shape needs tuning.

Programs take items in rounds. A round lasts as long as the slowest of four things: the tile's own steps, an SM's
loads, the L2's delivery of those to all SMs, and the first reading of the weight from memory.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from surefoot.ops.linear.backends.hopper_tiles import RATES, HopperTile, Latency, Rates, step_columns, tiles_for
from surefoot.ops.linear.backends.plans import Plan, most_splits
from surefoot.ops.linear.backends.variants import COMBINE_SHAPES, combine_shape
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import ceil_div

# The order of the norm that stands for "the slowest": two things that are nearly as slow hinder each other.
_OVERLAP = 4


class Cost(NamedTuple):
    """What a plan asks of the GPU. Each is a number, or for `bench.calibrate` a tensor of them."""

    sms: Any
    items: Any
    steps: Any  # of an item, like the next two
    loaded_bytes: Any
    cold_bytes: Any  # its share of the first reading of the weight
    rounded_bytes: Any  # that `quantize` reads and writes
    scanned_bytes: Any  # that each program searches for the tokens' maxima
    partial_bytes: Any  # that `combine` reads
    combines_wide: Any


def ranked_plans(spec: LinearSpec, sms: int, tokens: int, aligned: bool) -> dict[Plan, float]:
    """With their microseconds, fastest first. ``aligned``: whether TMA can write the result's rows."""
    times = [
        (plan, estimate(cost_of(plan, spec, sms, tokens), latency, RATES))
        for tile, latency in tiles_for(spec).items()
        if (aligned or tile.swap_ab) and _suits(tile, tokens)
        for plan in _plans_of(tile, spec, sms, tokens)
    ]
    return dict(sorted(times, key=lambda each: each[1]))


def _suits(tile: HopperTile, tokens: int) -> bool:
    """The figures were not fitted on tiles that are mostly empty."""
    return tile.block_m < 2 * tokens + 16 and (tokens <= tile.block_m or not tile.quantizes)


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


def cost_of(plan: Plan, spec: LinearSpec, sms: int, tokens: int) -> Cost:
    schedule, tile, x_size = plan.schedule(spec, tokens), plan.tile, tokens * spec.k
    rounds_first = spec.fp8_inputs and not tile.quantizes
    weight_bytes = plan.rows * schedule.split_columns * spec.bytes_per_weight
    x_bytes = tokens / schedule.token_tiles * schedule.split_columns * (1 if rounds_first else 2)
    return Cost(
        sms=sms,
        items=schedule.token_tiles * schedule.row_tiles * tile.cluster * schedule.splits,
        steps=schedule.split_columns / step_columns(spec),
        loaded_bytes=weight_bytes + x_bytes / tile.cluster,
        cold_bytes=weight_bytes / schedule.token_tiles,
        rounded_bytes=3 * x_size * rounds_first,
        scanned_bytes=2 * x_size * (tile.quantizes and not spec.block_scales),
        partial_bytes=4 * schedule.splits * tokens * spec.n * (schedule.splits > 1),
        combines_wide=combine_shape(tokens * spec.n, schedule.splits) == COMBINE_SHAPES[-1],
    )


def estimate(cost: Cost, latency: Latency, rates: Rates) -> Any:
    """In microseconds."""
    alone = (cost.steps * latency.step) ** _OVERLAP + (cost.loaded_bytes / rates.sm) ** _OVERLAP
    shared = (cost.loaded_bytes / rates.l2) ** _OVERLAP + (cost.cold_bytes / rates.memory) ** _OVERLAP

    def one_round(busy: Any) -> Any:
        return (busy > 0) * (latency.item + (alone + busy**_OVERLAP * shared) ** (1 / _OVERLAP))

    products = cost.items // cost.sms * one_round(cost.sms) + one_round(cost.items % cost.sms)
    rounding = cost.rounded_bytes / rates.quantize + cost.scanned_bytes / rates.scan
    combine_rate = rates.combine + cost.combines_wide * (rates.wide_combine - rates.combine)
    combining = (cost.partial_bytes > 0) * rates.combine_call + cost.partial_bytes / combine_rate
    return latency.call + rounding + products + combining
