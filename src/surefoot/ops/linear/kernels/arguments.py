"""The kernels' parameters, and the numbers that host and kernels agree on. It imports nothing heavy."""

from typing import Any, NamedTuple

#: The side of a block of weights with one scale, and the columns of x that share one beside it.
SCALE_BLOCK = 128
E4M3_MAX = 448.0
#: A smaller maximum counts as this, so that a group of zeros has a scale, and that scale a reciprocal.
LEAST_AMAX = 2.0**-117
MAX_SPLITS = 16
#: The high words of two of the L2's policies.
EVICT_NORMAL, EVICT_FIRST = 0x1000_0000, 0x12F0_0000
#: `Schedule.box_tokens` is a multiple of it, so that a box's scales are aligned to 16 bytes.
BOX_MULTIPLE = 4
#: Columns that a program of `quantize` may round.
QUANTIZE_WIDTHS = 2048, 4096, 8192

#: Of a row of a 4-bit weight, in one step. See `decoders`.
PACKED_COLUMNS, PACKED_BYTES, PACKED_WORDS = 128, 64, 16
NVFP4, MXFP4, INT4 = "nvfp4", "mxfp4", "int4"


class Matrix(NamedTuple):
    base: Any
    stride: Any  # of a row


class Sizes(NamedTuple):
    tokens: Any
    n: Any
    k: Any


class Quantized(NamedTuple):
    """x in e4m3, in the workspace."""

    codes: Any  # [tokens, k]
    scales: Any  # [groups, tokens]
    group_stride: Any  # 0 where a token has one scale
    static_scale: Any  # optional


class BlockScales(NamedTuple):
    """Of fp8 blocks, or a 4-bit weight's words."""

    base: Any  # optional
    row_stride: Any
    column_stride: Any


class Channels(NamedTuple):
    """What each column of the result is multiplied by and is given, after the sum. All three are optional."""

    scales: Any
    scales_stride: Any
    bias: Any
    wide_bias: Any  # in its place, one of float32
    bias_stride: Any


class Output(NamedTuple):
    base: Any
    stride: Any
    partials: Any  # float32 [splits, tokens, n], in the workspace


class Schedule(NamedTuple):
    """How a product is cut into items of work: see `schedule.work_of`."""

    rows: Any  # of the weight in a tile, up to BLOCK_N
    box_tokens: Any  # a tile has one box of x or several, which together hold up to BLOCK_M tokens
    token_tiles: Any
    row_tiles: Any
    splits: Any
    split_columns: Any
    band: Any  # token tiles that pass over the weight together
    weight_policy: Any  # for the L2


class GemmConstants(NamedTuple):
    BLOCK_M: int  # tokens
    BLOCK_N: int  # rows of the weight
    BLOCK_K: int
    FP8_WEIGHTS: bool
    FP8_INPUTS: bool
    PDL: bool
    DECODER: str = ""  # of a 4-bit weight. The three are a `Packing`
    GROUP: int = 0
    SCALE_WORDS: int = 0


class QuantizeConstants(NamedTuple):
    WIDTH: int
    PDL: bool


class CombineConstants(NamedTuple):
    COLUMNS: int
    SPLITS: int  # at most
    PDL: bool
