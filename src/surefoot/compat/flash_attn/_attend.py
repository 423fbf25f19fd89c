"""Attention with FlashAttention's masks, head dims and LSE."""

from typing import Any

import torch
from torch import Tensor

from surefoot.compat.flash_attn._cache import padded
from surefoot.compat.flash_attn._options import Options
from surefoot.compat.flash_attn._requests import Requests, queries_of
from surefoot.compat.flash_attn._windows import attend_to_the_right, is_two_sided, simplified
from surefoot.ops.attention.exports import KVCache, merge_attention, paged_attention


def attend(q: Tensor, cache: KVCache, requests: Requests, options: Options, wants_lse: bool) -> tuple[Tensor, Any]:
    """``(out, lse or None)``, by token. The cache's head dims are rounded up to multiples of 8, and so is out's."""
    scale, window, softcap, slopes, sinks, batch_invariant = options
    (tokens, _, head_dim), capacity = q.shape, requests.table.shape[1] * cache.k.shape[1]
    if head_dim % 8:
        q, scale = padded(q), head_dim**-0.5 if scale is None else scale
    if is_two_sided(window) and not (batch_invariant and len(requests.ends)):  # else lengths would choose the method
        window = simplified(window, requests, tokens, capacity)

    scoring: dict[str, Any] = {"scale": scale, "softcap": softcap, "batch_invariant": batch_invariant}
    mask: dict[str, Any] = {"causal": max(window) >= 0, "window": window.left + 1 or None}
    wants_lse = wants_lse or is_two_sided(window)
    result = paged_attention(
        q, cache, requests.batch(), sinks=sinks, alibi_slopes=slopes, return_lse=wants_lse, **mask, **scoring
    )
    out: Tensor = result[0] if wants_lse else result
    lse: Any = result[1] if wants_lse else None

    if wants_lse and slopes is not None:
        slopes = slopes.detach().to(q.device, torch.float32)
        if _counts_from_the_first_key(options, requests, capacity):
            lse = lse + queries_of(requests, tokens).position[:, None] * slopes
    if is_two_sided(window):
        out, lse = merge_attention(out, lse, *attend_to_the_right(q, cache, requests, window.right, slopes, scoring))
    return out, lse


def _counts_from_the_first_key(options: Options, requests: Requests, capacity: int) -> bool:
    """FlashAttention's causal kernel adds ``slope * key`` for ALiBi, and its others ``-slope * distance``, as we do.

    The two differ by a constant in each row, which shows only in the LSE. A window as long as the keys counts as none.
    """
    left, right = options.window
    return right == 0 and (left < 0 or (left >= capacity and not requests.is_ragged))
