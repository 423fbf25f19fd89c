"""What a server relies on: no waiting, no allocation, CUDA graphs, torch.compile."""

import pytest
import torch

import surefoot as sf
from tests.attention.scenario import Scenario
from tests.support import DEVICE, HALF, HAS_GPU, HAS_HOPPER, capture, floats, ints, no_waiting_or_allocating

COMPILER = "inductor" if HAS_GPU else "aot_eager"


def with_hint(batch, hint):
    return sf.Batch(batch.cu_seqlens_q, batch.seq_lens, batch.block_table, max_query_len=hint)


def test_one_plan_serves_many_layers_and_the_next_replaces_it(backend):
    first, second = Scenario([(1, 500), (20, 30)]), Scenario([(3, 9)])
    attention = first.server(backend)
    loaded = sf.stats()
    for _ in range(2):
        first.q.normal_()
        first.assert_matches(attention(first.q, first.cache))
    attention.plan(second.batch)
    second.assert_matches(attention(second.q, second.cache))
    assert sf.stats() == loaded


def test_explain_gives_the_choice_and_why_the_others_lost():
    case = Scenario([(1, 5)])
    text = case.server("triton").explain()
    assert text.startswith("backend: triton")
    assert "16 rows" in text
    assert "not torch: backend='triton' was asked for" in text
    assert "not hopper: " in text
    assert case.server("auto").backend == ("hopper" if HAS_HOPPER else "triton" if HAS_GPU else "torch")


def test_the_setting_replaces_auto_but_not_a_named_backend(monkeypatch):
    case = Scenario([(1, 5)])
    monkeypatch.setenv("SUREFOOT_ATTENTION", "Torch")
    assert "SUREFOOT_ATTENTION=torch was asked for" in case.server("auto").explain()
    assert case.server("triton").backend == "triton"


def test_a_whole_step_compiles_into_opaque_operators(backend):
    case = Scenario([(1, 300), (12, 12)], sinks=floats([1, 2, 3, 4]), scales=(floats([0.5]), 2.0))
    attention = sf.PagedAttention(case.spec(), case.limits(), device=DEVICE, backend=backend)
    new = torch.randn(13, 2, 64, device=DEVICE).to(HALF)
    slots = torch.cat([case.slots[0][-1:], case.slots[1]])
    operators = []

    def compiler(graph, inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes if "surefoot" in str(node.target))
        return torch._dynamo.lookup_backend(COMPILER)(graph, inputs)

    @torch.compile(fullgraph=True, backend=compiler)
    def step(q, k, v, k_scale, cu_seqlens_q, seq_lens, table, sinks):
        cache, batch = sf.KVCache(k, v, k_scale=k_scale, v_scale=2.0), sf.Batch(cu_seqlens_q, seq_lens, table)
        cache.append(new, -new, slots)
        attention.plan(batch)
        lse = torch.empty(q.shape[:2], device=q.device)
        out = attention(q, cache, lse=lse, sinks=sinks)
        again = sf.paged_attention(q, cache, batch, sinks=sinks, return_lse=True, backend=backend)
        return (out, lse), again, sf.merge_attention(out, lse, *again)

    cache, batch = case.cache, case.batch
    tensors = (case.q, cache.k, cache.v, cache.k_scale, batch.cu_seqlens_q, batch.seq_lens, batch.block_table)
    planned, one_call, merged = step(*tensors, case.options["sinks"])
    assert torch.equal(cache.k.flatten(0, 1)[slots], new * 2)
    case.assert_matches(*planned)
    case.assert_matches(*one_call)
    case.assert_matches(merged[0])
    assert [name.split(".")[1] for name in operators] == [
        "append",
        "plan",
        "attend",
        "paged_attention",
        "merge_attention",
    ]


def test_an_instance_built_in_inference_mode_serves_compiled_code_outside_it(backend):
    torch.compiler.reset()
    case = Scenario([(1, 40)])
    with torch.inference_mode():
        attention = case.server(backend)
    case.assert_matches(torch.compile(lambda q: attention(q, case.cache), fullgraph=True, backend=COMPILER)(case.q))


def test_a_compiled_call_follows_plans_of_any_size_made_outside_it(backend):
    torch.compiler.reset()
    cases = [Scenario([(1, 40)] * count + [(count + 9, 50)]) for count in (2, 3, 5)]
    attention = cases[-1].server(backend)
    layer = torch.compile(lambda q, cache: attention(q, cache), fullgraph=True, dynamic=True, backend=COMPILER)
    for case in cases:
        attention.plan(with_hint(case.batch, len(case.q)))
        case.assert_matches(layer(case.q, case.cache))


def test_a_step_neither_waits_nor_allocates(gpu_backend):
    case = Scenario([(1, 5000), (100, 100)])
    attention, out, lse = case.server(gpu_backend), torch.empty_like(case.q), torch.empty(101, 4, device=DEVICE)
    new, slots, loaded = case.q[:, :2], ints([-1] * 101), sf.stats()
    with no_waiting_or_allocating():
        case.cache.append(new, new, slots)
        attention.plan(case.batch)
        attention(case.q, case.cache, out=out, lse=lse)
    case.assert_matches(out, lse)
    assert sf.stats() == loaded


@pytest.mark.parametrize("plan_inside", [True, False])
@pytest.mark.parametrize("hint", [None, 1])
def test_a_graph_replays_with_new_lengths(gpu_backend, plan_inside, hint):
    case = Scenario([(1, 3000), (1, 900), (1, 50)], padding=200)
    attention, out, batch = case.server(gpu_backend), torch.empty_like(case.q), with_hint(case.batch, hint)
    attention.plan(batch)
    graph = capture(lambda: (plan_inside and attention.plan(batch), attention(case.q, case.cache, out=out)))
    slots = case.slots
    for requests in ([(1, 3000), (1, 900), (1, 50)], [(150, 2000), (0, 0), (2, 31)], [(1, 7), (40, 900), (1, 0)]):
        case.requests, case.slots = requests, [s[:keys] for s, (_, keys) in zip(slots, requests, strict=True)]
        case.edges = [0, *ints([queries for queries, _ in requests]).cumsum(0).tolist()]
        batch.cu_seqlens_q.copy_(ints(case.edges))
        batch.seq_lens.copy_(ints([keys for _, keys in requests]))
        if not plan_inside:
            attention.plan(case.batch)  # with no hint, whatever the graph was captured with
        graph.replay()
        case.assert_matches(out)


def test_a_graph_of_batch_1_survives_batch_512_and_other_allocations(gpu_backend):
    small, large = Scenario([(1, 3000)]), Scenario([(1, 200)] * 512)
    attention, out = small.server(gpu_backend, limits=large.limits()), torch.empty_like(small.q)
    graph = capture(lambda: (attention.plan(small.batch), attention(small.q, small.cache, out=out)))
    graph.replay()
    first = out.clone()
    attention.plan(large.batch)
    large.assert_matches(attention(large.q, large.cache))
    others = [torch.full((size,), 7, dtype=torch.uint8, device=DEVICE) for size in (512, 1 << 16, 1 << 20, 1 << 25) * 4]
    out.zero_()
    graph.replay()
    assert torch.equal(out, first)
    assert all((other == 7).all() for other in others)
