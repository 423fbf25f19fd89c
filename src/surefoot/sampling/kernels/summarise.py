"""The one pass over all the logits."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel
from surefoot.sampling.kernels.arguments import Constants, Logits, PerRow, Scratch
from surefoot.sampling.kernels.blocks import (
    column_owners,
    load_logits,
    load_temperature,
    max_by_block,
    spread,
    sum_by_block,
    tokens_of,
    weigh,
)
from surefoot.sampling.kernels.row import Chunk


class Share(NamedTuple):
    """The CHUNK blocks that fall to one program."""

    row: tl.tensor
    first: tl.tensor
    blocks: tl.tensor  # in a row


@triton.jit
def summarise(logits: Logits, temperature: PerRow, scratch: Scratch, C: Constants) -> None:
    """maxima[b] = max(x), totals[b] = sum(exp((x - maxima[b]) / temperature)), over the logits x of each block b.

    Grid: every CHUNK blocks of every row.
    """
    follow_previous_kernel(C.PDL)
    share = find_share(logits.vocab, C)
    summarise_share(logits, load_temperature(temperature, share.row).value, scratch, share, C)


@triton.jit
def find_share(vocab: tl.tensor, C: Constants) -> Share:
    blocks = tl.cdiv(vocab, C.BLOCK)
    chunks = tl.cdiv(blocks, C.CHUNK)
    return Share((tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * C.CHUNK, blocks)


@triton.jit
def summarise_share(logits: Logits, temperature: tl.tensor, scratch: Scratch, share: Share, C: Constants) -> Chunk:
    tokens = tokens_of(share.first + column_owners(C), C)
    values = load_logits(logits.base + share.row * logits.row_stride, tokens, tokens < logits.vocab)
    maxima = max_by_block(values, C)
    masses = tl.where(maxima > -INF, sum_by_block(weigh(values, spread(maxima, C), temperature), C), 0.0)
    store_by_block(scratch.maxima, maxima, share, C)
    store_by_block(scratch.totals, masses, share, C)
    return Chunk(tokens, values)


@triton.jit
def store_by_block(array: tl.tensor, values: tl.tensor, share: Share, C: Constants) -> None:
    blocks = share.first + tl.arange(0, C.CHUNK)
    tl.store(array + share.row * share.blocks + blocks, values, mask=blocks < share.blocks)
