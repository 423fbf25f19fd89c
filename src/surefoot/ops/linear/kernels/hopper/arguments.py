"""The parameters that the Hopper kernel adds to the portable one's."""

from typing import Any, NamedTuple

#: Rows of the first operand in a warpgroup's matrix product.
MMA_ROWS = 64
#: The most columns of the result that one TMA store takes.
STORE_COLUMNS = 64
#: Of a thread of a loader, and of the quantiser.
LOADER_REGISTERS, QUANTIZER_REGISTERS = 32, 120


class Maps(NamedTuple):
    """TMA descriptors. A tile that does not use one is given any."""

    weight: Any
    x: Any  # or its codes
    out: Any


class HopperConstants(NamedTuple):
    BLOCK_M: int  # tokens
    BLOCK_N: int  # rows of the weight
    BOX_M: int  # tokens in one matrix of x: all of them, or as the first operand, a wave
    BOXES: int  # such matrices in a tile
    PADDED_M: int  # BLOCK_M, up to a power of two
    BLOCK_K: int  # columns in a step: 128 bytes of the weight, or 64 of a 4-bit one
    FP8_WEIGHTS: bool
    FP8_INPUTS: bool
    PDL: bool
    SWAP_AB: bool  # the weight is the first operand, and so the accumulator holds the result transposed
    QUANTIZE: bool  # it rounds x itself
    PACED: bool  # it asks for its first weights a few stages at a time, and so needs barriers of their own
    CLUSTERS: bool  # programs work in pairs, on the same tokens and neighbouring rows, and share their loads of x
    CONSUMERS: int  # warpgroups, which share the first operand's rows
    WAVES: int  # of each
    MMA_COLUMNS: int  # the second operand's rows
    STEPS: int  # in a stage
    STAGES: int
    IN_FLIGHT: int  # fp8 products that a consumer has under way, each in registers of its own
    PREFETCHED: int  # steps of its first weights that it asks the L2 for at once
    STORE_STAGES: int  # buffers from which a consumer's results leave by TMA
    CONSUMER_REGISTERS: int
    DECODER: str = ""  # of a 4-bit weight. The three are a `Packing`
    GROUP: int = 0
    SCALE_WORDS: int = 0
    PINGPONG: bool = False  # its two consumers take turns at the tensor cores
    WARP_MMA: bool = False  # its products are each warp's own, not WGMMAs
