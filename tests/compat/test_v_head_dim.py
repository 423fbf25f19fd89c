"""Both libraries' calls with a V of another head size, against float64."""

import math

import pytest
import torch

import surefoot as sf
from surefoot.compat import flashinfer
from surefoot.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention import reference
from tests.compat.steps import Step, randn, tiny_workspace
from tests.support import DEVICE, ints

MIXED = [(20, 20), (1, 49), (7, 40)]
#: DeepSeek's; a wider V; and padding of K alone, of V alone, and of both to the same size.
SIZES = [(192, 128), (32, 64), (36, 16), (32, 20), (38, 34)]


def step_of(requests, head_dim, v_head_dim):
    """With its paged K and V, as a pair."""
    step = Step(requests, dim=max(head_dim, v_head_dim))
    step.dim = head_dim
    step.q, step.k, step.v, k_pool, v_pool = (
        tensor[..., :size].contiguous()
        for tensor, size in [
            (step.q, head_dim),
            (step.k, head_dim),
            (step.v, v_head_dim),
            (step.pool[:, 0], head_dim),
            (step.pool[:, 1], v_head_dim),
        ]
    )
    return step, (k_pool, v_pool)


@pytest.mark.parametrize("sizes", SIZES)
def test_flash_attn_dense_and_ragged(sizes):
    step, _ = step_of(MIXED, *sizes)
    edges = step.qo_indptr, step.kv_indptr
    out, lse = flash_attn_varlen_func(step.q, step.k, step.v, *edges, causal=True, return_softmax_lse=True)
    step.assert_matches(out, lse.T / math.log(2))

    step, _ = step_of([(9, 30)], *sizes)
    out = randn(1, 9, 4, sizes[1])
    assert flash_attn_func(step.q[None], step.k[None], step.v[None], out=out) is out
    step.assert_matches(out[0], causal=False)


@pytest.mark.parametrize("sizes", SIZES)
def test_flash_attn_appends_to_the_caller_s_cache(sizes):
    step, _ = step_of([(2, 30)], *sizes)
    k_cache, v_cache = step.k[None].clone(), step.v[None].clone()
    k_cache[:, 28:], v_cache[:, 28:] = math.nan, math.nan
    new = step.k[None, 28:], step.v[None, 28:]
    out = flash_attn_with_kvcache(step.q[None], k_cache, v_cache, *new, cache_seqlens=28, causal=True)
    step.assert_matches(out[0])
    assert torch.equal(k_cache[0], step.k)
    assert torch.equal(v_cache[0], step.v)


def test_flash_attn_merges_a_window_to_the_right():
    q, k, v = (randn(1, 12, 2, size, dtype=torch.float32) for size in (32, 32, 20))
    expected, _ = reference.attention(q[0], k[0], v[0], window=4, key_stops=torch.arange(12, device=DEVICE) + 3)
    reference.assert_close(flash_attn_func(q, k, v, window_size=(3, 2))[0], expected)


@pytest.mark.usefixtures("any_backend")
def test_flashinfer_s_prefill_calls():
    step, pools = step_of(MIXED, 192, 128)
    options = {"head_dim_vo": 128, "causal": True}
    ragged = step.plan_ragged(flashinfer.BatchPrefillWithRaggedKVCacheWrapper(tiny_workspace(), "HND"), **options)
    step.assert_matches(*ragged.run_return_lse(step.q, *step.ragged("HND")))
    paged = step.plan_prefill(flashinfer.BatchPrefillWithPagedKVCacheWrapper(tiny_workspace()), **options)
    step.assert_matches(paged.run(step.q, pools, out=randn(28, 4, 128)))
    attention = flashinfer.BatchAttention(device=DEVICE)
    attention.plan(step.qo_indptr, step.indptr, step.indices, step.lengths, 4, 2, 192, 128, 16, True, **step.types)
    step.assert_matches(*attention.run(step.q, pools))
    step, _ = step_of([(9, 50)], 192, 128)
    step.assert_matches(*flashinfer.single_prefill_with_kv_cache_return_lse(step.q, step.k, step.v, causal=True))


def test_flashinfer_s_single_decode():
    step, _ = step_of([(1, 50)], 64, 32)
    step.assert_matches(flashinfer.single_decode_with_kv_cache(step.q[0], step.k, step.v)[None])


def test_flashinfer_appends_to_a_pair():
    step, expected = step_of(MIXED, 64, 32)
    pools = [torch.full_like(pool, math.nan) for pool in expected]
    places = flashinfer.get_batch_indices_positions(step.kv_indptr, step.lengths, len(step.k))
    flashinfer.append_paged_kv_cache(step.k, step.v, *places, pools, step.indices, step.indptr, step.last)
    torch.testing.assert_close(pools, list(expected), atol=0, rtol=0, equal_nan=True)


def test_a_v_or_an_output_of_a_size_that_was_not_asked_for_is_refused():
    step, pools = step_of([(1, 20)], 64, 32)
    decode = step.plan_decode(flashinfer.BatchDecodeWithPagedKVCacheWrapper(tiny_workspace()))
    ragged = step.plan_ragged(flashinfer.BatchPrefillWithRaggedKVCacheWrapper(tiny_workspace()), head_dim_vo=32)
    lists = ints([0]), ints([0]), pools, step.indices, step.indptr, step.last
    for name, call in [
        ("cache.v", lambda: decode.run(step.q, pools)),
        ("cache.v", lambda: ragged.run(step.q, step.k, step.k)),
        ("out", lambda: ragged.run(step.q, step.k, step.v, out=step.q)),
        ("out", lambda: flash_attn_func(step.q[None], step.k[None], step.v[None], out=step.q[None])),
        ("append_value", lambda: flashinfer.append_paged_kv_cache(step.k[:1], step.k[:1], *lists)),
    ]:
        with pytest.raises(sf.InputError, match=f"{name} has shape"):
            call()
