"""The plans that tuning found fastest, one for each band of token counts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from surefoot.ops.linear.backends.plans import Plan
from surefoot.runtime.backends import Measured


class Band(NamedTuple):
    least: int
    most: int

    def describe(self) -> str:
        return f"{self.least} to {self.most} tokens"


#: Above them there are tiles enough to fill a GPU, and little to choose.
BANDS = Band(1, 8), Band(9, 16), Band(17, 64), Band(65, 128), Band(129, 256)

Winners = Mapping[Band, Measured]


def name_of(plan: Plan) -> str:
    """As a table stores it. A tile is a named tuple."""
    tile: Any = plan.tile
    return f"tile={'/'.join(str(int(field)) for field in tile)}, rows={plan.rows}, splits={plan.splits}"


def fastest(plans: Sequence[Plan], tokens: int, winners: Winners) -> Plan:
    """The band's winner if it is among the candidates for this count, else the first."""
    names = [found.winner for band, found in winners.items() if band.least <= tokens <= band.most]
    return next((plan for plan in plans if name_of(plan) in names), plans[0]) if names else plans[0]
