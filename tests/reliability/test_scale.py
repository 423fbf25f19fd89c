"""At ten times the usual size, results are right and time and memory grow no faster than the work."""

import pytest
import torch

import surefoot as sf
from surefoot.tuning.timing import graph_times
from tests.attention import reference
from tests.elementwise import reference as small
from tests.elementwise.cases import randn
from tests.linear.case import Case
from tests.moe.case import Case as ExpertsCase
from tests.sampling.reference import bounds
from tests.sampling.rows import make_row
from tests.support import DEVICE, HALF, NEEDS_AN_IDLE_GPU, capture, ints

pytestmark = [pytest.mark.gpu, NEEDS_AN_IDLE_GPU]

NOISE = 1.03  # between medians of the same graph


def allocated_by(step):
    """At its peak, in the bytes that it asked for."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def assert_linear(prepare, usual, large):
    """``prepare(size)`` gives a step, and a check of its result."""
    prepared, memory = {}, {}
    for size in (usual, large):
        prepared[size] = step, _ = prepare(size)
        step()
        memory[size] = allocated_by(step)
    times = graph_times({size: capture(step) for size, (step, _) in prepared.items()}, 1, 9, lambda: None)
    print("µs by size:", {size: time.median for size, time in times.items()}, "bytes:", memory)
    for _, check in prepared.values():
        check()
    assert times[large].median / times[usual].median < NOISE * large / usual
    assert memory[large] <= memory[usual] * large / usual


def attention_step(requests, queries, keys, **options):
    """With its plan. The check takes the last head of the last request."""
    pages = requests * -(-keys // 16)
    spec = sf.AttentionSpec(q_heads=32, kv_heads=8, head_dim=128, dtype=HALF, **options)
    attention = sf.PagedAttention(
        spec, sf.Limits(max_requests=requests, max_tokens=requests * queries, max_context=keys)
    )
    cache = sf.KVCache(*torch.randn(2, pages, 16, 8, 128, dtype=HALF, device=DEVICE))
    q, out = torch.randn(2, requests * queries, 32, 128, dtype=HALF, device=DEVICE)
    table = torch.randperm(pages, dtype=torch.int32, device=DEVICE).view(requests, -1)
    batch = sf.Batch(ints(range(requests + 1)) * queries, ints([keys] * requests), table, max_query_len=queries)

    def check():
        k, v = (pool[table[-1], :, -1:].flatten(0, 1)[:keys] for pool in (cache.k, cache.v))
        reference.assert_close(out[-queries:, -1:], reference.attention(q[-queries:, -1:], k, v)[0])

    return lambda: (attention.plan(batch), attention(q, cache, out=out)), check


@pytest.mark.parametrize(("queries", "batch_invariant"), [(1, False), (1, True), (128, False)])
def test_a_context_of_a_million_tokens(queries, batch_invariant):
    def prepare(keys):
        return attention_step(1, queries, keys, batch_invariant=batch_invariant)

    assert_linear(prepare, 100_000, 1_000_000)


def test_4096_requests():
    assert_linear(lambda requests: attention_step(requests, 1, 1024), 410, 4096)


@pytest.mark.parametrize("filters", [{"top_k": 20, "top_p": 0.95}, {"top_p": 0.9}], ids=["top-k+top-p", "top-p"])
def test_2560_sampled_rows(filters):
    row = make_row("zipf", 151_936)

    def prepare(rows):
        sampler, logits = sf.Sampler(len(row), rows), row.repeat(rows, 1)
        seeds, out = ints([range(rows)] * 2, torch.int64)

        def check():
            assert bounds(row, **filters)[1][out.cpu()].all()

        return lambda: sampler(logits, out=out, seeds=seeds, **filters), check

    assert_linear(prepare, 256, 2560)


# These layers have no limit, so that each call allocates its workspace. The checks take the last 64 tokens.


@pytest.mark.parametrize("form", ["dense", "block-dynamic", "nvfp4", "int4g128"])
def test_a_linear_layer_with_20_480_tokens(form):
    case = Case(form, 4096, 4096)
    layer = case.layer(max_tokens=None, batch_invariant=form == "dense")  # or cuBLAS would have it

    def prepare(tokens):
        x, out = case.inputs(tokens), randn(tokens, 4096)
        return lambda: layer(x, out), lambda: case.assert_matches(x[-64:], out[-64:])

    assert_linear(prepare, 2048, 20_480)


def experts_step(case, tokens):
    layer, inputs, out = case.layer(max_tokens=None), case.inputs(tokens), randn(tokens, case.hidden)
    return lambda: layer(*inputs, out), lambda: case.assert_matches(*(each[-64:] for each in (*inputs, out)))


@pytest.mark.parametrize("form", ["dense", "block-dynamic", "nvfp4"])
def test_experts_with_40_960_tokens(form):
    case = ExpertsCase(form, 64, 8, 2048, 768)
    assert_linear(lambda tokens: experts_step(case, tokens), 4096, 40_960)


def test_a_thousand_experts():
    assert_linear(lambda count: experts_step(ExpertsCase("block-dynamic", count, 8, 1024, 256), 2048), 100, 1000)


def test_a_norm_and_an_activation_with_81_920_tokens():
    norm, activation = sf.RMSNorm(randn(4096)), sf.GatedActivation()

    def prepare(tokens):
        x, normed, out = randn(3, tokens, 4096)

        def check():
            small.assert_rounded_once(normed[-64:], small.norm(x[-64:], norm.weight))
            assert torch.equal(out[-64:], activation(normed[-64:], x[-64:]))

        return lambda: activation(norm(x, normed), x, out), check

    assert_linear(prepare, 8192, 81_920)
