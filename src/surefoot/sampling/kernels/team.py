"""The programs that serve one row together, as a cluster of SMs.

One SM takes about 15 µs to pass over a row of 150,000 logits. So the members of a team share out the chunks of each
pass, and meet to read each other's results. All else they compute alike, each for itself. What a block contributes does
not depend on who reads it, so the size of the team never changes a result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.sampling.kernels.arguments import Constants

_BARRIER = tl.constexpr("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned; mov.u32 $0, 0;")


class Team(NamedTuple):
    rank: tl.tensor
    size: tl.tensor


@triton.jit
def alone() -> Team:
    return Team(tl.zeros([], tl.int32), tl.full([], 1, tl.int32))


@triton.jit
def meet(team: Team, C: Constants) -> None:
    """What any thread of the team did before this, all see after it."""
    tl.debug_barrier()
    if C.CLUSTERS and team.size > 1:
        tl.inline_asm_elementwise(_BARRIER, "=r,~{memory}", [], tl.int32, False, 1)
