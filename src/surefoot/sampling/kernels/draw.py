"""Draws one token for each row."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, admit_next_kernel, wait_for_previous_kernel
from surefoot.sampling.kernels.arguments import SMALL_K, Constants, Logits, Output, PerRow, Scratch
from surefoot.sampling.kernels.cut import find_cut
from surefoot.sampling.kernels.dice import SAMPLING, Dice, roll
from surefoot.sampling.kernels.filters import min_p_floor, surely_kept
from surefoot.sampling.kernels.order import LOWEST, down_to
from surefoot.sampling.kernels.parameters import Filters, load_filters, load_parameter, load_seed, load_temperature
from surefoot.sampling.kernels.rejection import draw_within, settle_in_row, settle_in_shortlist
from surefoot.sampling.kernels.row import Row, best_token, open_row, place_of
from surefoot.sampling.kernels.team import Team

_SMALL_K = tl.constexpr(SMALL_K)


@triton.jit
def draw(
    logits: Logits,
    scratch: Scratch,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    seeds: PerRow,
    positions: PerRow,
    out: Output,
    C: Constants,
) -> None:
    """out ~ softmax(logits / temperature) over the tokens that the filters keep; -1 if there are none.

    Grid: (rows, members of a team). Members that the row does not need leave at once. The others all find the same
    token, and the first writes it. It follows `summarise`, so it reads the parameters while that still runs.
    """
    admit_next_kernel(C.PDL)
    index = tl.program_id(0).to(tl.int64)
    heat, filters = load_temperature(temperature, index), load_filters(top_k, top_p, min_p, index, logits.vocab)
    dice = Dice(load_seed(seeds, index), load_parameter(positions, index), SAMPLING)
    team = Team(tl.program_id(1), tl.where(_may_have_team(filters) & ~heat.is_greedy, tl.num_programs(1), 1))
    if team.rank < team.size:
        wait_for_previous_kernel(C.PDL)
        row = open_row(logits, scratch, index, heat.value, team, C)
        if row.top == -INF:
            token = -1
        elif heat.is_greedy:
            token = best_token(row, C)
        else:
            token = draw_token(row, filters, dice, C)
        tl.store(out.base + index * out.stride, token, mask=team.rank == 0)


@triton.jit
def draw_token(row: Row, filters: Filters, dice: Dice, C: Constants) -> tl.tensor:
    """Draws with no regard to the filters, and does more only as far as that token is in doubt."""
    k, p, min_p = filters
    mark = down_to(min_p_floor(row, min_p))
    token = draw_within(row, down_to(tl.full([], LOWEST, tl.float32)), row.masses, roll(dice, 0), C)
    in_doubt = p < 1
    if (k > 0) | (min_p > 0):
        in_doubt = ~surely_kept(row, place_of(row, token), mark.logit, filters, C)
    if in_doubt & (k > 0):
        cut = find_cut(row, mark, k, False, C)
        # A team gathers in no fixed order. A row that may have one draws by block even alone, to draw the same.
        mark, in_doubt = cut.mark, ~cut.is_whole | _may_have_team(filters)
        if ~in_doubt:
            token = settle_in_shortlist(row, token, cut, p, dice)
    if in_doubt:
        token = settle_in_row(row, token, mark, p, dice, C)
    return token


@triton.jit
def _may_have_team(filters: Filters) -> tl.tensor:
    """The rows that are apt to need passes."""
    return tl.where(filters.k > 0, filters.k > _SMALL_K, filters.p < 1)
