"""Surefoot gives torch.compile nothing to tune."""

import operator

import torch

import surefoot as sf
from tests.support import DEVICE, HALF, ints


def test_a_compiled_step_holds_only_opaque_operators_and_runs_no_trial(monkeypatch):
    spec = sf.AttentionSpec(q_heads=2, kv_heads=1, head_dim=16, dtype=HALF)
    attention = sf.PagedAttention(spec, sf.Limits(max_requests=1, max_tokens=1), device=DEVICE, backend="triton")
    monkeypatch.setenv("SUREFOOT_AUTOTUNE", "on")
    cache = sf.KVCache(*torch.randn(2, 1, 16, 1, 16, device=DEVICE, dtype=HALF))
    batch, q = sf.Batch(ints([0, 1]), ints([9]), ints([[0]])), torch.randn(1, 2, 16, device=DEVICE, dtype=HALF)
    logits, graphs, before = torch.randn(1, 50, device=DEVICE), [], sf.stats()["trials"]

    def step(q, logits):
        attention.plan(batch)
        tokens = sf.sample(logits, top_k=5, seeds=1, backend="triton")
        return attention(q, cache), sf.logprobs(logits, tokens, backend="triton").rank

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    assert all(map(torch.equal, torch.compile(step, fullgraph=True, backend=record)(q, logits), step(q, logits)))
    calls = {node.target for node in graphs[0].graph.nodes if node.op.startswith("call")}
    ours = {call for call in calls if str(call).startswith("surefoot.")}
    assert {str(call).split(".")[1] for call in ours} == {"plan", "attend", "sample", "logprobs"}
    assert calls - ours <= {operator.getitem, torch.empty, torch._C._set_grad_enabled, "new_full", "long"}
    assert sf.stats()["trials"] == before
