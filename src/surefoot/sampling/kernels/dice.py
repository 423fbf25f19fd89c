"""Random numbers that depend on a seed and a position alone, and weighted choices made with them."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.sampling.kernels.order import first_where

# Each use of a seed has a stream of its own.
SAMPLING, VERIFYING = tl.constexpr(0), tl.constexpr(1)


class Dice(NamedTuple):
    seed: tl.tensor
    position: tl.tensor
    stream: tl.constexpr


@triton.jit
def roll(dice: Dice, attempt: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two numbers in (0, 1]."""
    low, high = dice.position.to(tl.int32), (dice.position >> 32).to(tl.int32)
    first, second, _, _ = tl.philox(dice.seed, low, high, attempt, dice.stream)
    return (first.to(tl.float32) + 0.5) * 2.0**-32, (second.to(tl.float32) + 0.5) * 2.0**-32


@triton.jit
def pick(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """An index with probability proportional to its weight. However the sums round, never one of no weight."""
    reached = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    total = tl.max(reached.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)  # integers reduce sooner
    return first_where(reached >= uniform * total) % weights.shape[0]
