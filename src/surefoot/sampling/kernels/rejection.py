"""Top-p by rejection, which never has to find where it cuts.

A draw stands if the mass ranked ahead of it is below p. Otherwise the kept tokens all lie ahead of it, and the next
draw is among those alone. That halves the mass on average, so about 1 + ln(1 / p) draws are needed.
"""

import triton
import triton.language as tl

from surefoot.sampling.kernels.arguments import Constants
from surefoot.sampling.kernels.cut import Cut, raise_floor
from surefoot.sampling.kernels.dice import Dice, pick, roll
from surefoot.sampling.kernels.filters import masses_left, top_p_limit
from surefoot.sampling.kernels.order import Mark, ahead_of, keeps, next_float
from surefoot.sampling.kernels.row import Row, load_block, masses_within, place_of, weigh_within, weight_of
from surefoot.sampling.kernels.search import amount_of

_REDRAWS = tl.constexpr(2)  # from the same masses, which is quicker than narrowing them if most draws stand


@triton.jit
def draw_within(row: Row, mark: Mark, masses: tl.tensor, uniforms: tl.tuple, C: Constants) -> tl.tensor:
    """A block by its mass, then a token in it by its weight."""
    block = pick(masses, uniforms[0])
    return block * C.BLOCK + pick(weigh_within(row, mark, load_block(row, block, C)), uniforms[1])


@triton.jit
def settle_in_row(row: Row, token: tl.tensor, mark: Mark, p: tl.tensor, dice: Dice, C: Constants) -> tl.tensor:
    """``token`` if ``mark`` and top-p keep it, else a draw from those they do.

    The summaries bound the mass ahead of a draw from both sides, and settle most. The rest take a pass.
    """
    masses = masses_left(row, mark, C)
    limit, attempt, rejected = top_p_limit(p, masses), 0, True
    while rejected:
        attempt, drawn = attempt + 1, place_of(row, token)
        rejected = ~keeps(mark, drawn.logit, token)
        if ~rejected & (p < 1):
            rejected = amount_of(row.maxima >= drawn.logit, masses) - weight_of(row, drawn.logit) >= limit
            if rejected:
                hopeless = amount_of(row.maxima > drawn.logit, weight_of(row, row.maxima)) >= limit
                if ~hopeless | (attempt > _REDRAWS):
                    mark = ahead_of(drawn)
                    if hopeless:
                        mark = raise_floor(row, next_float(drawn.logit, 1), limit, True, C)
                    masses = masses_within(row, mark, C)
                    rejected = hopeless | (tl.sum(masses) >= limit)
        if rejected:
            token = draw_within(row, mark, masses, roll(dice, attempt), C)
    return token


@triton.jit
def settle_in_shortlist(row: Row, token: tl.tensor, cut: Cut, p: tl.tensor, dice: Dice) -> tl.tensor:
    """The same, where the shortlist has all that the cut keeps."""
    tokens, logits = cut.shortlist
    weights = tl.where(keeps(cut.mark, logits, tokens), weight_of(row, logits), 0.0)
    limit, attempt, rejected = top_p_limit(p, weights), 0, True
    while rejected:
        attempt, drawn = attempt + 1, place_of(row, token)
        rejected = ~keeps(cut.mark, drawn.logit, token)
        if ~rejected & (p < 1):
            weights = tl.where(keeps(ahead_of(drawn), logits, tokens), weights, 0.0)
            rejected = tl.sum(weights) >= limit
        if rejected:
            token = tl.load(row.shortlist + pick(weights, roll(dice, attempt)[0]))
    return token
