"""FlashAttention's K and V as a `KVCache`, and appending to them."""

import torch
from torch import Tensor

from surefoot import checks
from surefoot.compat.arguments import count_to, indices, look_up, slots_of, write
from surefoot.errors import InputError
from surefoot.ops.attention.exports import FP8, KVCache


def cache_of(name: str, k: Tensor, v: Tensor, takes_fp8: bool = False) -> KVCache:
    """Of copies, as in FlashAttention, if the kernels cannot read them in place."""
    if isinstance(k, Tensor) and k.dtype in FP8 and not takes_fp8:
        raise InputError(f"{name} is fp8, and this call has no scales for it. Use surefoot.paged_attention.")
    if _needs_copying(k) or _needs_copying(v):
        checks.tensor("k", k, ("pages", "page_size", "kv_heads", "head_dim"), checks.FLOATS)
        checks.tensor("v", v, (*k.shape[:3], "v_head_dim"), (k.dtype,), k.device)
        k, v = padded(k), padded(v)
    return KVCache(k, v)


def _needs_copying(pool: Tensor) -> bool:
    return isinstance(pool, Tensor) and pool.ndim == 4 and (pool.shape[3] % 8 != 0 or pool.stride(3) != 1)


def padded(heads: Tensor) -> Tensor:
    """A contiguous copy, with zeros to make the head dim a multiple of 8."""
    *outer, head_dim = heads.shape
    copy = heads.new_zeros(*outer, head_dim + -head_dim % 8)
    copy[..., :head_dim] = heads
    return copy


def pages_of(requests: int, cache: KVCache, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor:
    """A block table. A row of a dense cache is one page."""
    rows, device = len(cache.k), cache.k.device
    if block_table is not None:
        if cache_batch_idx is not None:
            raise InputError("cache_batch_idx and block_table are both given; index the table's rows instead.")
        return indices("block_table", block_table, (requests, "pages per request"), device)
    if cache_batch_idx is not None:
        return indices("cache_batch_idx", cache_batch_idx, (requests,), device)[:, None]
    if rows < requests:
        raise InputError(f"q has a batch of {requests}, and the keys have {rows}.")
    return count_to(requests, device)[:, None]


def append(cache: KVCache, given: tuple[Tensor, Tensor], table: Tensor, ends: Tensor, k: Tensor, v: Tensor) -> None:
    """To the cache, and to the ``given`` tensors if it is a copy of them. A key with no slot is dropped."""
    (requests, width), page_size = table.shape, max(cache.k.shape[1], 1)
    positions = ends[:, None] + torch.arange(k.shape[1], device=k.device)
    columns, firsts = positions // page_size, torch.arange(requests, device=k.device)[:, None] * width
    pages = look_up(table.flatten(), firsts + columns, (columns >= 0) & (columns < width))
    if k.shape[3] % 8 or v.shape[3] % 8:
        k, v = padded(k), padded(v)
    cache.append(k.flatten(0, 1), v.flatten(0, 1), slots_of(pages, positions, page_size).flatten())
    if _needs_copying(given[0]) or _needs_copying(given[1]):
        for pool, copy in zip(given, (cache.k, cache.v), strict=True):
            write(pool, copy[..., : pool.shape[3]])
