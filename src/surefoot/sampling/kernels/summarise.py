"""The one pass over all the logits."""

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


@triton.jit
def summarise(logits: Logits, temperature: PerRow, scratch: Scratch, C: Constants) -> None:
    """maxima[b] = max(x), totals[b] = sum(exp((x - maxima[b]) / temperature)), over the logits x of each block b.

    Grid: every CHUNK blocks of every row.
    """
    follow_previous_kernel(C.PDL)
    count = tl.cdiv(logits.vocab, C.BLOCK)
    chunks = tl.cdiv(count, C.CHUNK)
    row = (tl.program_id(0) // chunks).to(tl.int64)
    first = tl.program_id(0) % chunks * C.CHUNK

    heat = load_temperature(temperature, row).value
    tokens = tokens_of(first + column_owners(C), C)
    values = load_logits(logits.base + row * logits.row_stride, tokens, tokens < logits.vocab)
    maxima = max_by_block(values, C)
    masses = tl.where(maxima > -INF, sum_by_block(weigh(values, spread(maxima, C), heat), C), 0.0)

    blocks = first + tl.arange(0, C.CHUNK)
    tl.store(scratch.maxima + row * count + blocks, maxima, mask=blocks < count)
    tl.store(scratch.totals + row * count + blocks, masses, mask=blocks < count)
