"""The tiles of the Hopper product."""

from collections.abc import Sequence
from typing import NamedTuple

from surefoot.ops.linear.backends.hopper_tiles import launch_registers, most_steps
from surefoot.ops.linear.kernels.arguments import INT4
from surefoot.ops.linear.kernels.hopper.arguments import MMA_ROWS
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.moe.kernels.hopper.arguments import LOADER_REGISTERS


class HopperTile(NamedTuple):
    """`HopperConstants` says what each field means."""

    chunks: tuple[int, ...]
    consumers: int
    steps: int
    stages: int
    registers: int
    in_flight: int = 1
    records: int = 8
    gatherer_registers: int = 56
    warp_mma: bool = False

    @property
    def capacity(self) -> int:
        return sum(self.chunks)

    @property
    def block_n(self) -> int:
        return self.consumers * MMA_ROWS

    @property
    def mean_registers(self) -> int:
        groups = [self.registers] * self.consumers + [self.gatherer_registers, LOADER_REGISTERS]
        return launch_registers(groups)


_T = HopperTile
DENSE = (
    _T((16,), 1, 4, 5, 96),
    _T((32, 32), 2, 2, 4, 120),
    _T((128, 32), 2, 1, 6, 200, records=4, gatherer_registers=72),
    _T((128, 128, 32), 2, 1, 4, 200, records=4, gatherer_registers=72),
)
FP8 = (
    _T((16,), 1, 4, 5, 112, 4),
    _T((16,), 2, 2, 5, 112, 2),
    _T((32, 32), 2, 2, 4, 168, 2),
    _T((64, 64), 2, 1, 6, 200, 2, records=4, gatherer_registers=72),
    _T((128, 32), 2, 1, 5, 200, records=4, gatherer_registers=72),
)
WIDENED = (
    _T((16,), 2, 2, 5, 168, 2),
    _T((64,), 2, 1, 6, 168),
    _T((128,), 2, 1, 4, 200, records=4, gatherer_registers=72),
)
INTEGER = (
    _T((8, 8), 1, 4, 5, 168, warp_mma=True),
    _T((8, 8), 2, 2, 7, 96, warp_mma=True),
    _T((8, 8), 4, 1, 8, 96, warp_mma=True),
    _T((32,), 2, 2, 5, 120),
    _T((32, 32), 2, 1, 7, 152),
    _T((64, 64), 2, 1, 5, 200, records=4, gatherer_registers=72),
)
FP4 = (*INTEGER, _T((128, 32), 2, 1, 4, 200, records=4, gatherer_registers=72))


def tiles_for(projection: LinearSpec) -> Sequence[HopperTile]:
    if packing := projection.packed:
        return [
            tile._replace(stages=min(tile.stages, most_steps(packing, tile.capacity, tile.block_n) // tile.steps))
            for tile in (INTEGER if packing.decoder == INT4 else FP4)
        ]
    return FP8 if projection.fp8_inputs else WIDENED if projection.is_fp8 else DENSE
