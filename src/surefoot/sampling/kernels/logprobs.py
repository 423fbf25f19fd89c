"""Log-probabilities and ranks: `summarise_and_count` reads the logits once, and `report` finishes each row."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel
from surefoot.sampling.kernels.arguments import MOST_ALTERNATIVES, Constants, Logits, PerRow, Reports, Scratch
from surefoot.sampling.kernels.blocks import Mark, ahead_of, keeps, load_logits, load_parameter, sum_by_block
from surefoot.sampling.kernels.filters import LOWEST, top_k_mark
from surefoot.sampling.kernels.row import Row, list_blocks, load_chunk, open_row
from surefoot.sampling.kernels.summarise import find_share, store_by_block, summarise_share

_MOST = tl.constexpr(MOST_ALTERNATIVES)


@triton.jit
def summarise_and_count(logits: Logits, tokens: PerRow, scratch: Scratch, C: Constants) -> None:
    """`summarise` at temperature 1, and listed[b] = how many tokens of block b rank ahead of the row's chosen one.

    Grid: every CHUNK blocks of every row.
    """
    follow_previous_kernel(C.PDL)
    share = find_share(logits.vocab, C)
    chosen = _load_chosen(logits, tokens, share.row)
    chunk = summarise_share(logits, 1.0, scratch, share, C)
    ahead = keeps(ahead_of(chosen), chunk.logits, chunk.tokens)
    store_by_block(scratch.listed, sum_by_block(ahead.to(tl.int32), C), share, C)


@triton.jit
def report(logits: Logits, tokens: PerRow, scratch: Scratch, out: Reports, C: Constants) -> None:
    """log_softmax(logits) at the chosen token and at the ``top`` best, and the chosen token's rank.

    Grid: one program per row.
    """
    follow_previous_kernel(C.PDL)
    index = tl.program_id(0).to(tl.int64)
    chosen, row = _load_chosen(logits, tokens, index), open_row(logits, scratch, index, 1.0, C)
    blocks = tl.arange(0, C.BLOCKS)
    ahead = tl.sum(tl.load(row.listed + blocks, mask=blocks * C.BLOCK < row.vocab, other=0))
    log_total = tl.log(tl.sum(row.masses))
    tl.store(out.chosen + index, _log_probability(row, chosen.logit, log_total))
    tl.store(out.ranks + index, tl.where(chosen.token >= 0, ahead + 1, 0))

    if out.top > 0:
        ids, values = out.top_ids + index * out.top, out.top_logprobs + index * out.top
        found = _gather_best(row, ids, values, out.top, C)
        if found < out.top:
            _gather_masked(row, ids, values, found, out.top)
        best, places = _order(ids, values, out.top)
        given = tl.arange(0, _MOST) < out.top
        tl.store(ids + places, best.token, mask=given)
        tl.store(values + places, _log_probability(row, best.logit, log_total), mask=given)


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
def _gather_best(row: Row, ids: tl.tensor, values: tl.tensor, count: tl.tensor, C: Constants) -> tl.tensor:
    """Write the ``count`` best tokens above -inf and their logits, in any order. Returns how many there are."""
    mark = top_k_mark(row, tl.full([], LOWEST, tl.float32), count, C)
    listed, found = list_blocks(row, mark.logit, C), 0
    for first in range(0, listed, C.CHUNK):
        chunk = load_chunk(row, first, listed, C)
        kept = keeps(mark, chunk.logits, chunk.tokens).to(tl.int32)
        by_column = tl.sum(kept, 0)
        places = found + (tl.cumsum(by_column, 0) - by_column)[None, :] + tl.cumsum(kept, 0) - 1
        tl.store(ids + places, chunk.tokens, mask=(kept > 0) & (places < count))
        tl.store(values + places, chunk.logits, mask=(kept > 0) & (places < count))
        found += tl.sum(by_column)
    return found


@triton.jit
def _gather_masked(row: Row, ids: tl.tensor, values: tl.tensor, found: tl.tensor, count: tl.tensor) -> None:
    """Fill up with the lowest ids at -inf. Only ``found`` tokens are above it, so the first ``count`` hold enough."""
    tokens = tl.arange(0, _MOST)
    masked = load_logits(row.logits, tokens, tokens < count) == -INF
    places = found + tl.cumsum(masked.to(tl.int32), 0) - 1
    tl.store(ids + places, tokens, mask=masked & (places < count))
    tl.store(values + places, -INF, mask=masked & (places < count))


@triton.jit
def _order(ids: tl.tensor, values: tl.tensor, count: tl.tensor) -> tuple[Mark, tl.tensor]:
    """The gathered tokens, and the place of each: how many of the others rank ahead of it."""
    tl.debug_barrier()
    entries = tl.arange(0, _MOST)
    best = Mark(tl.load(values + entries, mask=entries < count), tl.load(ids + entries, mask=entries < count))
    places = tl.zeros([_MOST], tl.int32)
    for other in range(count):
        places += keeps(ahead_of(best), tl.load(values + other), tl.load(ids + other)).to(tl.int32)
    tl.debug_barrier()  # they are about to be overwritten
    return best, places
