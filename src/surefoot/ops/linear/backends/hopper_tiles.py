"""The tiles of the Hopper kernel, and the figures from which `hopper_plans` estimates their times.

The figures are a fit to the benchmark's standard cases and cliffs on an H200. `bench.calibrate` makes such a fit.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from surefoot.ops.linear.kernels.arguments import BOX_MULTIPLE, INT4, PACKED_COLUMNS, PACKED_WORDS, SCALE_BLOCK
from surefoot.ops.linear.kernels.hopper.arguments import LOADER_REGISTERS, MMA_ROWS, QUANTIZER_REGISTERS
from surefoot.ops.linear.packing import Packing
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import ceil_div, round_up

_ROW_FRACTIONS = 8
_PIPELINE_BYTES = 211_000  # the rest of shared memory is for the epilogue


class HopperTile(NamedTuple):
    """`HopperConstants` says what each field means."""

    block_m: int
    block_n: int
    consumers: int
    steps: int
    stages: int
    registers: int
    in_flight: int = 1
    store_stages: int = 0  # none where the weight is the first operand
    quantizes: bool = False
    paced: bool = True  # on large tiles its barriers cost more than it gains
    cluster: int = 1
    prefetched: int = 4
    warp_mma: bool = False
    pingpong: bool = False

    @property
    def swap_ab(self) -> bool:
        return not self.store_stages

    @property
    def box_m(self) -> int:
        return self.block_m if self.swap_ab else MMA_ROWS

    @property
    def boxes(self) -> int:
        return self.block_m // self.box_m

    @property
    def waves(self) -> int:
        return (self.block_n if self.swap_ab else self.block_m) // MMA_ROWS // self.consumers

    @property
    def mean_registers(self) -> int:
        groups = [self.registers] * self.consumers + [QUANTIZER_REGISTERS] * self.quantizes + [LOADER_REGISTERS]
        return launch_registers(groups)

    def heights(self, spec: LinearSpec) -> list[int]:
        """What `Plan.rows` may be. A tile must lie within one row of blocks."""
        every = range(self.block_n, 0, -self.block_n // _ROW_FRACTIONS) if self.swap_ab else [self.block_n]
        return [rows for rows in every if not spec.block_scales or SCALE_BLOCK % rows == 0]

    def box_tokens(self, tokens: int) -> int:
        """The boxes share the tokens evenly, since TMA is slow to fill rows past the last one with zeros."""
        return round_up(ceil_div(tokens, ceil_div(tokens, self.block_m) * self.boxes), BOX_MULTIPLE)

    def stage_columns(self, spec: LinearSpec) -> int:
        return self.steps * step_columns(spec)


def step_columns(spec: LinearSpec) -> int:
    return PACKED_COLUMNS if spec.packed else 128 // spec.weight_dtype.itemsize


def step_elements(spec: LinearSpec) -> int:
    """Of a row of the weight."""
    return PACKED_WORDS if spec.packed else step_columns(spec)


def launch_registers(groups: list[int]) -> int:
    """What each thread is launched with, before its warpgroups trade to these counts."""
    return round_up(ceil_div(sum(groups), len(groups)), 8)


class Latency(NamedTuple):
    """A tile's microseconds, where it does not wait for memory."""

    call: float
    item: float
    step: float


class Rates(NamedTuple):
    """A GPU's bytes in a microsecond."""

    memory: float
    l2: float
    sm: float
    quantize: float
    scan: float
    combine: float
    wide_combine: float
    combine_call: float  # microseconds


RATES = Rates(
    memory=4.48e6,
    l2=1.29e7,
    sm=1.89e5,
    quantize=3.66e6,
    scan=4.73e4,
    combine=5.23e5,
    wide_combine=1.78e6,
    combine_call=0.65,
)

# A tile with the weight first can be lowered until its items just fill the SMs, can split k, and can write rows that
# are not aligned. Pairs gain 3 to 5% with fp8 from 257 to 1,024 tokens, and nothing with 16 bits. Rounding x inside
# the product pays only for a few tokens, and most with block scales, which need no search for a token's maximum.
_T = HopperTile
DENSE = {
    _T(16, 64, 1, 4, 5, 88, prefetched=8): Latency(2.55, 0.06, 0.088),
    _T(32, 64, 1, 4, 4, 96): Latency(2.41, 0.09, 0.095),
    _T(64, 32, 1, 4, 4, 88, 1, 1): Latency(2.24, 0.01, 0.087),
    _T(64, 64, 1, 4, 3, 120): Latency(2.08, 0.22, 0.118),
    _T(64, 128, 2, 2, 4, 120): Latency(2.74, 0.17, 0.166),
    _T(128, 64, 2, 2, 4, 120, 1, 1, paced=False): Latency(2.01, 0.08, 0.180),
    _T(128, 128, 2, 1, 6, 232, paced=False): Latency(2.73, 0.62, 0.299),
    _T(128, 128, 2, 1, 6, 168, 1, 2, paced=False): Latency(2.28, 0.27, 0.308),
    _T(128, 256, 2, 1, 4, 232, 1, 2, paced=False): Latency(2.75, 0.70, 0.630),
    _T(192, 64, 3, 1, 6, 120, 1, 1, paced=False): Latency(2.07, 0.18, 0.227),
    _T(192, 128, 3, 1, 4, 152, 1, 2, paced=False): Latency(1.76, 0.50, 0.473),
}
FP8 = {
    _T(8, 64, 1, 4, 5, 104, 4, quantizes=True): Latency(2.62, 0.09, 0.140),
    _T(16, 64, 1, 4, 5, 104, 4): Latency(2.85, 0.28, 0.096),
    _T(32, 64, 1, 4, 4, 136, 4): Latency(2.91, 0.36, 0.112),
    _T(64, 32, 1, 4, 4, 136, 4, 1): Latency(2.94, 0.33, 0.094),
    _T(64, 64, 1, 2, 6, 168, 2, 1): Latency(2.87, 0.36, 0.150),
    _T(64, 128, 1, 2, 4, 232, 2, 2, paced=False): Latency(3.00, 0.53, 0.204),
    _T(128, 128, 2, 1, 6, 232, paced=False): Latency(4.19, 1.11, 0.571),
    _T(128, 128, 2, 2, 3, 232, 2, 1, paced=False): Latency(2.65, 1.13, 0.375),
    _T(128, 128, 2, 2, 3, 232, 2, 1, paced=False, cluster=2): Latency(2.98, 1.22, 0.376),
    _T(192, 128, 3, 1, 4, 152, 1, 2, paced=False, cluster=2): Latency(3.00, 1.63, 0.544),
    _T(256, 128, 2, 1, 3, 232, 1, 4, paced=False): Latency(2.62, 1.81, 0.759),
}
WIDENED = {
    _T(16, 64, 1, 2, 8, 168, 2): Latency(2.64, 0.74, 0.196),
    _T(16, 128, 2, 2, 5, 168, 2): Latency(2.71, 0.76, 0.345),
    _T(32, 128, 2, 2, 4, 200, 2): Latency(2.56, 0.55, 0.417),
    _T(64, 64, 1, 2, 4, 232, 2): Latency(2.16, 0.48, 0.328),
    _T(64, 128, 2, 1, 6, 168): Latency(2.75, 0.56, 0.578),
    _T(128, 128, 2, 1, 4, 232, paced=False): Latency(2.35, 0.72, 0.828),
}
# Decoding, not memory, bounds a 4-bit tile, so a lowered one is no quicker. int4's second accumulator leaves no room
# for 256 tokens. The figures are NVFP4's, and those of int4 in groups of 128.
FP4 = {
    _T(8, 64, 1, 4, 5, 96, warp_mma=True): Latency(2.40, 0.21, 0.188),
    _T(8, 128, 2, 2, 7, 96, warp_mma=True): Latency(2.57, 0.23, 0.305),
    _T(16, 64, 1, 4, 4, 96, warp_mma=True): Latency(2.20, 0.21, 0.214),
    _T(16, 128, 2, 2, 7, 96, warp_mma=True): Latency(2.54, 0.24, 0.363),
    _T(16, 256, 4, 2, 4, 96, warp_mma=True): Latency(2.97, 0.33, 0.618),
    _T(32, 64, 1, 4, 4, 120): Latency(2.47, 0.16, 0.235),
    _T(64, 64, 1, 2, 5, 168): Latency(2.20, 0.21, 0.306),
    _T(64, 128, 2, 2, 4, 168): Latency(2.37, 0.28, 0.491),
    _T(128, 64, 1, 1, 5, 232, paced=False): Latency(1.90, 0.42, 0.476),
    _T(128, 128, 2, 1, 5, 232, paced=False, pingpong=True): Latency(2.12, 0.75, 0.717),
    _T(256, 128, 2, 1, 2, 232, paced=False, pingpong=True): Latency(1.84, 1.12, 1.293),
}
INTEGER = {
    _T(8, 64, 1, 4, 5, 96, warp_mma=True): Latency(2.36, 0.20, 0.161),
    _T(8, 128, 2, 2, 7, 96, warp_mma=True): Latency(2.41, 0.23, 0.298),
    _T(16, 64, 1, 4, 4, 96): Latency(2.19, 0.21, 0.203),
    _T(16, 128, 2, 2, 7, 96): Latency(2.42, 0.24, 0.339),
    _T(16, 256, 4, 2, 4, 96): Latency(2.89, 0.28, 0.585),
    _T(32, 64, 1, 4, 4, 168): Latency(2.37, 0.19, 0.236),
    _T(64, 64, 1, 2, 5, 168): Latency(2.20, 0.24, 0.323),
    _T(64, 128, 2, 2, 4, 168): Latency(2.32, 0.30, 0.506),
    _T(128, 64, 1, 1, 5, 232, paced=False): Latency(1.86, 0.52, 0.519),
    _T(128, 128, 2, 2, 2, 232, paced=False, pingpong=True): Latency(1.94, 1.07, 0.701),
}


def tiles_for(spec: LinearSpec) -> Mapping[HopperTile, Latency]:
    if spec.packed:
        return _four_bit_tiles(spec.packed)
    return FP8 if spec.fp8_inputs else WIDENED if spec.is_fp8 else DENSE


@functools.cache
def _four_bit_tiles(packing: Packing) -> Mapping[HopperTile, Latency]:
    return {
        tile._replace(stages=min(tile.stages, most_steps(packing, tile.block_m, tile.block_n) // tile.steps)): latency
        for tile, latency in (INTEGER if packing.decoder == INT4 else FP4).items()
    }


def most_steps(packing: Packing, tokens: int, rows: int) -> int:
    """That fit in shared memory. Small groups' scales take more of it."""
    return int(_PIPELINE_BYTES / (PACKED_COLUMNS * (2 * tokens + rows * packing.bytes_per_weight)))
