"""Where min-p, top-k and top-p cut a row."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import Constants
from surefoot.sampling.kernels.cut import find_cut
from surefoot.sampling.kernels.order import LAST_TOKEN, LOWEST, Mark, down_to, next_float
from surefoot.sampling.kernels.parameters import Filters
from surefoot.sampling.kernels.row import Row, masses_within, weight_of
from surefoot.sampling.kernels.search import amount_of

_MARGIN = tl.constexpr(1.0001)  # above the rounding of a block's mass


@triton.jit
def last_kept(row: Row, filters: Filters, C: Constants) -> Mark:
    mark = down_to(min_p_floor(row, filters.min_p))
    if filters.k > 0:
        mark = find_cut(row, mark, filters.k, False, C).mark
    if filters.p < 1:
        mark = find_cut(row, mark, top_p_limit(filters.p, masses_left(row, mark, C)), True, C).mark
    return mark


@triton.jit
def surely_kept(row: Row, drawn: Mark, floor: tl.tensor, filters: Filters, C: Constants) -> tl.tensor:
    """Whether the summaries prove that a token stays. On a peaked row they do for most draws."""
    peaks, weight, rivals = weight_of(row, row.maxima), weight_of(row, drawn.logit), row.maxima >= drawn.logit
    kept = drawn.logit >= floor
    if filters.k > 0:  # past a block's best, each token that is as good takes `weight` or more of its mass
        as_good = 1 + tl.minimum((row.masses * _MARGIN - peaks) * (1 / weight), C.BLOCK).to(tl.int32)
        kept &= tl.sum(tl.where(rivals, as_good, 0)) <= filters.k
    if filters.p < 1:  # at most k tokens can hold more than a k-th of the mass each, so all such are in the top k
        heavy = tl.where(filters.k > 0, peaks * filters.k > tl.sum(row.masses), True) & (row.maxima >= floor)
        kept &= amount_of(rivals, row.masses) - weight < top_p_limit(filters.p, tl.where(heavy, peaks, 0.0))
    return kept


@triton.jit
def min_p_floor(row: Row, min_p: tl.tensor) -> tl.tensor:
    floor = tl.full([], LOWEST, tl.float32)
    if min_p > 0:
        margin = row.temperature * tl.log(min_p)
        floor = row.top + margin
        # Among large logits the sum can round down onto one that is out of the margin. The next float up is not.
        floor = tl.where(floor - row.top < margin, next_float(floor, 1), floor)
    return tl.where(row.top == INF, INF, tl.where(floor > LOWEST, floor, LOWEST))


@triton.jit
def masses_left(row: Row, mark: Mark, C: Constants) -> tl.tensor:
    """Each block's mass within ``mark``. The summaries have it if that keeps every token."""
    masses = row.masses
    if (mark.logit > LOWEST) | (mark.token < LAST_TOKEN):
        masses = masses_within(row, mark, C)
    return masses


@triton.jit
def top_p_limit(p: tl.tensor, masses: tl.tensor) -> tl.tensor:
    """A token stays if the mass ahead of it is below this. The best weighs 1, so a half keeps it and no other."""
    return tl.maximum(p * tl.sum(masses), 0.5)
