"""The tiles of the Hopper kernel, and the figures from which `hopper_plans` estimates their times.

The figures are set by hand, from times of the standard cases on an H100 SXM. `bench.calibrate` fits them.
"""

from collections.abc import Mapping
from typing import NamedTuple

from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.linear.kernels.hopper.arguments import LOADER_REGISTERS, MMA_ROWS, QUANTIZER_REGISTERS, ROW_FRACTIONS
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import round_up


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
    paced: bool = True  # from 128 tokens or rows on, its barriers cost more than it gains
    cluster: int = 1
    prefetched: int = 4

    @property
    def swap_ab(self) -> bool:
        return not self.store_stages

    @property
    def box_m(self) -> int:
        return self.block_m if self.swap_ab else MMA_ROWS

    @property
    def waves(self) -> int:
        return (self.block_n if self.swap_ab else self.block_m) // MMA_ROWS // self.consumers

    @property
    def mean_registers(self) -> int:
        """What each thread is launched with, before the warpgroups trade."""
        groups = [self.registers] * self.consumers + [QUANTIZER_REGISTERS] * self.quantizes + [LOADER_REGISTERS]
        return round_up(-(-sum(groups) // len(groups)), 8)

    def heights(self, spec: LinearSpec) -> list[int]:
        """What `Plan.rows` may be. A tile must lie within one row of blocks."""
        every = range(self.block_n, 0, -self.block_n // ROW_FRACTIONS) if self.swap_ab else [self.block_n]
        return [rows for rows in every if not spec.block_scales or SCALE_BLOCK % rows == 0]

    def stage_columns(self, spec: LinearSpec) -> int:
        return self.steps * step_columns(spec)


def step_columns(spec: LinearSpec) -> int:
    return 128 // spec.weight_dtype.itemsize


class Pace(NamedTuple):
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
    combine_call: float  # microseconds


RATES = Rates(memory=3.1e6, l2=1.5e7, sm=2e5, quantize=2.5e6, scan=6e4, combine=4e6, combine_call=1.2)

# By tokens. A tile with the weight first can be lowered until its items just fill the SMs. Block scales allow few such
# heights, so fp8 has more tiles.
_T = HopperTile
DENSE = {
    _T(16, 64, 1, 4, 5, 88, prefetched=8): Pace(2.0, 0.3, 0.08),
    _T(64, 64, 1, 4, 3, 120): Pace(2.0, 0.5, 0.16),
    _T(64, 32, 1, 4, 4, 88, 1, 1): Pace(2.0, 0.4, 0.12),
    _T(64, 128, 1, 2, 4, 200, 1, 2, paced=False): Pace(2.0, 0.6, 0.26),
    _T(128, 64, 2, 2, 4, 120, 1, 1, paced=False): Pace(2.0, 0.6, 0.26),
    _T(128, 128, 2, 1, 6, 232, paced=False): Pace(2.0, 1.0, 0.37),
    _T(128, 256, 2, 1, 4, 232, 1, 2, paced=False): Pace(2.0, 1.4, 0.66),
}
FP8 = {
    _T(8, 64, 1, 4, 5, 104, 4, quantizes=True): Pace(4.0, 0.3, 0.1),  # not timed yet, so only tuning chooses it
    _T(16, 64, 1, 4, 5, 104, 4): Pace(3.0, 0.3, 0.09),
    _T(64, 64, 1, 2, 6, 168, 2): Pace(3.0, 0.6, 0.2),
    _T(64, 64, 1, 2, 6, 168, 2, 1): Pace(3.0, 0.5, 0.19),
    _T(64, 32, 1, 4, 4, 136, 4, 1): Pace(3.0, 0.4, 0.13),
    _T(64, 128, 1, 2, 4, 232, 2, 2, paced=False): Pace(3.0, 0.6, 0.31),
    _T(128, 64, 2, 2, 4, 168, 2, 1, paced=False): Pace(3.0, 0.6, 0.3),
    _T(128, 128, 2, 2, 3, 232, 2, 1, paced=False): Pace(3.0, 0.9, 0.44),
    _T(128, 128, 2, 1, 6, 232, paced=False): Pace(3.0, 1.2, 0.55),
    _T(256, 128, 2, 1, 3, 232, 1, 4, paced=False): Pace(3.0, 1.4, 0.83),
}
WIDENED = {
    _T(16, 64, 1, 2, 8, 168, 2): Pace(2.0, 0.3, 0.16),
    _T(64, 64, 1, 2, 4, 232, 2): Pace(2.0, 0.5, 0.26),
    _T(128, 128, 2, 1, 4, 232, paced=False): Pace(2.0, 1.2, 0.9),
}


def tiles_for(spec: LinearSpec) -> Mapping[HopperTile, Pace]:
    return FP8 if spec.fp8_inputs else WIDENED if spec.is_fp8 else DENSE
