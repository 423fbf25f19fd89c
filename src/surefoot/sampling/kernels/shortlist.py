"""The few tokens that can still matter, gathered from their blocks so that they fit in registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import Constants
from surefoot.sampling.kernels.blocks import load_logits
from surefoot.sampling.kernels.order import Mark, keeps
from surefoot.sampling.kernels.row import Row, line_up, list_blocks, load_chunk
from surefoot.sampling.kernels.team import meet


class Shortlist(NamedTuple):
    """The order repeats if one program gathered them. Unused entries are at -inf."""

    tokens: tl.tensor
    logits: tl.tensor


@triton.jit
def gather(row: Row, mark: Mark, ceiling: tl.tensor, C: Constants) -> tl.tensor:
    """Write the tokens within ``mark`` and up to ``ceiling``. Returns their number, or gives up past SHORTLIST."""
    team, listed = row.team, list_blocks(row, mark.logit, C)
    tally = row.totals.to(tl.pointer_type(tl.int32))  # from which a team's members claim places
    if team.size > 1:
        tl.store(tally, 0)
        meet(team, C)
    first, found = team.rank * C.CHUNK, 0
    while (first < listed) & (found <= C.SHORTLIST):
        chunk = load_chunk(row, first, listed, C)
        tokens = chunk.starts + chunk.offsets
        wanted = keeps(mark, tl.where(chunk.logits <= ceiling, chunk.logits, -INF), tokens)
        places, count = line_up(wanted, C)
        if team.size > 1:
            found = tl.atomic_add(tally, count, sem="relaxed")
        if found + count <= C.SHORTLIST:
            tl.store(row.shortlist + found + places, tl.ravel(tokens), mask=tl.ravel(wanted))
        first, found = first + team.size * C.CHUNK, found + count
    if team.size > 1:
        meet(team, C)
        found = tl.load(tally)
    return found


@triton.jit
def load_shortlist(row: Row, found: tl.tensor, SIZE: tl.constexpr) -> Shortlist:
    tl.debug_barrier()
    entries = tl.arange(0, SIZE)
    tokens = tl.load(row.shortlist + entries, mask=entries < found, other=0)
    return Shortlist(tokens, load_logits(row.logits, tokens, entries < found))
