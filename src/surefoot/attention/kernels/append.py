"""Writes new keys and values into the cache."""

import triton
import triton.language as tl

from surefoot.attention.kernels.arguments import AppendConstants, Extent, Pool, Rows, Slots
from surefoot.attention.kernels.packing import Packed, load_rows, store_vectors
from surefoot.attention.kernels.paging import addresses, scale_of
from surefoot.runtime.kernels.common import follow_previous_kernel

_SCAN = tl.constexpr(1024)


@triton.jit
def append(k_new: Rows, v_new: Rows, slots: Slots, extent: Extent, k: Pool, v: Pool, C: AppendConstants) -> None:
    """cache[slots[token]] = new[token] / scale. Grid: (blocks of tokens, blocks of heads)."""
    follow_previous_kernel(C.PDL)
    first = tl.program_id(0) * C.TOKENS
    token = first + tl.arange(0, C.TOKENS)
    head = tl.program_id(1) * C.HEADS + tl.arange(0, C.HEADS)
    rows = Packed(token[:, None], head[None, :], (token < extent.tokens)[:, None] & (head < extent.heads)[None, :])
    k_values, v_values = load_rows(k_new, rows, C), load_rows(v_new, rows, C)

    slot = _load_slots(slots, token, extent)
    wins = (slot >= 0) & (slot < slots.capacity) & ~_is_written_later(slots, slot, token, first, extent)
    live = rows.live & wins[:, None]
    page, offset = (slot // slots.page_size)[:, None], (slot % slots.page_size)[:, None]
    store_vectors(addresses(k, page, offset, rows.head), _to_stored(k_values, k, C), live, C)
    store_vectors(addresses(v, page, offset, rows.head), _to_stored(v_values, v, C), live, C)


@triton.jit
def _load_slots(slots: Slots, token: tl.tensor, extent: Extent) -> tl.tensor:
    if slots.wide != 0:
        slot = tl.load(slots.base.to(tl.pointer_type(tl.int64)) + token, mask=token < extent.tokens, other=-1)
    else:
        slot = tl.load(slots.base + token, mask=token < extent.tokens, other=-1).to(tl.int64)
    return slot


@triton.jit
def _is_written_later(slots: Slots, slot: tl.tensor, token: tl.tensor, first: tl.tensor, extent: Extent) -> tl.tensor:
    """Two programs writing one slot would leave a mixture of both tokens, so all but the last stand back."""
    clashes = tl.zeros([slot.shape[0], _SCAN], tl.int32)
    for start in range(first, extent.tokens, _SCAN):
        other = start + tl.arange(0, _SCAN)
        same = _load_slots(slots, other, extent)[None, :] == slot[:, None]
        clashes |= (same & (other[None, :] > token[:, None])).to(tl.int32)
    return tl.max(clashes, 1) != 0


@triton.jit
def _to_stored(values: tl.tensor, pool: Pool, C: AppendConstants) -> tl.tensor:
    """Saturates finite values and infinities alike, and keeps NaN."""
    scaled = tl.div_rn(values.to(tl.float32), scale_of(pool))
    stored: tl.constexpr = pool.base.dtype.element_ty
    limit = tl.full([], C.LARGEST, tl.float32)
    return tl.where(scaled > limit, limit, tl.where(scaled < -limit, -limit, scaled)).to(stored)
