"""One request, with dense K and V."""

from typing import Any

import torch
from torch import Tensor

from surefoot import checks
from surefoot.compat.arguments import refuse_gradients
from surefoot.compat.flashinfer._layouts import is_head_major, ragged
from surefoot.compat.flashinfer._options import LN_2, Scoring, alibi_slopes, refuse_alibi, spec_of
from surefoot.ops.attention.exports import Batch, KVCache, Scale, paged_attention


def attend_once(
    q: Tensor, k: Tensor, v: Tensor, kv_layout: str, scoring: Scoring, scales: tuple[Any, Scale, Scale], lse: bool
) -> Any:
    """``scales`` are those of q, K and V."""
    refuse_gradients(q=q, k=k, v=v)
    cache = KVCache(*ragged(k, v, is_head_major(kv_layout)), k_scale=scales[1], v_scale=scales[2])
    _, keys, kv_heads, head_dim = cache.k.shape
    checks.tensor("q", q, ("queries", "q_heads", head_dim), checks.FLOATS, k.device)
    spec = spec_of((q.shape[1], kv_heads), (head_dim, cache.v.shape[3]), None, (q.dtype, k.dtype, None))
    spec = scoring.applied_to(spec, lambda: keys)
    if spec.alibi and lse:
        refuse_alibi()
    zero_one = torch.arange(2, dtype=torch.int32, device=q.device)  # not copied from the host, which a graph forbids
    batch = Batch(zero_one * len(q), zero_one[1:] * keys, zero_one[:1, None], max_query_len=len(q))
    mask: Any = {"causal": spec.causal, "window": spec.window, "softcap": spec.softcap}
    scale, slopes = scoring.scale(head_dim, scales[0]), alibi_slopes(spec, q.device)
    result = paged_attention(q, cache, batch, scale=scale, alibi_slopes=slopes, return_lse=lse, **mask)
    return (result[0], result[1].div_(LN_2)) if lse else result
