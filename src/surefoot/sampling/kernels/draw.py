"""Draws one token for each row."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel
from surefoot.sampling.kernels.arguments import Constants, Logits, Output, PerRow, Scratch
from surefoot.sampling.kernels.blocks import Mark, ahead_of, load_clamped, load_parameter, load_temperature, weigh
from surefoot.sampling.kernels.dice import SAMPLING, Dice, pick, roll
from surefoot.sampling.kernels.filters import apply_min_p_and_top_k
from surefoot.sampling.kernels.row import Row, best_token, load_block, masses_within, open_row, value_at, weigh_within


@triton.jit
def draw(
    logits: Logits,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    seeds: PerRow,
    positions: PerRow,
    scratch: Scratch,
    out: Output,
    C: Constants,
) -> None:
    """out ~ softmax(logits / temperature) over the tokens that the filters keep; -1 if there are none.

    Grid: one program per row.
    """
    follow_previous_kernel(C.PDL)
    index = tl.program_id(0).to(tl.int64)
    heat, p = load_temperature(temperature, index), load_clamped(top_p, index, 1.0, 1.0)
    dice = Dice(load_parameter(seeds, index), load_parameter(positions, index), SAMPLING)
    row = open_row(logits, scratch, index, heat.value, C)
    if row.top == -INF:
        token = -1
    elif heat.is_greedy:
        token = best_token(row, C)
    else:
        mark, masses = apply_min_p_and_top_k(row, min_p, top_k, index, C)
        token = draw_with_top_p(row, mark, masses, p, dice, C)
    tl.store(out.base + index * out.stride, token)


@triton.jit
def draw_with_top_p(row: Row, mark: Mark, masses: tl.tensor, p: tl.tensor, dice: Dice, C: Constants) -> tl.tensor:
    """Top-p by rejection, which never has to find the cut: a draw stands if the mass ranked ahead of it is below p.

    Otherwise the kept tokens all lie ahead of it, and the next draw is among those alone. That halves the mass on
    average, so about 1 + ln(1 / p) draws are needed.
    """
    limit = tl.where(p < 1, p * tl.sum(masses), INF)
    attempt, token, rejected = 0, 0, True
    while rejected:
        drawn = _draw_within(row, mark, masses, roll(dice, attempt), C)
        attempt, token = attempt + 1, drawn.token
        # Only blocks that reach the drawn logit can hold mass ahead of it. Most draws are settled by that bound.
        bound = tl.sum(tl.where(row.maxima >= drawn.logit, masses, 0.0)) - weigh(drawn.logit, row.top, row.temperature)
        rejected = bound >= limit
        if rejected:
            mark = ahead_of(drawn)
            masses = masses_within(row, mark, C)
            ahead = tl.sum(masses)
            rejected = (ahead >= limit) & (ahead > 0)
    return token


@triton.jit
def _draw_within(row: Row, mark: Mark, masses: tl.tensor, uniforms: tl.tuple, C: Constants) -> Mark:
    """A block by its mass, then a token in it by its weight."""
    block = pick(masses, uniforms[0])
    chunk = load_block(row, block, C)
    place = pick(weigh_within(row, mark, chunk), uniforms[1])
    return Mark(value_at(chunk.logits, place), block * C.BLOCK + place)
