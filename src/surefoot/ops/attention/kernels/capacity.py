"""Divides the room for partial results between the queues. Each queue's program finds the same border by itself.

vectors    0 ... decode's ... border ... prefill's ... total
"""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import MaskArgs, PlanConstants, Requests
from surefoot.ops.attention.kernels.requests import Span, clamp, keys_of, queries_of
from surefoot.ops.attention.kernels.segments import segment_index
from surefoot.ops.attention.kernels.worklist import DECODE

_DECODE_SPLITS = tl.constexpr(4)


@triton.jit
def capacity_of(
    queue: tl.tensor,
    batch: Requests,
    mask_args: MaskArgs,
    decode: tl.tensor,
    prefill: tl.tensor,
    is_mixed: tl.tensor,
    C: PlanConstants,
) -> Span:
    """``decode`` and ``prefill`` are the vectors that the workspace has for each."""
    total = decode + prefill
    if C.INVARIANT:
        border = _border_for_segments(batch, mask_args, decode, total, C.BLOCK)
    elif is_mixed:
        border = _border_for_drafts(batch, decode, total, C.BLOCK)
    else:
        border = tl.where(queue == DECODE, total, 0)
    return Span(tl.where(queue == DECODE, 0, border), tl.where(queue == DECODE, border, total - border))


@triton.jit
def _border_for_drafts(batch: Requests, decode: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Drafts make a decode's tile taller than its room was sized for. So decodes may borrow, up to a third of all."""
    decode_rows = tl.zeros([BLOCK], tl.int32)
    for first in range(0, batch.requests, BLOCK):
        request = first + tl.arange(0, BLOCK)
        rows = queries_of(batch, request, request < batch.requests).length * batch.group
        decode_rows += tl.where(rows <= batch.decode_rows, rows, 0)
    needs = tl.sum(decode_rows).to(tl.int64) * batch.heads * _DECODE_SPLITS
    return tl.maximum(tl.minimum(needs, total // 3), decode).to(tl.int32)


@triton.jit
def _border_for_segments(
    batch: Requests, mask_args: MaskArgs, decode: tl.tensor, total: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Each queue has its own vectors, and those that the other could not use if it stored every segment."""
    decode_needs, prefill_needs = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
    for first in range(0, batch.requests, BLOCK):
        request = first + tl.arange(0, BLOCK)
        queries = queries_of(batch, request, request < batch.requests).length
        keys = tl.maximum(keys_of(batch, request, request < batch.requests), 1)
        oldest = tl.maximum(keys - queries + 1 - mask_args.window, 0)
        segments = segment_index(keys - 1, mask_args) - segment_index(oldest, mask_args) + 1
        needs = tl.where(segments > 1, segments.to(tl.int64) * queries * batch.group * batch.heads, 0)
        is_decode = queries * batch.group <= batch.decode_rows
        decode_needs += tl.where(is_decode, needs, 0)
        prefill_needs += tl.where(is_decode, 0, needs)
    border = tl.minimum(tl.sum(decode_needs), tl.maximum(decode, total - tl.sum(prefill_needs)))
    return clamp(border, 0, total).to(tl.int32)
