"""Where min-p, top-k and top-p cut a row, found exactly by bisecting on the logit."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import Constants, PerRow
from surefoot.sampling.kernels.blocks import LAST_TOKEN, Mark, load_clamped, load_parameter, weigh
from surefoot.sampling.kernels.row import (
    Row,
    count_equal,
    first_where,
    list_blocks,
    load_block,
    load_chunk,
    masses_within,
    value_at,
)

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the lowest finite logit


class Survey(NamedTuple):
    """What a pivot does to some logits."""

    amount: tl.tensor  # the count or mass of those at or above it
    least_kept: tl.tensor
    most_dropped: tl.tensor


class Bracket(NamedTuple):
    """The logit sought lies from ``low`` to ``high``."""

    low: tl.tensor
    high: tl.tensor
    above: tl.tensor  # the count or mass of the logits above `high`, which falls short of the target


@triton.jit
def apply_min_p_and_top_k(
    row: Row, min_p: PerRow, top_k: PerRow, index: tl.tensor, C: Constants
) -> tuple[Mark, tl.tensor]:
    """Their mark, and each block's mass within it."""
    mark = Mark(_min_p_floor(row, load_clamped(min_p, index, 1.0, 0.0)), tl.full([], LAST_TOKEN, tl.int32))
    k = load_parameter(top_k, index)
    limited = (k > 0) & (k < row.vocab)
    if limited:
        mark = top_k_mark(row, mark.logit, k, C)
    masses = row.masses
    if limited | (mark.logit > LOWEST):
        masses = masses_within(row, mark, C)
    return mark, masses


@triton.jit
def top_k_mark(row: Row, floor: tl.tensor, k: tl.tensor, C: Constants) -> Mark:
    """The k best tokens among those from ``floor`` up, which must be above -inf."""
    count = k.to(tl.float32)
    return _find_mark(row, _top_k_floor(row, floor, count), count, False, C)


@triton.jit
def apply_top_p(row: Row, mark: Mark, mass: tl.tensor, C: Constants) -> Mark:
    """Narrow ``mark`` to the tokens that have less than ``mass`` ranked ahead of them, and the best."""
    found = _find_mark(row, mark.logit, mass, True, C)
    return Mark(found.logit, tl.where(found.logit == mark.logit, tl.minimum(found.token, mark.token), found.token))


@triton.jit
def _min_p_floor(row: Row, min_p: tl.tensor) -> tl.tensor:
    margin = row.temperature * tl.log(min_p)
    floor = row.top + margin
    # Among large logits the sum can round down onto one that is out of the margin. The next float up is not.
    bits = floor.to(tl.int32, bitcast=True)
    next_up = (bits + tl.where(bits < 0, -1, 1)).to(tl.float32, bitcast=True)
    floor = tl.where(floor - row.top < margin, next_up, floor)
    return tl.where(row.top == INF, INF, tl.where(floor > LOWEST, floor, LOWEST))


@triton.jit
def _top_k_floor(row: Row, floor: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Raise ``floor`` until little more than k blocks reach it. Their maxima are k tokens, so the top k reach it."""
    bracket = Bracket(floor, row.top, tl.zeros([], tl.float32))
    blocks = tl.sum((row.maxima >= floor).to(tl.float32))
    while (bracket.low < bracket.high) & (blocks > 1.25 * k):
        survey = _survey(row.maxima, 1.0, _pivot(bracket))
        bracket = _narrow(bracket, survey, k)
        blocks = tl.where(survey.amount >= k, survey.amount, blocks)
    return bracket.low


@triton.jit
def _find_mark(row: Row, floor: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr, C: Constants) -> Mark:
    """The shortest run of best tokens whose count or mass reaches ``target``, or all from ``floor`` up if none does."""
    bracket = Bracket(floor, row.top, tl.zeros([], tl.float32))
    listed = list_blocks(row, floor, C)
    exact = tl.zeros([], tl.int1)
    while (bracket.low < bracket.high) & ~exact:
        survey = _survey_listed(row, listed, _pivot(bracket), BY_MASS, C)
        bracket = _narrow(bracket, survey, target)
        if not BY_MASS:
            exact = survey.amount == target
        if listed > C.CHUNK:
            listed = list_blocks(row, bracket.low, C)

    token = tl.full([], LAST_TOKEN, tl.int32)
    if (bracket.low == bracket.high) & ~exact:
        needed = target - bracket.above
        if BY_MASS:
            needed = tl.ceil(needed / weigh(bracket.low, row.top, row.temperature))
        token = _nth_equal(row, bracket.low, tl.minimum(tl.maximum(needed, 1.0), 2.0**30).to(tl.int32), C)
    return Mark(bracket.low, token)


@triton.jit
def _pivot(bracket: Bracket) -> tl.tensor:
    middle = 0.5 * bracket.low + 0.5 * bracket.high
    return tl.where((middle > bracket.low) & (middle < bracket.high), middle, bracket.high)


@triton.jit
def _narrow(bracket: Bracket, survey: Survey, target: tl.tensor) -> Bracket:
    """An end moves past the pivot to a logit that occurs, so each step rules one out and gaps and ties cost nothing."""
    enough = survey.amount >= target
    return Bracket(
        tl.where(enough, survey.least_kept, bracket.low),
        tl.where(enough, bracket.high, survey.most_dropped),
        tl.where(enough, bracket.above, survey.amount),
    )


@triton.jit
def _survey(logits: tl.tensor, weights: tl.tensor, pivot: tl.tensor) -> Survey:
    kept = logits >= pivot
    return Survey(
        tl.sum(tl.where(kept, weights, 0.0)), tl.min(tl.where(kept, logits, INF)), tl.max(tl.where(kept, -INF, logits))
    )


@triton.jit
def _survey_listed(row: Row, listed: tl.tensor, pivot: tl.tensor, BY_MASS: tl.constexpr, C: Constants) -> Survey:
    # Summed in float64: a long row has thousands of chunks, and top-p is promised to 1e-5.
    amount, least, most = tl.zeros([], tl.float64), tl.full([], INF, tl.float32), tl.full([], -INF, tl.float32)
    for first in range(0, listed, C.CHUNK):
        logits = load_chunk(row, first, listed, C).logits
        part = _survey(logits, weigh(logits, row.top, row.temperature) if BY_MASS else 1.0, pivot)
        amount += part.amount
        least, most = tl.minimum(least, part.least_kept), tl.maximum(most, part.most_dropped)
    return Survey(amount.to(tl.float32), least, most)


@triton.jit
def _nth_equal(row: Row, logit: tl.tensor, n: tl.tensor, C: Constants) -> tl.tensor:
    """The n-th token with this logit, counting from 1, or LAST_TOKEN if there are fewer."""
    counts = count_equal(row, logit, C)
    reached = tl.cumsum(counts, 0)
    block = first_where(reached >= n)
    token = tl.full([], LAST_TOKEN, tl.int32)
    if block < C.BLOCKS:
        logits = load_block(row, block, C).logits
        seen = value_at(reached - counts, block) + tl.cumsum((logits == logit).to(tl.int32), 0)
        token = block * C.BLOCK + first_where(seen >= n)
    return token
