"""The portable product."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import GemmConstants, Matrix, Quantized, Sizes
from surefoot.ops.linear.kernels.decoders import is_fp4
from surefoot.ops.linear.kernels.gemm import inputs_of, sum_of_products
from surefoot.ops.linear.kernels.operand import Operand
from surefoot.ops.moe.kernels.arguments import Activation, Floats, Scales, Schedule, Stack, Tiles
from surefoot.ops.moe.kernels.epilogue import GATED, first_scales, gated, row_factors, ungated, weight_rows
from surefoot.ops.moe.kernels.floats import load_floats
from surefoot.ops.moe.kernels.tiles import HEADER, item_of, record_of, wait_for_tiles
from surefoot.runtime.kernels.common import fast_div
from surefoot.runtime.kernels.pdl import pdl_sync


@triton.jit
def gemm(
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    tiles: Tiles,
    schedule: Schedule,
    results: Matrix,
    weight: Stack,
    scales: Scales,
    bias: Floats,
    activation: Activation,
    C: GemmConstants,
) -> None:
    """``results[slot] = activation(weight[expert] @ x[slot's row] + bias[expert])``. Grid: all possible items."""
    pdl_sync(C.PDL)
    tile_count = wait_for_tiles(tiles, schedule, False)
    if tl.program_id(0) < tile_count * schedule.row_tiles:
        tile, first = item_of(tl.program_id(0), tile_count, schedule)
        record = record_of(tiles, tile)
        expert, count = tl.load(record), tl.load(record + 1)
        has_slot = tl.arange(0, C.BLOCK_M) < count
        slots = tl.load(record + HEADER + tl.arange(0, C.BLOCK_M), has_slot, 0)
        places = first + tl.arange(0, C.BLOCK_N)
        rows, has_row = weight_rows(weight, tl.minimum(places, sizes.n - 1)), places < sizes.n

        starts = weight.base + expert * weight.expert_stride + rows * weight.row_stride
        weights = Operand(
            starts, has_row, scales.base, first_scales(scales, expert, rows)[:, None], scales.column_stride
        )
        inputs = inputs_of(x, quantized, fast_div(slots, schedule.multiplier, schedule.shift), has_slot, sizes.k, C)
        sums = sum_of_products(weights, inputs, 0, tl.where(count > 0, sizes.k, 0), sizes.k, C)
        if is_fp4(C.DECODER):
            sums *= tl.load(row_factors(scales, expert, rows, sizes.n))[:, None]
        sums += load_floats(bias, expert, rows, sizes.n)[:, None]
        if activation.kind == GATED:
            _scatter(results, gated(sums, activation), slots, has_slot, first // 2, sizes.n // 2)
        else:
            _scatter(results, ungated(sums, activation), slots, has_slot, first, sizes.n)


@triton.jit
def _scatter(
    results: Matrix, values: tl.tensor, slots: tl.tensor, has_slot: tl.tensor, first: tl.tensor, width: tl.tensor
) -> None:
    columns = tl.multiple_of(first, 16) + tl.arange(0, values.shape[0])
    valid = tl.max_constancy(columns < width, 16)[:, None] & has_slot[None, :]
    tl.store(results.base + slots[None, :] * results.stride + columns[:, None], values, valid)
