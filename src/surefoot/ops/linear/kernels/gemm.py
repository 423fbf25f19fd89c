"""The portable product."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import (
    BlockScales,
    Channels,
    GemmConstants,
    Matrix,
    Output,
    Quantized,
    Schedule,
    Sizes,
)
from surefoot.ops.linear.kernels.epilogue import load_affine, partials_at, results_at
from surefoot.ops.linear.kernels.four_bit import add_decoded_products
from surefoot.ops.linear.kernels.operand import Operand
from surefoot.ops.linear.kernels.quantize import GROUP
from surefoot.ops.linear.kernels.schedule import work_of
from surefoot.runtime.kernels.common import load_or
from surefoot.runtime.kernels.fp8 import from_stored
from surefoot.runtime.kernels.pdl import pdl_sync


@triton.jit
def gemm(
    x: Matrix,
    quantized: Quantized,
    sizes: Sizes,
    out: Output,
    schedule: Schedule,
    weight: Matrix,
    block_scales: BlockScales,
    channels: Channels,
    C: GemmConstants,
) -> None:
    """``out.T = weight @ x.T``. Grid: the items. Each writes its tile of the result, or of the partial sums."""
    work = work_of(tl.program_id(0), schedule, sizes, 1)
    tokens, rows = work.token + tl.arange(0, C.BLOCK_M), work.row + tl.arange(0, C.BLOCK_N)
    has_token, has_row = tokens < sizes.tokens, rows < sizes.n
    block_row = (rows[:, None] if C.SCALE_WORDS else work.row // GROUP) * block_scales.row_stride
    weights = Operand(
        weight.base + rows * weight.stride, has_row, block_scales.base, block_row, block_scales.column_stride
    )
    inputs = inputs_of(x, quantized, tokens, has_token, sizes.k, C)
    pdl_sync(C.PDL)
    acc = sum_of_products(weights, inputs, work.k_start, work.k_stop, sizes.k, C)

    valid = has_row[:, None] & has_token[None, :]
    if schedule.splits > 1:
        tl.store(partials_at(out, sizes, work.split, tokens[None, :], rows[:, None]), acc, valid)
    else:
        affine = load_affine(channels, rows, sizes.n)
        results = tl.fma(acc, affine.scale[:, None], affine.bias[:, None])
        tl.store(results_at(out, tokens[None, :], rows[:, None]), results, valid)


@triton.jit
def inputs_of(
    x: Matrix, quantized: Quantized, tokens: tl.tensor, valid: tl.tensor, k: tl.tensor, C: GemmConstants
) -> Operand:
    if C.FP8_INPUTS:
        starts = quantized.codes + tokens.to(tl.int64) * k
    else:
        starts = x.base + tokens * x.stride
    return Operand(starts, valid, quantized.scales, tokens, quantized.group_stride)


@triton.jit
def sum_of_products(
    weights: Operand, inputs: Operand, k_start: tl.tensor, k_stop: tl.tensor, k: tl.tensor, C: GemmConstants
) -> tl.tensor:
    """``[BLOCK_N, BLOCK_M]``: the weight is the first operand, so that few tokens waste little of the tensor cores."""
    acc = tl.zeros([C.BLOCK_N, C.BLOCK_M], tl.float32)
    for first in range(k_start, k_stop, C.BLOCK_K):
        if C.SCALE_WORDS:
            acc = add_decoded_products(acc, weights, inputs, first, k, C)
        else:
            acc = _add_products(acc, weights, inputs, first, k, C)
    return acc


@triton.jit
def _add_products(
    acc: tl.tensor, weights: Operand, inputs: Operand, first: tl.tensor, k: tl.tensor, C: GemmConstants
) -> tl.tensor:
    """With fp8, the product is scaled and added in float32, since the tensor cores' own sums keep only 14 bits."""
    columns = tl.multiple_of(first, C.BLOCK_K) + tl.arange(0, C.BLOCK_K)
    has_column = columns < k
    a = tl.load(weights.starts[:, None] + columns[None, :], weights.valid[:, None] & has_column[None, :], 0.0)
    b = tl.load(inputs.starts[None, :] + columns[:, None], inputs.valid[None, :] & has_column[:, None], 0.0)
    a, b = _in_one_type(a, b, C)
    if C.FP8_WEIGHTS:
        places = weights.first_scales + first // GROUP * weights.scales_step
        factors = tl.load(weights.scales + places) if places.numel > 1 else load_or(weights.scales, places, 1.0)
        if C.FP8_INPUTS:
            factors *= tl.load(inputs.scales + inputs.first_scales + first // GROUP * inputs.scales_step)[None, :]
        acc = tl.fma(tl.dot(a, b, input_precision="ieee"), factors, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def _in_one_type(weights: tl.tensor, inputs: tl.tensor, C: GemmConstants) -> tuple[tl.tensor, tl.tensor]:
    """One that holds both exactly, and that the GPU can multiply."""
    if inputs.dtype == tl.uint8:
        weights, inputs = from_stored(weights, tl.float16), from_stored(inputs, tl.float16)
    elif C.FP8_WEIGHTS:
        weights = from_stored(weights, inputs.dtype)
    elif weights.dtype != inputs.dtype:
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return weights, inputs
