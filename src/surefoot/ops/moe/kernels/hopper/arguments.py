"""The parameters that the Hopper product adds to the portable one's."""

from typing import Any, NamedTuple

#: Of a thread of a loader.
LOADER_REGISTERS = 40


class Maps(NamedTuple):
    weight: Any  # as [experts, groups, 2, 8, k]


class HopperConstants(NamedTuple):
    """Those without a comment are as in the linear layers' kernel, whose products it uses."""

    CHUNKS: str  # the slots in each chunk of a tile, as in "128+64+64"
    BLOCK_N: int
    BLOCK_K: int
    FP8_WEIGHTS: bool
    FP8_INPUTS: bool
    CONSUMERS: int
    STEPS: int
    STAGES: int
    IN_FLIGHT: int
    RECORDS: int  # of items, in shared memory at a time
    CONSUMER_REGISTERS: int
    GATHERER_REGISTERS: int
    DECODER: str = ""
    GROUP: int = 0
    SCALE_WORDS: int = 0
    WARP_MMA: bool = False
    PDL: bool = True
    SWAP_AB: bool = True
    WAVES: int = 1
    PACED: bool = False
    CLUSTERS: bool = False
    PINGPONG: bool = False
