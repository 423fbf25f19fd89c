"""Stand-ins on the CPU for vLLM 0.36's FlashAttention-3 and FlashMLA, with their arguments, layouts and refusals."""

import math
import sys
from itertools import pairwise
from types import SimpleNamespace

import torch

FP8 = torch.float8_e4m3fn


def install(monkeypatch):
    this = sys.modules[__name__]
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", this)
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops", SimpleNamespace(flashmla=this))


def _attend(q, k, v, scale, causal, left=-1):
    """One request. In fp8 the weights are rounded too, before the second product."""
    k, v = (each.float().repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("thd,khd->htk", q.float(), k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores[:, (distance < 0) & causal | (distance > left) & (left >= 0)] = -math.inf
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    rounded = weights.to(q.dtype).float() / weights.sum(-1, keepdim=True)
    return torch.einsum("htk,khd->thd", rounded, v).bfloat16()


def _gather(cache, block_table, lengths):
    assert block_table.dtype == lengths.dtype == torch.int32
    return [cache[pages].flatten(0, 1)[:length] for pages, length in zip(block_table, lengths, strict=True)]


def get_scheduler_metadata(
    batch_size,
    max_seqlen_q,
    max_seqlen_k,
    num_heads_q,
    num_heads_kv,
    headdim,
    cache_seqlens,
    qkv_dtype=torch.bfloat16,
    headdim_v=None,
    cu_seqlens_q=None,
    *,
    page_size=None,
    causal=False,
    window_size=(-1, -1),
    num_splits=0,
):
    """What the call must agree with."""
    assert len(cache_seqlens) == len(cu_seqlens_q) - 1 == batch_size
    sizes = max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, headdim_v or headdim, page_size
    return sizes, qkv_dtype, causal, tuple(window_size), num_splits


def flash_attn_varlen_func(
    q,
    k,
    v,
    max_seqlen_q,
    cu_seqlens_q,
    max_seqlen_k,
    cu_seqlens_k=None,
    seqused_k=None,
    q_v=None,
    *,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    block_table=None,
    out=None,
    scheduler_metadata=None,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    num_splits=0,
    fa_version=2,
):
    (tokens, heads, dim), (kv_heads, v_dim) = q.shape, v.shape[-2:]
    assert (fa_version, k.dtype, v.dtype) == (3, q.dtype, q.dtype)
    assert k.shape == (*v.shape[:-1], dim)
    assert dim == v_dim <= 256 or (128 < dim <= 192 and 96 < v_dim <= 128) or (dim <= 64 and v_dim <= 512)
    assert (out.shape, out.dtype) == ((tokens, heads, v_dim), torch.bfloat16)
    assert (cu_seqlens_k is None) != (seqused_k is None)
    if block_table is None:
        assert (k.ndim, cu_seqlens_k.dtype) == (3, torch.int32)
        keys, values = (each.split(cu_seqlens_k.diff().tolist()) for each in (k, v))
    else:
        keys, values = (_gather(each, block_table, seqused_k) for each in (k, v))
        sizes = max_seqlen_q, max_seqlen_k, heads, kv_heads, dim, v_dim, k.shape[1]
        assert scheduler_metadata == (sizes, q.dtype, causal, tuple(window_size), num_splits)
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), max(map(len, keys)))
    assert q.dtype != FP8 or q_descale.shape == k_descale.shape == v_descale.shape == (len(keys), kv_heads)
    if q_v is not None:
        assert (q_v.shape, q_v.dtype) == (out.shape, torch.bfloat16)
        q, keys = torch.cat((q, q_v), -1), [torch.cat(pair, -1) for pair in zip(keys, values, strict=True)]
    for (start, stop), *pair in zip(pairwise(cu_seqlens_q), keys, values, strict=True):
        out[start:stop] = _attend(q[start:stop], *pair, softmax_scale or dim**-0.5, causal, window_size[0])
    return out


def get_mla_metadata():
    return "a plan that the first call fills", None


def get_mla_metadata_dense_fp8(cache_seqlens, num_q_tokens_per_head_k, num_heads_k):
    return (num_q_tokens_per_head_k, num_heads_k), cache_seqlens.new_zeros(len(cache_seqlens) + 1)


def _mla(q, k_cache, block_table, cache_seqlens, head_dim_v, scale, causal):
    assert (q.shape[3], k_cache.shape[1:], head_dim_v) == (576, (64, 1, 576), 512)
    requests = zip(q, _gather(k_cache, block_table, cache_seqlens), strict=True)
    return torch.stack([_attend(each, k, k[..., :512], scale or 576**-0.5, causal) for each, k in requests]), "lse"


def flash_mla_with_kvcache(
    q,
    k_cache,
    block_table,
    cache_seqlens,
    head_dim_v,
    tile_scheduler_metadata,
    num_splits=None,
    softmax_scale=None,
    causal=False,
):
    assert (tile_scheduler_metadata, num_splits) == get_mla_metadata()
    assert q.dtype == k_cache.dtype == torch.bfloat16
    return _mla(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal)


def flash_mla_with_kvcache_fp8(
    q,
    k_cache,
    block_table,
    cache_seqlens,
    head_dim_v,
    tile_scheduler_metadata,
    num_splits,
    softmax_scale=None,
    causal=False,
    descale_q=None,
    descale_k=None,
):
    assert (tile_scheduler_metadata, num_splits.shape) == ((q.shape[1] * q.shape[2], 1), (len(q) + 1,))
    assert q.dtype == k_cache.dtype == FP8
    assert all((each.tolist(), each.dtype) == ([1], torch.float32) for each in (descale_q, descale_k))
    return _mla(q, k_cache, block_table, cache_seqlens, head_dim_v, softmax_scale, causal)
