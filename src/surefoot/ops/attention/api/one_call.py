"""Attention in one call, for scripts and tests: the spec and the limits are read off the tensors."""

import functools
from typing import Any

import torch
from torch import Tensor

from surefoot import checks
from surefoot.ops.attention.api.cache import KVCache
from surefoot.ops.attention.api.engine import choose_backend, engine_for
from surefoot.ops.attention.backends.base import Call
from surefoot.ops.attention.backends.tensors import Scaled, aligned
from surefoot.ops.attention.batch import Batch, OffsetBatch, as_int32, require_key_stops_for
from surefoot.ops.attention.spec import AttentionSpec, head_sizes
from surefoot.ops.limits import limits_around
from surefoot.runtime.opaque import opaque

_spec = functools.lru_cache(AttentionSpec)  # its checks take longer than a launch


def paged_attention(
    q: Tensor,
    cache: KVCache,
    batch: Batch,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Plan and attend. Returns ``out``, or ``(out, lse)`` with ``return_lse``.

    q, out:              ``[tokens, q_heads, head_dim]``; out has V's head size
    lse:                 float32 ``[tokens, q_heads]``, natural log
    sinks, alibi_slopes: ``[q_heads]``

    Unlike `PagedAttention`, it converts the batch's tensors, sinks and slopes, and copies a q that is not aligned.
    It never copies the cache.
    """
    checks.instance("cache", cache, KVCache)
    checks.instance("batch", batch, Batch)
    device = cache.k.device
    checks.tensor("q", q, ("tokens", "q_heads", cache.k.shape[3]), checks.FLOATS, device)
    if batch.key_stops is not None:
        require_key_stops_for(q.shape[0], batch.key_stops)
    out, lse = _attend(
        q.detach(),
        *cache._keys,
        *cache._values,
        as_int32(batch.cu_seqlens_q, device),
        as_int32(batch.seq_lens, device),
        as_int32(batch.block_table, device),
        None if batch.kv_starts is None else as_int32(batch.kv_starts, device),
        None if batch.key_stops is None else as_int32(batch.key_stops, device),
        batch.key_offsets if isinstance(batch, OffsetBatch) else None,
        batch.max_query_len,
        q.shape[2] ** -0.5 if scale is None else checks.number("scale", scale),
        checks.switch("causal", causal),
        None if window is None else checks.integer("window", window, 1, 2**63 - 1),
        None if softcap is None else checks.number("softcap", softcap, least=0),
        _per_head("sinks", sinks, q),
        _per_head("alibi_slopes", alibi_slopes, q),
        checks.switch("batch_invariant", batch_invariant),
        bool(return_lse),
        backend,
    )
    return (out, lse) if return_lse else out


def _per_head(name: str, values: Tensor | None, q: Tensor) -> Tensor | None:
    if values is None:
        return None
    checks.tensor(name, values, (q.shape[1],), (*checks.FLOATS, torch.float64))
    return values.detach().to(q.device, torch.float32).contiguous()


def _results(q: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], v.shape[3]), q.new_empty(q.shape[:2] if return_lse else (0,), dtype=torch.float32)


@opaque("paged_attention", fake=lambda q, *rest: _results(q, v=rest[3], return_lse=rest[-2]))
def _attend(
    q: Tensor,
    k: Tensor,
    k_scale: float,
    k_scale_tensor: Tensor | None,
    v: Tensor,
    v_scale: float,
    v_scale_tensor: Tensor | None,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    block_table: Tensor,
    kv_starts: Tensor | None,
    key_stops: Tensor | None,
    key_offsets: Tensor | None,
    max_query_len: int | None,
    scale: float,
    causal: bool,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
    batch_invariant: bool,
    return_lse: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    spec = _spec(
        q_heads=q.shape[1],
        kv_heads=k.shape[2],
        **head_sizes(q.shape[2], v.shape[3]),
        page_size=k.shape[1] if block_table.shape[1] > 1 and k.shape[1] else None,
        dtype=q.dtype,
        kv_dtype=k.dtype,
        causal=causal,
        window=window,
        softcap=softcap,
        sinks=sinks is not None,
        alibi=slopes is not None,
        batch_invariant=batch_invariant,
    )
    limits = limits_around(seq_lens.shape[0], q.shape[0])
    engine = engine_for(choose_backend(backend, spec, q.device).name, spec, limits, q.device)

    out, lse = _results(q, v, return_lse)
    batch = Batch(
        cu_seqlens_q, seq_lens, block_table, kv_starts=kv_starts, key_stops=key_stops, max_query_len=max_query_len
    )
    keys, values = Scaled(k, k_scale, k_scale_tensor), Scaled(v, v_scale, v_scale_tensor)
    call = Call(aligned(q), keys, values, out, lse if return_lse else None, scale, sinks, slopes)
    engine.plan_and_attend(batch, call, key_offsets)
    return out, lse
