"""Draws one token for each row."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel
from surefoot.sampling.kernels.arguments import Constants, Logits, Output, PerRow, Scratch
from surefoot.sampling.kernels.blocks import Mark, keeps, load_clamped, load_parameter, load_temperature, weigh
from surefoot.sampling.kernels.filters import apply_min_p_and_top_k
from surefoot.sampling.kernels.row import Row, best_token, first_where, load_block, masses_within, open_row, value_at

_STREAM = tl.constexpr(0)  # the Philox counter's last word; any other use of a seed takes another value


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
    seed, position = load_parameter(seeds, index), load_parameter(positions, index)
    row = open_row(logits, scratch, index, heat.value, C)
    if row.top == -INF:
        token = -1
    elif heat.is_greedy:
        token = best_token(row, C)
    else:
        mark, masses = apply_min_p_and_top_k(row, min_p, top_k, index, C)
        token = _draw_with_top_p(row, mark, masses, p, seed, position, C)
    tl.store(out.base + index * out.stride, token)


@triton.jit
def _draw_with_top_p(
    row: Row, mark: Mark, masses: tl.tensor, p: tl.tensor, seed: tl.tensor, position: tl.tensor, C: Constants
) -> tl.tensor:
    """Top-p by rejection, which never has to find the cut: a draw stands if the mass ranked ahead of it is below p.

    Otherwise the kept tokens all lie ahead of it, and the next draw is among those alone. That halves the mass on
    average, so about 1 + ln(1 / p) draws are needed.
    """
    limit = tl.where(p < 1, p * tl.sum(masses), INF)
    attempt, token, rejected = 0, 0, True
    while rejected:
        drawn = _draw_within(row, mark, masses, _uniform_pair(seed, position, attempt), C)
        attempt, token = attempt + 1, drawn.token
        # Only blocks that reach the drawn logit can hold mass ahead of it. Most draws are settled by that bound.
        bound = tl.sum(tl.where(row.maxima >= drawn.logit, masses, 0.0)) - weigh(drawn.logit, row.top, row.temperature)
        rejected = bound >= limit
        if rejected:
            mark = Mark(drawn.logit, drawn.token - 1)
            masses = masses_within(row, mark, C)
            ahead = tl.sum(masses)
            rejected = (ahead >= limit) & (ahead > 0)
    return token


@triton.jit
def _draw_within(row: Row, mark: Mark, masses: tl.tensor, uniforms: tl.tuple, C: Constants) -> Mark:
    """A block by its mass, then a token in it by its weight."""
    block = _pick(masses, uniforms[0])
    tokens, logits = load_block(row, block, C)
    place = _pick(tl.where(keeps(mark, logits, tokens), weigh(logits, row.top, row.temperature), 0.0), uniforms[1])
    return Mark(value_at(logits, place), block * C.BLOCK + place)


@triton.jit
def _pick(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """An index with probability proportional to its weight. However the sums round, never one of no weight."""
    reached = tl.where(weights > 0, tl.cumsum(weights, 0), -1.0)
    return first_where(reached >= uniform * tl.max(reached)) % weights.shape[0]


@triton.jit
def _uniform_pair(seed: tl.tensor, position: tl.tensor, attempt: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two numbers in (0, 1] that depend on these arguments alone."""
    first, second, _, _ = tl.philox(seed, position.to(tl.int32), (position >> 32).to(tl.int32), attempt, _STREAM)
    return (first.to(tl.float32) + 0.5) * 2.0**-32, (second.to(tl.float32) + 0.5) * 2.0**-32
