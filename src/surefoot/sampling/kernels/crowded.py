"""Passes over a row, for when too many tokens lie near a cut for the shortlist to hold them."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import LARGEST_TEAM, Constants
from surefoot.sampling.kernels.blocks import column_owners
from surefoot.sampling.kernels.order import LAST_TOKEN, first_where, highest, lowest
from surefoot.sampling.kernels.row import (
    Row,
    collect_totals,
    list_blocks,
    load_block,
    load_chunk,
    store_totals,
    weight_of,
)
from surefoot.sampling.kernels.search import Bracket, guess, halfway
from surefoot.sampling.kernels.team import meet

_TEAM = tl.constexpr(LARGEST_TEAM)


class Survey(NamedTuple):
    """What a pivot does to a row."""

    amount: tl.tensor  # the count or mass of the logits at or above it
    count: tl.tensor
    least_kept: tl.tensor
    most_dropped: tl.tensor


@triton.jit
def close_in(row: Row, bracket: Bracket, target: tl.tensor, BY_MASS: tl.constexpr, C: Constants) -> Bracket:
    """Until the tokens in the bracket fit the shortlist, or are all equal. Each step is a pass over the row."""
    reached, above, step = row.vocab.to(tl.float32), tl.zeros([], tl.float32), 0  # counts, whatever the target is
    while (bracket.low < bracket.high) & ((reached - above > C.SHORTLIST) | (step == 0)):
        if BY_MASS:
            pivot = halfway(bracket, step)
        else:  # aim a little above the cut until that end is near, and then a little below
            aim = target + tl.where(target - above > C.SHORTLIST // 2, -0.25, 0.25) * C.SHORTLIST
            pivot = guess(Bracket(bracket.low, bracket.high, reached, above), aim, step)
        if step == 0:  # the floor may be far below every logit
            least_maximum = lowest(tl.where(row.maxima >= bracket.low, row.maxima, INF))
            pivot = tl.maximum(pivot, least_maximum)
        if (step == 2) & (bracket.reached == INF):  # nothing has reached the target yet, and perhaps nothing does
            pivot = bracket.low
        survey = _survey(row, pivot, BY_MASS, C)
        if survey.amount >= target:
            bracket, reached = Bracket(survey.least_kept, bracket.high, survey.amount, bracket.above), survey.count
        else:
            bracket, above = Bracket(bracket.low, survey.most_dropped, bracket.reached, survey.amount), survey.count
        step += 1
    return bracket


@triton.jit
def _survey(row: Row, pivot: tl.tensor, BY_MASS: tl.constexpr, C: Constants) -> Survey:
    """One by mass is for a team of one: shared out, its sum would round differently for each size."""
    tl.static_assert(not (BY_MASS and C.CLUSTERS))
    counts = tl.zeros_like(column_owners(C))
    masses = counts.to(tl.float64)  # a long row has hundreds of chunks, and top-p is promised to 1e-5
    least, most = tl.full(counts.shape, INF, tl.float32), tl.full(counts.shape, -INF, tl.float32)
    listed = list_blocks(row, pivot, C)
    for first in range(row.team.rank * C.CHUNK, listed, row.team.size * C.CHUNK):
        logits = load_chunk(row, first, listed, C).logits
        kept = logits >= pivot
        counts += tl.sum(kept.to(tl.int32), 0)
        masses += tl.sum(tl.where(kept, weight_of(row, logits), 0.0), 0)
        least = tl.minimum(least, tl.min(tl.where(kept, logits, INF), 0))
        most = tl.maximum(most, tl.max(tl.where(logits < pivot, logits, -INF), 0))
    most_dropped = tl.maximum(highest(most), highest(tl.where(row.maxima < pivot, row.maxima, -INF)))
    count = tl.sum(counts).to(tl.float32)
    survey = Survey(tl.sum(masses).to(tl.float32) if BY_MASS else count, count, lowest(least), most_dropped)
    if not BY_MASS and row.team.size > 1:
        survey = _pooled(row, survey, C)
    return survey


@triton.jit
def _pooled(row: Row, own: Survey, C: Constants) -> Survey:
    """The team's survey by count."""
    for field in tl.static_range(1, 4):
        tl.store(row.totals + field * _TEAM + row.team.rank, own[field])
    meet(row.team, C)
    at = row.totals + tl.arange(0, _TEAM)
    live = tl.arange(0, _TEAM) < row.team.size
    count = tl.sum(tl.load(at + _TEAM, mask=live, other=0.0))
    least = tl.min(tl.load(at + 2 * _TEAM, mask=live, other=INF))
    return Survey(count, count, least, tl.max(tl.load(at + 3 * _TEAM, mask=live, other=-INF)))


@triton.jit
def nth_equal(row: Row, logit: tl.tensor, n: tl.tensor, C: Constants) -> tl.tensor:
    """The n-th token with this logit, counting from 1, or LAST_TOKEN if there are fewer."""
    listed = list_blocks(row, logit, C)
    for first in range(row.team.rank * C.CHUNK, listed, row.team.size * C.CHUNK):
        chunk = load_chunk(row, first, listed, C)
        store_totals(row, chunk, (chunk.logits == logit).to(tl.float32), C)
    counts = collect_totals(row, logit, C)
    block = first_where(tl.cumsum(counts, 0) >= n)
    token = tl.full([], LAST_TOKEN, tl.int32)
    if block < C.BLOCKS:
        before = tl.sum(tl.where(tl.arange(0, C.BLOCKS) < block, counts, 0.0))
        seen = before + tl.cumsum((load_block(row, block, C).logits == logit).to(tl.float32), 0)
        token = block * C.BLOCK + first_where(seen >= n)
    return token
