"""At ten times the usual size, results are right and time grows no faster than the work."""

import os

import pytest
import torch

import surefoot as sf
from surefoot.tuning.timing import graph_times
from tests.attention import reference
from tests.sampling.reference import bounds
from tests.sampling.rows import make_row
from tests.support import DEVICE, HALF, capture, ints

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs an idle GPU")]

NOISE = 1.03  # between medians of the same graph


def assert_linear(prepare, usual, large):
    """``prepare(size)`` gives a step, and a check of its result."""
    prepared = {size: prepare(size) for size in (usual, large)}
    times = graph_times({size: capture(step) for size, (step, _) in prepared.items()}, 1, 9, lambda: None)
    print("µs by size:", {size: time.median for size, time in times.items()})
    for _, check in prepared.values():
        check()
    assert times[large].median / times[usual].median < NOISE * large / usual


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
