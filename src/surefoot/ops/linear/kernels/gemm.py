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
    """``out.T = weight @ x.T``. Grid: the items. Each writes its tile of the result, or of the partial sums.

    The weight is the first operand, so that few tokens waste little of the tensor cores. With fp8, each step's product
    is scaled and added in float32, since the tensor cores' own sums of fp8 keep only 14 bits.
    """
    work = work_of(tl.program_id(0), schedule, sizes, 1)
    tokens, rows = work.token + tl.arange(0, C.BLOCK_M), work.row + tl.arange(0, C.BLOCK_N)
    has_token, has_row = tokens < sizes.tokens, rows < sizes.n
    if C.FP8_INPUTS:
        inputs = quantized.codes + tokens.to(tl.int64) * sizes.k
    else:
        inputs = x.base + tokens * x.stride
    weights = weight.base + rows * weight.stride
    pdl_sync(C.PDL)

    acc = tl.zeros([C.BLOCK_N, C.BLOCK_M], tl.float32)
    for first in range(work.k_start, work.k_stop, C.BLOCK_K):
        columns = tl.multiple_of(first, C.BLOCK_K) + tl.arange(0, C.BLOCK_K)
        has_column = columns < sizes.k
        a = tl.load(weights[:, None] + columns[None, :], has_row[:, None] & has_column[None, :], 0.0)
        b = tl.load(inputs[None, :] + columns[:, None], has_token[None, :] & has_column[:, None], 0.0)
        a, b = _in_one_type(a, b, C)
        if C.FP8_WEIGHTS:
            block = work.row // GROUP * block_scales.row_stride + first // GROUP * block_scales.column_stride
            factors = tl.zeros([C.BLOCK_M], tl.float32) + load_or(block_scales.base, block, 1.0)
            if C.FP8_INPUTS:
                factors *= tl.load(quantized.scales + first // GROUP * quantized.group_stride + tokens)
            acc = tl.fma(tl.dot(a, b, input_precision="ieee"), factors[None, :], acc)
        else:
            acc = tl.dot(a, b, acc, input_precision="ieee")

    valid = has_row[:, None] & has_token[None, :]
    if schedule.splits > 1:
        tl.store(partials_at(out, sizes, work.split, tokens[None, :], rows[:, None]), acc, valid)
    else:
        affine = load_affine(channels, rows, sizes.n)
        results = tl.fma(acc, affine.scale[:, None], affine.bias[:, None])
        tl.store(results_at(out, tokens[None, :], rows[:, None]), results, valid)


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
