"""From the words of a 4-bit weight to pairs of 16-bit floats, each pair in a word. `packing` makes the words.

A half-word holds a code from each quarter of a step. Those of e2m1 lie so that a shift and a mask leave a bfloat16:

    bit        15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0
    quarter     3  3  1  2  2  2  0  3  3  1  1  1  2  0  0  0
    as          s  m  s  e  e  m  s  e  e  e  e  m  s  e  e  m
    bfloat16    s                    e  e  m                      worth the code's value * 2^-126

A row's scales in a step are these words:

    nvfp4   two, for the halves of a quarter     a byte for each quarter, in e5m3
    mxfp4   one                                  a byte for each quarter, which is a bfloat16's exponent
    int4    one for each group                   a float32 whose low byte is the zero point, or else two whole words

An e2m1 code times its scale fits 16 bits exactly. An int4 code's does not, so its scale waits for the group's sum.
"""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels import arguments

NVFP4, INT4 = tl.constexpr(arguments.NVFP4), tl.constexpr(arguments.INT4)
STEP_COLUMNS, STEP_WORDS = tl.constexpr(arguments.PACKED_COLUMNS), tl.constexpr(arguments.PACKED_WORDS)
QUARTERS, QUARTER_COLUMNS = tl.constexpr(4), tl.constexpr(arguments.PACKED_COLUMNS // 4)
BOTH = tl.constexpr(0x0001_0001)


@triton.jit
def e2m1_pairs(words: tl.tensor, swapped: tl.tensor, QUARTER: tl.constexpr) -> tl.tensor:
    """``swapped`` has each half-word's bytes exchanged."""
    if QUARTER == 3:
        pairs = words & 0x8180 * BOTH | swapped & 0x0040 * BOTH
    else:
        pairs = (swapped << 4 if QUARTER == 2 else words << 6 - 4 * QUARTER) & 0x81C0 * BOTH
    return pairs


@triton.constexpr_function
def is_fp4(decoder: str) -> bool:
    return decoder in (arguments.NVFP4, arguments.MXFP4)


@triton.constexpr_function
def scale_field(decoder: str, dtype: tl.dtype) -> tuple[int, int]:
    """Where the byte of an fp4 scale goes in a 16-bit float, and the other bits that are set there."""
    return (4, 0x7000) if decoder == arguments.NVFP4 and dtype == tl.bfloat16 else (7, 0)


@triton.jit
def int4_scale(word: tl.tensor, GROUP: tl.constexpr, SCALE_WORDS: tl.constexpr) -> tl.tensor:
    return (word if SCALE_WORDS * GROUP > STEP_COLUMNS else word >> 8 << 8).to(tl.float32, bitcast=True)


@triton.constexpr_function
def int4_places(quarter: int, group: int, scale_words: int) -> tuple[int, int]:
    """Among a row's words: of a quarter's scale, and of its zero point."""
    place = quarter * arguments.PACKED_COLUMNS // 4 // group
    return place, place + scale_words - arguments.PACKED_COLUMNS // group
