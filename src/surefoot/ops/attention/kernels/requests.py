"""Reads a batch's lengths. Each is clamped, since it may be junk."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import MAX_SEQ_LEN, Requests
from surefoot.runtime.kernels.common import is_given

_MAX_SEQ_LEN = tl.constexpr(MAX_SEQ_LEN)


class Span(NamedTuple):
    start: tl.tensor
    length: tl.tensor


@triton.jit
def queries_of(batch: Requests, request: tl.tensor, valid: tl.tensor) -> Span:
    start = clamp(tl.load(batch.cu_seqlens_q + request, mask=valid, other=0), 0, batch.max_tokens)
    stop = clamp(tl.load(batch.cu_seqlens_q + request + 1, mask=valid, other=0), start, batch.max_tokens)
    return Span(start, stop - start)


@triton.jit
def keys_of(batch: Requests, request: tl.tensor, valid: tl.tensor) -> tl.tensor:
    keys = tl.load(batch.seq_lens + request, mask=valid, other=0) - load_optional(batch.key_offsets, request, valid)
    return clamp(keys, 0, _MAX_SEQ_LEN)


@triton.jit
def load_optional(values: tl.tensor, request: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(values + request, mask=tl.where(is_given(values), valid, False), other=0)


@triton.jit
def clamp(value: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, least), most)
