"""The portable product's work on a step of a 4-bit weight."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels import decoders
from surefoot.ops.linear.kernels.arguments import GemmConstants
from surefoot.ops.linear.kernels.decoders import BOTH, INT4, NVFP4, QUARTER_COLUMNS, QUARTERS, STEP_COLUMNS, STEP_WORDS
from surefoot.ops.linear.kernels.operand import Operand


@triton.jit
def add_decoded_products(
    acc: tl.tensor, weights: Operand, inputs: Operand, first: tl.tensor, k: tl.tensor, C: GemmConstants
) -> tl.tensor:
    """Of the columns from ``first``."""
    step = first // STEP_COLUMNS * weights.scales_step
    places = step // C.SCALE_WORDS * STEP_WORDS + tl.arange(0, STEP_WORDS)
    words = tl.load(weights.starts[:, None] + places[None, :], weights.valid[:, None], 0).to(tl.uint32, bitcast=True)
    scales, has_row = weights.scales + weights.first_scales + step, weights.valid[:, None]
    for quarter in tl.static_range(QUARTERS):
        columns = tl.multiple_of(first, STEP_COLUMNS) + quarter * QUARTER_COLUMNS + tl.arange(0, QUARTER_COLUMNS)
        b = tl.load(inputs.starts[None, :] + columns[:, None], inputs.valid[None, :] & (columns < k)[:, None], 0.0)
        if C.DECODER == INT4:
            a, factors = _decode_int4(words, scales, has_row, quarter, C)
            acc = tl.fma(tl.dot(a.to(b.dtype), b, input_precision="ieee"), factors, acc)
        else:
            if C.DECODER != NVFP4 and b.dtype == tl.float16:  # which has too few exponents
                b = b.to(tl.float32)
            acc = tl.dot(_decode_fp4(words, scales, has_row, quarter, C).to(b.dtype), b, acc, input_precision="ieee")
    return acc


@triton.jit
def _decode_int4(
    words: tl.tensor, scales: tl.tensor, has_row: tl.tensor, QUARTER: tl.constexpr, C: GemmConstants
) -> tuple[tl.tensor, tl.tensor]:
    """The codes less their zero point, and their scale."""
    PLACES: tl.constexpr = decoders.int4_places(QUARTER, C.GROUP, C.SCALE_WORDS)
    scale, zero = _load_words(scales + PLACES[0], has_row), _load_words(scales + PLACES[1], has_row) & 0xFF
    codes = _as_floats(words >> 4 * QUARTER & 0xF * BOTH | 0x4300 * BOTH)  # 128 more
    return codes - (zero + 128).to(tl.float32), decoders.int4_scale(scale, C.GROUP, C.SCALE_WORDS)


@triton.jit
def _decode_fp4(
    words: tl.tensor, scales: tl.tensor, has_row: tl.tensor, QUARTER: tl.constexpr, C: GemmConstants
) -> tl.tensor:
    codes = _as_floats(decoders.e2m1_pairs(words, words >> 8 & 0x00FF * BOTH | words << 8 & 0xFF00 * BOTH, QUARTER))
    FIELD: tl.constexpr = decoders.scale_field(C.DECODER, tl.bfloat16)
    scales = _load_words(scales + tl.arange(0, C.SCALE_WORDS)[None, :], has_row) >> 8 * QUARTER & 0xFF
    factors = ((scales << FIELD[0] | FIELD[1]) << 16).to(tl.float32, bitcast=True)
    return (codes.reshape([C.BLOCK_N, C.SCALE_WORDS, C.GROUP]) * factors[:, :, None]).reshape(codes.shape)


@triton.jit
def _load_words(pointers: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(pointers, valid, 0.0).to(tl.uint32, bitcast=True)


@triton.jit
def _as_floats(pairs: tl.tensor) -> tl.tensor:
    """Of bfloat16, to twice as many columns of float32."""
    return tl.interleave(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
