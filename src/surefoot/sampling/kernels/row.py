"""One row as its program sees it: the summaries in registers, and scans over the blocks that matter."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF
from surefoot.sampling.kernels.arguments import Constants, Logits, Scratch
from surefoot.sampling.kernels.blocks import (
    LAST_TOKEN,
    Mark,
    column_owners,
    keeps,
    load_logits,
    sum_by_block,
    tokens_of,
    weigh,
)


class Row(NamedTuple):
    logits: tl.tensor
    vocab: tl.tensor
    temperature: tl.tensor
    top: tl.tensor  # the highest logit
    maxima: tl.tensor  # [BLOCKS]
    masses: tl.tensor  # [BLOCKS], under `top`
    totals: tl.tensor  # this row's scratch
    listed: tl.tensor


class Chunk(NamedTuple):
    tokens: tl.tensor
    logits: tl.tensor


@triton.jit
def open_row(logits: Logits, scratch: Scratch, index: tl.tensor, temperature: tl.tensor, C: Constants) -> Row:
    count = tl.cdiv(logits.vocab, C.BLOCK)
    blocks, start = tl.arange(0, C.BLOCKS), index * count
    maxima = tl.load(scratch.maxima + start + blocks, mask=blocks < count, other=-INF)
    masses = tl.load(scratch.totals + start + blocks, mask=blocks < count, other=0.0)
    top = tl.max(maxima)
    masses *= weigh(maxima, top, temperature)
    base = logits.base + index * logits.row_stride
    return Row(base, logits.vocab, temperature, top, maxima, masses, scratch.totals + start, scratch.listed + start)


@triton.jit
def load_block(row: Row, block: tl.tensor, C: Constants) -> Chunk:
    tokens = block * C.BLOCK + tl.arange(0, C.BLOCK)
    return Chunk(tokens, load_logits(row.logits, tokens, tokens < row.vocab))


@triton.jit
def first_where(condition: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(condition, tl.arange(0, condition.shape[0]), LAST_TOKEN))


@triton.jit
def value_at(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0))


@triton.jit
def best_token(row: Row, C: Constants) -> tl.tensor:
    block = first_where(row.maxima == row.top)
    return block * C.BLOCK + first_where(load_block(row, block, C).logits == row.top)


@triton.jit
def list_blocks(row: Row, floor: tl.tensor, C: Constants) -> tl.tensor:
    """List the blocks that hold a logit of at least ``floor``, for `load_chunk`. Returns how many there are."""
    wanted = row.maxima >= floor
    places = tl.cumsum(wanted.to(tl.int32), 0)
    tl.debug_barrier()  # the scratch may still be being read
    tl.store(row.listed + places - 1, tl.arange(0, C.BLOCKS), mask=wanted)
    tl.debug_barrier()
    return tl.max(places)


@triton.jit
def load_chunk(row: Row, first: tl.tensor, listed: tl.tensor, C: Constants) -> Chunk:
    place = first + column_owners(C)
    tokens = tokens_of(tl.load(row.listed + place, mask=place < listed, other=C.BLOCKS), C)
    return Chunk(tokens, load_logits(row.logits, tokens, tokens < row.vocab))


@triton.jit
def weigh_within(row: Row, mark: Mark, chunk: Chunk) -> tl.tensor:
    return tl.where(keeps(mark, chunk.logits, chunk.tokens), weigh(chunk.logits, row.top, row.temperature), 0.0)


@triton.jit
def masses_within(row: Row, mark: Mark, C: Constants) -> tl.tensor:
    """Each block's mass, counting only the tokens that ``mark`` keeps."""
    listed = list_blocks(row, mark.logit, C)
    for first in range(0, listed, C.CHUNK):
        chunk = load_chunk(row, first, listed, C)
        store_totals(row, first, listed, weigh_within(row, mark, chunk), C)
    return collect_totals(row, mark.logit, C)


@triton.jit
def count_equal(row: Row, logit: tl.tensor, C: Constants) -> tl.tensor:
    """How many tokens of each block have exactly this logit."""
    listed = list_blocks(row, logit, C)
    for first in range(0, listed, C.CHUNK):
        store_totals(row, first, listed, (load_chunk(row, first, listed, C).logits == logit).to(tl.float32), C)
    return collect_totals(row, logit, C).to(tl.int32)


@triton.jit
def store_totals(row: Row, first: tl.tensor, listed: tl.tensor, amounts: tl.tensor, C: Constants) -> None:
    place = first + tl.arange(0, C.CHUNK)
    blocks = tl.load(row.listed + place, mask=place < listed)
    tl.store(row.totals + blocks, sum_by_block(amounts, C), mask=place < listed)


@triton.jit
def collect_totals(row: Row, floor: tl.tensor, C: Constants) -> tl.tensor:
    tl.debug_barrier()
    return tl.load(row.totals + tl.arange(0, C.BLOCKS), mask=row.maxima >= floor, other=0.0)
