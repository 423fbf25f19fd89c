"""The plans that tuning found fastest, one for each band of token counts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

from surefoot.devices import Gpu
from surefoot.ops.linear.backends.variants import rounds_inputs
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.backends import Measured


class Named(Protocol):
    @property
    def name(self) -> str:
        """As a table stores it."""


Plan = TypeVar("Plan", bound=Named)


class Band(NamedTuple):
    least: int
    most: int

    def describe(self) -> str:
        return f"{self.least} to {self.most} tokens"


#: Above them there are tiles enough to fill a GPU, and little to choose.
BANDS = Band(1, 8), Band(9, 16), Band(17, 64), Band(65, 128), Band(129, 256)

Winners = Mapping[Band, Measured]


def fastest(plans: Sequence[Plan], tokens: int, winners: Winners) -> Plan:
    """The band's winner if it is among the candidates for this count, else the first."""
    names = [found.winner for band, found in winners.items() if band.least <= tokens <= band.most]
    return next((plan for plan in plans if plan.name in names), plans[0]) if names else plans[0]


def describe_plans(
    at: Callable[[int], str], max_tokens: int, winners: Winners, spec: LinearSpec, gpu: Gpu
) -> list[str]:
    """At powers of two. Between them the plan may differ."""
    lines = []
    for how, run in groupby(dict.fromkeys(min(1 << power, max_tokens) for power in range(25)), at):
        first, *others = run
        span = f"{first:,} to {others[-1]:,} tokens" if others else f"{first:,} token{'s' * (first > 1)}"
        lines.append(f"at {span}: {how}")
    lines += (f"{band.describe()} are tuned: {found.evidence}" for band, found in winners.items())
    if spec.fp8_inputs and not rounds_inputs(spec, gpu):
        lines.append(f"x is not rounded, since {gpu.name} cannot multiply e4m3")
    return lines
