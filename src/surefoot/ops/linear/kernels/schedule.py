"""The order of a product's work. An *item* is a tile of the result, over all of k or over one split of it."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Schedule, Sizes


class Work(NamedTuple):
    token: tl.tensor  # the tile's first
    row: tl.tensor  # likewise, of the weight
    split: tl.tensor
    k_start: tl.tensor
    k_stop: tl.tensor


@triton.jit
def item_count(schedule: Schedule) -> tl.tensor:
    return schedule.token_tiles * schedule.row_tiles * schedule.splits


@triton.jit
def work_of(item: tl.tensor, schedule: Schedule, sizes: Sizes, BOXES: tl.constexpr) -> Work:
    tile, split = _divmod(item, schedule.splits)
    token_tile, row_tile = tile_of(tile, schedule.token_tiles, schedule.row_tiles, schedule.band)
    k_start = split * schedule.split_columns
    k_stop = tl.minimum(k_start + schedule.split_columns, sizes.k)
    row = (row_tile * tl.num_programs(1) + tl.program_id(1)) * schedule.rows  # the grid's second axis is a cluster
    return Work(token_tile * BOXES * schedule.box_tokens, row, split, k_start, k_stop)


@triton.jit
def tile_of(
    index: tl.tensor, token_tiles: tl.tensor, row_tiles: tl.tensor, band: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A band of token tiles passes over the weight before the next begins, so that items in flight share their reads.

            weight rows
    tokens  0  2  4  6     band 0
            1  3  5  7
            8 10 12 14     band 1
            9 11 13 15
    """
    passed, place = _divmod(index, band * row_tiles)
    row_tile, token_tile = _divmod(place, tl.minimum(band, token_tiles - passed * band))
    return passed * band + token_tile, row_tile


@triton.jit
def _divmod(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    quotient = (dividend.to(tl.uint32) // divisor.to(tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor
