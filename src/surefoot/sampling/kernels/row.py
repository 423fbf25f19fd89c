"""One row as its program sees it: the summaries in registers, and passes over the blocks that matter."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import Constants, Logits, Scratch
from surefoot.sampling.kernels.blocks import (
    Chunk,
    column_owners,
    load_blocks,
    load_logits,
    store_by_block,
    sum_by_block,
    weigh,
    within,
)
from surefoot.sampling.kernels.order import Mark, first_where, highest, keeps
from surefoot.sampling.kernels.team import Team, meet


class Row(NamedTuple):
    logits: tl.tensor
    vocab: tl.tensor
    temperature: tl.tensor
    top: tl.tensor  # the highest logit
    maxima: tl.tensor  # [BLOCKS]
    masses: tl.tensor  # [BLOCKS], under `top`
    totals: tl.tensor  # this row's scratch
    listed: tl.tensor
    shortlist: tl.tensor
    team: Team


@triton.jit
def open_row(
    logits: Logits, scratch: Scratch, index: tl.tensor, temperature: tl.tensor, team: Team, C: Constants
) -> Row:
    blocks, start = tl.arange(0, C.BLOCKS), index * C.BLOCKS
    # Loaded whole, and so by wide loads, which leave neighbours in one thread. That shortens every scan.
    maxima = tl.where(blocks * C.BLOCK < logits.vocab, tl.load(scratch.maxima + start + blocks), -INF)
    masses = tl.where(blocks * C.BLOCK < logits.vocab, tl.load(scratch.totals + start + blocks), 0.0)
    top = highest(maxima)
    masses *= weigh(maxima, top, temperature)
    base, shortlist = logits.base + index * logits.row_stride, scratch.shortlist + index * C.SHORTLIST
    totals, listed = scratch.totals + start, scratch.listed + start
    return Row(base, logits.vocab, temperature, top, maxima, masses, totals, listed, shortlist, team)


@triton.jit
def narrowed(row: Row, floor: Mark, C: Constants) -> Row:
    """Passes over it leave out the blocks that lie wholly behind ``floor``."""
    maxima = tl.where(keeps(floor, row.maxima, tl.arange(0, C.BLOCKS) * C.BLOCK), row.maxima, -INF)
    return Row(
        row.logits,
        row.vocab,
        row.temperature,
        row.top,
        maxima,
        row.masses,
        row.totals,
        row.listed,
        row.shortlist,
        row.team,
    )


@triton.jit
def weight_of(row: Row, logits: tl.tensor) -> tl.tensor:
    return weigh(logits, row.top, row.temperature)


@triton.jit
def weigh_within(row: Row, mark: Mark, chunk: Chunk) -> tl.tensor:
    return tl.where(within(mark, chunk), weight_of(row, chunk.logits), 0.0)


@triton.jit
def place_of(row: Row, token: tl.tensor) -> Mark:
    return Mark(load_logits(row.logits, token, True), token)


@triton.jit
def load_block(row: Row, block: tl.tensor, C: Constants) -> Chunk:
    start, offsets = block * C.BLOCK, tl.arange(0, C.BLOCK)
    return Chunk(start, offsets, load_logits(row.logits + start, offsets, offsets < row.vocab - start))


@triton.jit
def best_token(row: Row, C: Constants) -> tl.tensor:
    block = first_where(row.maxima == row.top)
    return block * C.BLOCK + first_where(load_block(row, block, C).logits == row.top)


@triton.jit
def list_blocks(row: Row, floor: tl.tensor, C: Constants) -> tl.tensor:
    """List the blocks that hold a logit of at least ``floor``, for `load_chunk`. Returns how many there are."""
    # A wide load left runs of blocks in each thread. This order of them is the one that needs no exchange.
    RUN: tl.constexpr = min(4, C.BLOCKS // C.THREADS)
    blocks = tl.where(row.maxima >= floor, tl.arange(0, C.BLOCKS), -1)
    blocks = tl.permute(tl.reshape(blocks, [C.BLOCKS // (C.THREADS * RUN), C.THREADS, RUN]), 0, 2, 1)
    places, listed = line_up(blocks >= 0, C)
    meet(row.team, C)  # the scratch may still be being read
    tl.store(row.listed + places, tl.ravel(blocks), mask=tl.ravel(blocks) >= 0)
    tl.debug_barrier()
    return listed


@triton.jit
def line_up(wanted: tl.tensor, C: Constants) -> tuple[tl.tensor, tl.tensor]:
    """A place for each wanted element, as a flat tensor, and their number. Each thread's go side by side."""
    held = tl.reshape(wanted.to(tl.int32), [wanted.numel // C.THREADS, C.THREADS])
    counts = tl.sum(held, 0)
    ends = tl.cumsum(counts, 0)
    return tl.ravel((ends - counts - 1)[None, :] + tl.cumsum(held, 0)), tl.max(ends)


@triton.jit
def load_chunk(row: Row, first: tl.tensor, listed: tl.tensor, C: Constants) -> Chunk:
    """Some of the listed blocks. Past their end it is -inf."""
    place = first + column_owners(C)
    return load_blocks(row.logits, row.vocab, tl.load(row.listed + place, mask=place < listed, other=C.BLOCKS), C)


@triton.jit
def masses_within(row: Row, mark: Mark, C: Constants) -> tl.tensor:
    """Each block's mass, counting only the tokens that ``mark`` keeps."""
    # Ties are kept in the blocks before the mark's own, and dropped in the rest. Those of its own are added after.
    listed, own = list_blocks(row, mark.logit, C), mark.token // C.BLOCK
    for first in range(row.team.rank * C.CHUNK, listed, row.team.size * C.CHUNK):
        chunk = load_chunk(row, first, listed, C)
        kept = keeps(Mark(mark.logit, own * C.BLOCK - 1), chunk.logits, chunk.starts)
        store_totals(row, chunk, tl.where(kept, weight_of(row, chunk.logits), 0.0), C)
    masses = collect_totals(row, mark.logit, C)
    if own < C.BLOCKS:
        block = load_block(row, own, C)
        ties = tl.sum((within(mark, block) & (block.logits == mark.logit)).to(tl.int32))
        masses += tl.where(tl.arange(0, C.BLOCKS) == own, ties * weight_of(row, mark.logit), 0.0)
    return masses


@triton.jit
def store_totals(row: Row, chunk: Chunk, amounts: tl.tensor, C: Constants) -> None:
    store_by_block(row.totals, chunk, sum_by_block(amounts, C), C)


@triton.jit
def collect_totals(row: Row, floor: tl.tensor, C: Constants) -> tl.tensor:
    meet(row.team, C)
    return tl.where(row.maxima >= floor, tl.load(row.totals + tl.arange(0, C.BLOCKS)), 0.0)
