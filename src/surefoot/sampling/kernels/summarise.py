"""The one pass over all the logits."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel, prefetch
from surefoot.sampling.kernels.arguments import Constants, Logits, PerRow, Scratch
from surefoot.sampling.kernels.blocks import (
    Chunk,
    column_owners,
    load_blocks,
    max_by_block,
    store_by_block,
    sum_by_block,
    weigh,
    without_nan,
)
from surefoot.sampling.kernels.parameters import load_temperature

_EARLY = tl.constexpr(1024)  # programs that may start while the kernel before still runs, and can fetch meanwhile


class Share(NamedTuple):
    """The CHUNK blocks that fall to one program."""

    row: tl.tensor
    first: tl.tensor


@triton.jit
def summarise(logits: Logits, scratch: Scratch, temperature: PerRow, C: Constants) -> None:
    """maxima[b] = max(x), totals[b] = sum(exp((x - maxima[b]) / temperature)), over the logits x of each block b.

    Grid: every CHUNK blocks of every row. It admits the next kernel only once the caller's tensors are final.
    """
    share = find_share(logits.vocab, C)
    if C.PDL and tl.program_id(0) < _EARLY:
        tokens = share.first * C.BLOCK + tl.arange(0, C.CHUNK * C.BLOCK // 16) * 16
        prefetch(logits.base + share.row * logits.row_stride + tl.minimum(tokens, logits.vocab - 1))
    follow_previous_kernel(C.PDL)
    chunk = load_share(logits, share, C)
    store_summaries(scratch, share, chunk, load_temperature(temperature, share.row).value, C)


@triton.jit
def find_share(vocab: tl.tensor, C: Constants) -> Share:
    chunks = tl.cdiv(vocab, C.CHUNK * C.BLOCK)
    return Share((tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * C.CHUNK)


@triton.jit
def load_share(logits: Logits, share: Share, C: Constants) -> Chunk:
    chunk = load_blocks(logits.base + share.row * logits.row_stride, logits.vocab, share.first + column_owners(C), C)
    return Chunk(chunk.starts, chunk.offsets, without_nan(chunk.logits))


@triton.jit
def store_summaries(scratch: Scratch, share: Share, chunk: Chunk, temperature: tl.tensor, C: Constants) -> None:
    maxima = max_by_block(chunk.logits, C)
    masses = tl.where(maxima > -INF, sum_by_block(weigh(chunk.logits, maxima[None, :], temperature), C), 0.0)
    store_by_block(scratch.maxima + share.row * C.BLOCKS, chunk, maxima, C)
    store_by_block(scratch.totals + share.row * C.BLOCKS, chunk, masses, C)
