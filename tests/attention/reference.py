"""Attention in float64, straight from its definition. It shares no code with the library."""

import math

import torch


def attention(
    q, k, v, *, scale=None, causal=True, window=None, softcap=None, sinks=None, alibi_slopes=None, key_stops=None
):
    """One request: q is [queries, q_heads, dim]; k and v are [keys, kv_heads, dim]. Returns (out, lse)."""
    (queries, heads, dim), keys = q.shape, len(k)
    k, v = (x.double().repeat_interleave(heads // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.double(), k) * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = (torch.arange(keys - queries, keys)[:, None, None] - torch.arange(keys)).to(q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[:, None] * distance.abs()
    if causal:
        ahead = distance < 0
        if key_stops is not None:
            ahead &= torch.arange(keys, device=q.device) >= key_stops[:, None, None]
        scores = scores.masked_fill(ahead | (distance >= (window or math.inf)), -math.inf)
    sink = scores.new_full((heads,), -math.inf) if sinks is None else sinks.double()
    scores = torch.cat([scores, sink.expand(queries, heads)[..., None]], dim=-1)
    weights = scores.softmax(-1).nan_to_num(0)[..., :-1]
    return torch.einsum("qhk,khd->qhd", weights, v), scores.logsumexp(-1)


def assert_close(out, expected):
    """Each head's vector is within one rounding of its type; for float32, within what a long sum's order can change."""
    assert out.shape == expected.shape
    tolerance = 2e-5 if out.dtype == torch.float32 else torch.finfo(out.dtype).eps
    lengths = expected.norm(dim=-1)
    allowed = tolerance * torch.maximum(lengths, lengths.mean(-1, keepdim=True))
    errors = (out.double() - expected).norm(dim=-1)
    wrong = ~(errors <= allowed)
    assert not wrong.any(), f"(token, head) {wrong.nonzero()[:5].tolist()}: {errors[wrong][:5]} > {allowed[wrong][:5]}"


def assert_lse_close(lse, expected):
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), expected, atol=2e-5, rtol=2e-5)
