"""The shortest run of best tokens whose count or mass reaches a target, found exactly.

1. The blocks' maxima are tokens, so where they alone reach the target is a floor under the cut.
2. The tokens above the floor are gathered. If they are too many, passes over the row close in on the cut first.
3. The search ends on that shortlist, in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import Constants
from surefoot.sampling.kernels.crowded import close_in, nth_equal
from surefoot.sampling.kernels.order import Mark, down_to, first_where, lowest, stricter
from surefoot.sampling.kernels.row import Row, narrowed, weight_of
from surefoot.sampling.kernels.search import Bracket, amount_of, narrow
from surefoot.sampling.kernels.shortlist import Shortlist, gather, load_shortlist


class Cut(NamedTuple):
    mark: Mark
    shortlist: Shortlist
    is_whole: tl.tensor  # the shortlist has every token that the mark keeps


@triton.jit
def find_cut(row: Row, floor: Mark, target: tl.tensor, BY_MASS: tl.constexpr, C: Constants) -> Cut:
    """Among the tokens within ``floor``, which must be above -inf. It keeps them all if they fall short."""
    floor, zero = stricter(floor, raise_floor(row, floor.logit, target, BY_MASS, C)), tl.zeros([], tl.float32)
    row, bracket = narrowed(row, floor, C), Bracket(floor.logit, row.top, zero + INF, zero)
    found, crowded, may_fit = tl.full([], C.SHORTLIST + 1, tl.int32), True, (target <= C.SHORTLIST) | BY_MASS
    while crowded:
        if may_fit:
            found = gather(row, down_to(bracket.low), bracket.high, C)
        crowded = found > C.SHORTLIST
        if crowded:
            bracket = close_in(row, bracket, target, BY_MASS, C)
            crowded, may_fit = bracket.low < bracket.high, True

    fits = found <= C.SHORTLIST
    shortlist = load_shortlist(row, tl.where(fits, found, 0), C.SHORTLIST)
    if fits:
        mark = _cut_shortlist(row, shortlist, found, bracket, target, BY_MASS)
    else:
        mark = down_to(bracket.low)
        if bracket.low == bracket.high:
            mark = Mark(bracket.low, nth_equal(row, bracket.low, _ties_needed(row, bracket, target, BY_MASS), C))
    return Cut(stricter(mark, floor), shortlist, fits & (bracket.above == 0))


@triton.jit
def raise_floor(row: Row, floor: tl.tensor, target: tl.tensor, BY_MASS: tl.constexpr, C: Constants) -> Mark:
    """Until the maxima within it pass the target by little."""
    weights = weight_of(row, row.maxima) if BY_MASS else None
    live, mark = row.maxima >= floor, down_to(floor)
    reached, near_enough = amount_of(live, weights), 1.25 * target + (0 if BY_MASS else 2)
    if reached > near_enough:
        bracket = Bracket(lowest(tl.where(live, row.maxima, INF)), row.top, reached, tl.zeros([], tl.float32))
        bracket = narrow(bracket, row.maxima, weights, target, near_enough)
        mark = down_to(bracket.low)
        if not BY_MASS and bracket.reached > near_enough:  # of many equal maxima, the first few are enough
            ties = tl.cumsum((row.maxima == bracket.low).to(tl.int32), 0)
            mark = Mark(bracket.low, (first_where(ties >= target - bracket.above) + 1) * C.BLOCK - 1)
    return mark


@triton.jit
def _cut_shortlist(
    row: Row, shortlist: Shortlist, found: tl.tensor, bracket: Bracket, target: tl.tensor, BY_MASS: tl.constexpr
) -> Mark:
    weights = weight_of(row, shortlist.logits) if BY_MASS else None
    reached = bracket.above + (tl.sum(weights) if BY_MASS else found.to(tl.float32))
    bracket = Bracket(bracket.low, bracket.high, reached, bracket.above)
    bracket = narrow(bracket, shortlist.logits, weights, target, target)

    mark = down_to(bracket.low)
    if bracket.reached > target:  # it falls among equal logits, where the lower ids are the better
        tied, needed = shortlist.logits == bracket.low, _ties_needed(row, bracket, target, BY_MASS)
        zero = tl.zeros([], tl.float32)
        ids = Bracket(zero - row.vocab, zero, amount_of(tied, None), zero)
        ids = narrow(ids, tl.where(tied, -shortlist.tokens.to(tl.float32), -INF), None, needed, needed)
        mark = Mark(bracket.low, (-ids.low).to(tl.int32))
    return mark


@triton.jit
def _ties_needed(row: Row, closed: Bracket, target: tl.tensor, BY_MASS: tl.constexpr) -> tl.tensor:
    needed = target - closed.above
    if BY_MASS:
        needed = tl.ceil(needed / weight_of(row, closed.low))
    return tl.minimum(tl.maximum(needed, 1.0), 2.0**30)
