"""The tiles of the Hopper kernel."""

from typing import NamedTuple

from surefoot.devices import Gpu
from surefoot.ops.linear.backends.plans import Plan
from surefoot.ops.linear.kernels.hopper.arguments import LOADER_REGISTERS, MMA_ROWS, QUANTIZER_REGISTERS
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.variant import round_up


class HopperTile(NamedTuple):
    block_m: int
    block_n: int
    consumers: int
    steps: int
    stages: int
    registers: int  # of a consumer's thread
    in_flight: int = 1
    store_stages: int = 0  # none where the weight is the first operand
    quantizes: bool = False
    paced: bool = True
    cluster: int = 1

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

    def stage_columns(self, spec: LinearSpec) -> int:
        return self.steps * step_columns(spec)


def step_columns(spec: LinearSpec) -> int:
    return 128 // spec.weight_dtype.itemsize


T = HopperTile
DENSE = (T(16, 64, 1, 2, 5, 88), T(64, 64, 1, 2, 3, 120), T(128, 128, 2, 1, 6, 232), T(128, 256, 2, 1, 4, 232, 1, 2))
FP8 = (
    T(8, 64, 1, 4, 3, 88, 4, 0, True),
    T(16, 64, 1, 2, 5, 88, 2),
    T(64, 64, 1, 2, 3, 168, 2),
    T(128, 128, 2, 1, 6, 232),
    T(256, 128, 2, 1, 3, 232, 1, 4),
)
WIDENED = (T(16, 64, 1, 2, 4, 168, 2), T(64, 64, 1, 1, 4, 168), T(128, 128, 2, 1, 4, 232))


def tiles_for(spec: LinearSpec) -> tuple[HopperTile, ...]:
    return FP8 if spec.fp8_inputs else WIDENED if spec.is_fp8 else DENSE


def fastest_plan(spec: LinearSpec, gpu: Gpu, tokens: int, aligned: bool) -> Plan:
    tiles = [tile for tile in tiles_for(spec) if aligned or tile.swap_ab]
    tile = next((each for each in tiles if tokens <= each.block_m), tiles[-1])
    return Plan(tile, tile.block_n, 1, gpu.sms)
