"""Filtering without a draw: find each row's mark, then write the logits that it keeps."""

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, follow_previous_kernel
from surefoot.sampling.kernels.arguments import Constants, Logits, Marks, Output, PerRow, Scratch
from surefoot.sampling.kernels.blocks import load_logits
from surefoot.sampling.kernels.filters import last_kept
from surefoot.sampling.kernels.order import Mark, keeps
from surefoot.sampling.kernels.parameters import load_filters, load_temperature
from surefoot.sampling.kernels.row import best_token, open_row
from surefoot.sampling.kernels.summarise import find_share
from surefoot.sampling.kernels.team import alone


@triton.jit
def find_marks(
    logits: Logits,
    temperature: PerRow,
    top_k: PerRow,
    top_p: PerRow,
    min_p: PerRow,
    scratch: Scratch,
    marks: Marks,
    C: Constants,
) -> None:
    """marks = the last token that the filters keep. Grid: one program per row."""
    follow_previous_kernel(C.PDL)
    index = tl.program_id(0).to(tl.int64)
    heat = load_temperature(temperature, index)
    row = open_row(logits, scratch, index, heat.value, alone(), C)
    if heat.is_greedy | (row.top == -INF):
        mark = Mark(row.top, best_token(row, C))
    else:
        mark = last_kept(row, load_filters(top_k, top_p, min_p, index, row.vocab), C)
    tl.store(marks.logits + index, mark.logit)
    tl.store(marks.tokens + index, mark.token)


@triton.jit
def write_kept(logits: Logits, temperature: PerRow, marks: Marks, out: Output, C: Constants) -> None:
    """out = logits / temperature where the row's mark keeps them, else -inf. Grid: every CHUNK blocks of every row."""
    follow_previous_kernel(C.PDL)
    share = find_share(logits.vocab, C)
    row, tokens = share.row, share.first * C.BLOCK + tl.arange(0, C.CHUNK * C.BLOCK)
    values = load_logits(logits.base + row * logits.row_stride, tokens, tokens < logits.vocab)
    kept = keeps(Mark(tl.load(marks.logits + row), tl.load(marks.tokens + row)), values, tokens)
    scaled = tl.div_rn(values, load_temperature(temperature, row).value)
    tl.store(out.base + row * out.stride + tokens, tl.where(kept, scaled, -INF), mask=tokens < logits.vocab)
