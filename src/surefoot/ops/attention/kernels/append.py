"""Writes new keys and values into the cache."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import AppendConstants, CacheTensor, HeadTensor, Scale, Sizes, Slots
from surefoot.ops.attention.kernels.packing import PackedRows, load_vectors, row_starts, store_vectors
from surefoot.ops.attention.kernels.paging import addresses, scale_of
from surefoot.runtime.kernels.fp8 import to_stored
from surefoot.runtime.kernels.pdl import pdl_sync

_SCAN = tl.constexpr(1024)


@triton.jit
def append(
    k_new: HeadTensor,
    v_new: HeadTensor,
    slots: Slots,
    sizes: Sizes,
    k: CacheTensor,
    k_scale: Scale,
    v: CacheTensor,
    v_scale: Scale,
    C: AppendConstants,
) -> None:
    """cache[slots[token]] = new[token] / scale. Grid: (blocks of tokens, blocks of heads)."""
    pdl_sync(C.PDL)
    first = tl.program_id(0) * C.TOKENS
    token = first + tl.arange(0, C.TOKENS)
    head = tl.program_id(1) * C.HEADS + tl.arange(0, C.HEADS)
    rows = PackedRows(token[:, None], head[None, :], (token < sizes.tokens)[:, None] & (head < sizes.heads)[None, :])
    k_values = load_vectors(row_starts(k_new, rows), rows.valid, C.HEAD_DIM, C.BLOCK_D)
    v_values = load_vectors(row_starts(v_new, rows), rows.valid, C.HEAD_DIM_V, C.BLOCK_DV)

    slot = load_slots(slots, token, sizes)
    wins = (slot >= 0) & (slot < slots.capacity) & ~_is_written_later(slots, slot, token, first, sizes)
    valid = rows.valid & wins[:, None]
    page, offset = (slot // slots.page_size)[:, None], (slot % slots.page_size)[:, None]
    store_vectors(addresses(k, page, offset, rows.head), to_cached(k_values, k, k_scale, C), valid, C.HEAD_DIM)
    store_vectors(addresses(v, page, offset, rows.head), to_cached(v_values, v, v_scale, C), valid, C.HEAD_DIM_V)


@triton.jit
def load_slots(slots: Slots, token: tl.tensor, sizes: Sizes) -> tl.tensor:
    if slots.wide != 0:
        slot = tl.load(slots.base.to(tl.pointer_type(tl.int64)) + token, mask=token < sizes.tokens, other=-1)
    else:
        slot = tl.load(slots.base + token, mask=token < sizes.tokens, other=-1).to(tl.int64)
    return slot


@triton.jit
def _is_written_later(slots: Slots, slot: tl.tensor, token: tl.tensor, first: tl.tensor, sizes: Sizes) -> tl.tensor:
    """Two programs writing one slot would leave a mixture of both tokens, so all but the last stand back."""
    clashes = tl.zeros([slot.shape[0], _SCAN], tl.int32)
    for start in range(first, sizes.tokens, _SCAN):
        other = start + tl.arange(0, _SCAN)
        same = load_slots(slots, other, sizes)[None, :] == slot[:, None]
        clashes |= (same & (other[None, :] > token[:, None])).to(tl.int32)
    return tl.max(clashes, 1) != 0


@triton.jit
def to_cached(values: tl.tensor, cache: CacheTensor, scale: Scale, C: AppendConstants) -> tl.tensor:
    """Saturates finite values and infinities alike, and keeps NaN."""
    scaled, divisor = values.to(tl.float32), scale_of(scale)
    if divisor != 1:  # an exact division of zero calls a slow routine, and the rows that pad a block are all zeros
        scaled = tl.where(scaled == 0, scaled, tl.div_rn(tl.where(scaled == 0, 1.0, scaled), divisor))
    limit = tl.full([], C.LARGEST, tl.float32)
    saturated = tl.where(scaled > limit, limit, tl.where(scaled < -limit, -limit, scaled))
    return to_stored(saturated, cache.base.dtype.element_ty)
