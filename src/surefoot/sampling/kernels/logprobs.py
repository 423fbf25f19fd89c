"""Log-probabilities and ranks: `summarise_and_count` reads the logits once, and `report` finishes each row."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel
from surefoot.sampling.kernels.arguments import MOST_ALTERNATIVES, Constants, Logits, PerRow, Reports, Scratch
from surefoot.sampling.kernels.blocks import load_logits, store_by_block, sum_by_block, within
from surefoot.sampling.kernels.cut import find_cut
from surefoot.sampling.kernels.order import LOWEST, Mark, ahead_of, down_to, keeps
from surefoot.sampling.kernels.parameters import load_parameter
from surefoot.sampling.kernels.row import Row, open_row, place_of
from surefoot.sampling.kernels.shortlist import Shortlist, gather, load_shortlist
from surefoot.sampling.kernels.summarise import find_share, load_share, store_summaries
from surefoot.sampling.kernels.team import alone

_MOST = tl.constexpr(MOST_ALTERNATIVES)


@triton.jit
def summarise_and_count(logits: Logits, tokens: PerRow, scratch: Scratch, C: Constants) -> None:
    """`summarise` at temperature 1, and listed[b] = how many tokens of block b rank ahead of the row's chosen one.

    Grid: every CHUNK blocks of every row.
    """
    follow_previous_kernel(C.PDL)
    share = find_share(logits.vocab, C)
    chosen, chunk = _load_chosen(logits, tokens, share.row), load_share(logits, share, C)
    store_summaries(scratch, share, chunk, 1.0, C)
    ahead = sum_by_block(within(ahead_of(chosen), chunk).to(tl.int32), C)
    store_by_block(scratch.listed + share.row * C.BLOCKS, chunk, ahead, C)


@triton.jit
def report(logits: Logits, tokens: PerRow, scratch: Scratch, out: Reports, C: Constants) -> None:
    """log_softmax(logits) at the chosen token and at the ``top`` best, and the chosen token's rank.

    Grid: one program per row.
    """
    follow_previous_kernel(C.PDL)
    index = tl.program_id(0).to(tl.int64)
    chosen, row = _load_chosen(logits, tokens, index), open_row(logits, scratch, index, 1.0, alone(), C)
    blocks = tl.arange(0, C.BLOCKS)
    ahead = tl.sum(tl.load(row.listed + blocks, mask=blocks * C.BLOCK < row.vocab, other=0))
    log_total = tl.log(tl.sum(row.masses))
    tl.store(out.chosen + index, _log_probability(row, chosen.logit, log_total))
    tl.store(out.ranks + index, tl.where(chosen.token >= 0, ahead + 1, 0))

    if out.top > 0:
        best = _best_tokens(row, out.top, C)
        places, given = index * out.top + _order(row, best, out.top), tl.arange(0, _MOST) < out.top
        tl.store(out.top_ids + places, best.tokens, mask=given)
        tl.store(out.top_logprobs + places, _log_probability(row, best.logits, log_total), mask=given)


@triton.jit
def _load_chosen(logits: Logits, tokens: PerRow, row: tl.tensor) -> Mark:
    """An id outside the vocabulary becomes -1, with a logit of -inf."""
    token = load_parameter(tokens, row)
    token = tl.where((token >= 0) & (token < logits.vocab), token, -1).to(tl.int32)
    return Mark(load_logits(logits.base + row * logits.row_stride, token, token >= 0), token)


@triton.jit
def _log_probability(row: Row, logits: tl.tensor, log_total: tl.tensor) -> tl.tensor:
    return tl.where(logits > -INF, tl.where(logits == row.top, 0.0, logits - row.top) - log_total, -INF)


@triton.jit
def _best_tokens(row: Row, count: tl.tensor, C: Constants) -> Shortlist:
    mark = find_cut(row, down_to(tl.full([], LOWEST, tl.float32)), count.to(tl.float32), False, C).mark
    found = gather(row, mark, INF, C)
    if found < count:  # fill up with the lowest ids at -inf; with so few above it, the first `count` hold enough
        tokens = tl.arange(0, _MOST)
        masked = load_logits(row.logits, tokens, tokens < count) == -INF
        places = found + tl.cumsum(masked.to(tl.int32), 0) - 1
        tl.store(row.shortlist + places, tokens, mask=masked & (places < count))
    return load_shortlist(row, count, _MOST)


@triton.jit
def _order(row: Row, best: Shortlist, count: tl.tensor) -> tl.tensor:
    """The place of each: how many of the others rank ahead of it."""
    places, ahead = tl.zeros([_MOST], tl.int32), ahead_of(Mark(best.logits, best.tokens))
    for entry in range(count):
        other = place_of(row, tl.load(row.shortlist + entry))
        places += keeps(ahead, other.logit, other.token).to(tl.int32)
    return places
