"""A short numerical check of attention's calls, against float64 on the CPU."""

import math

import torch
from torch import Tensor

from surefoot.ops.accuracy import relative_error
from surefoot.ops.attention.api.cache import KVCache
from surefoot.ops.attention.api.merge import merge_attention
from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.attention.backends.tiles import head_blocks
from surefoot.ops.attention.batch import Batch
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.variant import ceil_div

#: New and total tokens: a decode that is long enough to be split, a short one, and a prefill over a cached prefix.
REQUESTS = ((1, 1500), (1, 7), (70, 200))
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}  # a few roundings of the output


def check_attention(attention: PagedAttention) -> str | None:
    """`append`, a mixed step, a step of decodes alone, and `merge_attention`."""
    spec, device, random = attention.spec, attention.device, torch.Generator().manual_seed(0)
    page_size = spec.page_size or max(total for _, total in REQUESTS)
    width = max(ceil_div(total, page_size) for _, total in REQUESTS)
    table = torch.randperm(len(REQUESTS) * width, generator=random).view(-1, width).int().to(device)
    keys = torch.zeros(table.numel(), page_size, spec.kv_heads, spec.head_dim, dtype=spec.cache_dtype, device=device)
    is_latent, v_dim = head_blocks(spec).is_latent, spec.value_dim
    cache = KVCache(keys, keys[..., :v_dim] if is_latent else keys.new_zeros(*keys.shape[:3], v_dim))
    sinks = torch.randn(spec.q_heads, generator=random) if spec.sinks else None

    def values(tokens: int, heads: int, head_dim: int = spec.head_dim) -> Tensor:
        """Exact in the cache's type."""
        return torch.randn(tokens, heads, head_dim, generator=random).to(spec.cache_dtype).to(spec.dtype)

    queries, results = [], []
    for pages, (new, total) in zip(table, REQUESTS, strict=True):
        q, k = values(new, spec.q_heads), values(total, spec.kv_heads)
        v = k[..., :v_dim] if is_latent else values(total, spec.kv_heads, v_dim)
        places = torch.arange(total, device=device)
        cache.append(k.to(device), v.to(device), pages[places // page_size] * page_size + places % page_size)
        queries.append(q)
        results.append(_attend_in_float64(spec, q, k, v, sinks))

    for count in (len(REQUESTS), 2):
        news, totals = zip(*REQUESTS[:count], strict=True)
        edges = table.new_tensor([0, *news]).cumsum(0).int()
        attention.plan(Batch(edges, table.new_tensor(totals), table[:count], max_query_len=max(news)))
        q, expected = torch.cat(queries[:count]).to(device), torch.cat(results[:count])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = attention(q, cache, lse=lse, sinks=None if sinks is None else sinks.to(device))
        merged, _ = merge_attention(out, lse, torch.zeros_like(out), lse)
        for name, found in (("attention", out), ("merge_attention", 2 * merged)):
            if not (error := relative_error(found, expected)) < _TOLERANCES[spec.dtype]:
                return f"the relative error of {name} is {error:.2g}, and rounding explains {_TOLERANCES[spec.dtype]}"
    return None


def _attend_in_float64(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
    scores = torch.einsum("thgd,khd->thgk", q.double().unflatten(1, (spec.kv_heads, -1)), k.double())
    scores = scores.flatten(1, 2) / math.sqrt(spec.head_dim)
    if spec.softcap:
        scores = spec.softcap * (scores / spec.softcap).tanh()
    distance = torch.arange(len(k) - len(q), len(k))[:, None, None] - torch.arange(len(k))
    scores = scores.masked_fill((distance < 0) | (distance >= (spec.window or len(k))), -math.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks.double())
    weights = (scores - lse[..., None]).exp().unflatten(1, (spec.kv_heads, -1))
    return torch.einsum("thgk,khd->thgd", weights, v.double()).flatten(1, 2)
