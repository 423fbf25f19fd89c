"""FlashInfer's attention calls, against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.compat import flashinfer
from tests.attention import reference
from tests.compat.steps import Step, randn, tiny_workspace
from tests.support import DEVICE, HALF, HAS_GPU, Guarded, capture, floats, ints

DECODES = [(1, 70), (1, 16), (1, 1), (1, 33)]
MIXED = [(20, 20), (1, 49), (0, 5), (7, 40)]
#: FlashInfer's options, and the reference's for the same.
SCORINGS = {
    "plain": ({}, {}),
    "window": ({"window_left": 9, "sm_scale": 0.3}, {"window": 10, "scale": 0.3}),
    "softcap": ({"logits_soft_cap": 2.0}, {"softcap": 2.0}),
}


def decode(layout="NHD", **options):
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(tiny_workspace(), layout, **options)


def prefill(layout="NHD", **options):
    return flashinfer.BatchPrefillWithPagedKVCacheWrapper(tiny_workspace(), layout, **options)


def ragged(layout="NHD", **options):
    return flashinfer.BatchPrefillWithRaggedKVCacheWrapper(tiny_workspace(), layout, **options)


@pytest.mark.usefixtures("any_backend")
@pytest.mark.parametrize(("layout", "paired"), [("NHD", False), ("HND", True)])
def test_every_wrapper_on_the_kernels(layout, paired):
    step = Step(DECODES)
    step.assert_matches(*step.plan_decode(decode(layout)).run(step.q, step.cache(layout, paired), return_lse=True))
    step = Step(MIXED)
    cache = step.cache(layout, not paired)
    step.assert_matches(*step.plan_prefill(prefill(layout), causal=True).run_return_lse(step.q, cache))
    step.assert_matches(*step.plan_ragged(ragged(layout), causal=True).run_return_lse(step.q, *step.ragged(layout)))
    attention = flashinfer.BatchAttention(layout, DEVICE)
    attention.plan(step.qo_indptr, step.indptr, step.indices, step.lengths, 4, 2, 64, 64, 16, True, **step.types)
    step.assert_matches(*attention.run(step.q, cache))


@pytest.mark.parametrize("scoring", SCORINGS)
def test_scoring_in_plan_in_forward_and_in_the_single_calls(scoring):
    theirs, ours = SCORINGS[scoring]
    step = Step(DECODES)
    step.assert_matches(step.plan_decode(decode(), **theirs).run(step.q, step.pool), **ours)
    step.assert_matches(*step.plan_decode(decode()).forward_return_lse(step.q, step.pool, **theirs), **ours)
    step, theirs = Step(MIXED), {"causal": True, **theirs}
    step.assert_matches(step.plan_prefill(prefill(), **theirs).run(step.q, step.pool), **ours)
    step.assert_matches(step.plan_prefill(prefill()).forward(step.q, step.pool, **theirs), **ours)
    step.assert_matches(step.plan_ragged(ragged()).forward(step.q, step.k, step.v, **theirs), **ours)
    step = Step([(9, 50)])
    step.assert_matches(*flashinfer.single_prefill_with_kv_cache_return_lse(step.q, step.k, step.v, **theirs), **ours)
    step = Step([(1, 50)])
    out, lse = flashinfer.single_decode_with_kv_cache(
        step.q[0], *step.ragged("HND"), "HND", return_lse=True, **SCORINGS[scoring][0]
    )
    step.assert_matches(out[None], lse[None], **ours)


def test_a_softcap_given_to_run_lasts_one_call():
    step, attention = Step(MIXED), flashinfer.BatchAttention(device=DEVICE)
    lists = step.qo_indptr, step.indptr, step.indices, step.lengths
    attention.plan(*lists, 4, 2, 64, 64, 16, True, logits_soft_cap=30.0, **step.types)
    step.assert_matches(*attention.run(step.q, step.pool, logits_soft_cap=2.0), softcap=2.0)
    step.assert_matches(*attention.run(step.q, step.pool), softcap=30.0)


@pytest.mark.gpu
def test_lists_on_the_cpu_are_planned_without_waiting():
    step, wrappers = Step(DECODES), (decode(), prefill())
    step.qo_indptr, step.indptr, step.last = (x.cpu().pin_memory() for x in (step.qo_indptr, step.indptr, step.last))
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            step.plan_decode(wrappers[0])
            step.plan_prefill(wrappers[1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    step.last.zero_()
    for wrapper in wrappers:
        step.assert_matches(wrapper.run(step.q, step.pool))


def test_prefill_is_not_causal_unless_asked():
    step = Step([(9, 50)])
    step.assert_matches(step.plan_prefill(prefill()).run(step.q, step.pool), causal=False)
    step.assert_matches(flashinfer.single_prefill_with_kv_cache(step.q, step.k, step.v), causal=False)


@settings(max_examples=25)
@given(
    steps=st.lists(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40)), min_size=1, max_size=9), max_size=3),
    page_size=st.sampled_from([16] if HAS_GPU else [1, 5, 16]),
    layout=st.sampled_from(["NHD", "HND"]),
    paired=st.booleans(),
)
def test_one_wrapper_serves_any_run_of_steps(steps, page_size, layout, paired):
    wrapper = prefill(layout)
    for requests in steps:
        step = Step(requests, page_size=page_size)
        step.plan_prefill(wrapper, causal=True)
        step.assert_matches(*wrapper.run(step.q, step.cache(layout, paired), return_lse=True))


def test_an_fp8_cache_with_scales():
    step = Step(DECODES, kv_dtype=torch.float8_e4m3fn)
    out = step.plan_decode(decode()).run(step.q, step.pool, q_scale=2.0, k_scale=0.5, v_scale=0.25)
    step.assert_matches(out, scale=2 / 8, k_scale=0.5, v_scale=0.25)


def test_sinks_come_and_go_under_one_plan():
    step, sinks = Step(DECODES), randn(4, dtype=torch.float32)
    wrapper = step.plan_decode(decode())
    step.assert_matches(wrapper.run(step.q, step.pool, sinks=sinks), sinks=sinks)
    step.assert_matches(wrapper.run(step.q, step.pool))


def test_alibi_has_the_paper_s_slopes():
    step = Step(DECODES, heads=(6, 2))
    out = step.plan_decode(decode(), pos_encoding_mode="ALIBI").run(step.q, step.pool)
    step.assert_matches(out, alibi_slopes=floats([2.0**-n for n in (2, 4, 6, 8, 1, 3)]))


def test_drafts_and_lists_on_the_cpu():
    step = Step([(3, 40), (3, 3)])
    step.indptr, step.last = step.indptr.cpu(), step.last.cpu().long()
    step.assert_matches(step.plan_decode(decode(), q_len_per_req=3).run(step.q, step.pool))


def test_pages_of_one_token_may_lack_that_dimension():
    step = Step(DECODES, page_size=1)
    wrapper = step.plan_decode(decode())
    step.assert_matches(wrapper.run(step.q, step.pool[:, :, 0]))
    step.assert_matches(wrapper.run(step.q, (step.pool[:, 0, 0], step.pool[:, 1, 0])))


def test_the_caller_s_buffers_are_filled_in_any_base_and_layout():
    step = Step(MIXED)
    wrapper, out, lse = step.plan_prefill(prefill(), causal=True), torch.empty_like(step.q), floats([[0] * 28] * 4)
    assert wrapper.run(step.q, step.pool, out=out, lse=lse, lse_base="ln", lse_layout="HN") is out
    step.assert_matches(out, lse.T / math.log(2))


def test_the_workspace_is_never_touched():
    step, workspace = Step([(1, 3000)] * 2), Guarded((64,), torch.uint8)
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace.tensor)
    step.assert_matches(step.plan_decode(wrapper).run(step.q, step.pool))
    assert workspace.intact()
    assert (workspace.tensor == 0xFF).all()


@pytest.mark.parametrize("switch", [{"disable_split_kv": True}, {"fixed_split_size": 64}])
def test_their_ways_to_invariance_select_ours(switch):
    step = Step([(1, 1500), (1, 40)])
    out = step.plan_decode(decode(), **switch).run(step.q, step.pool)
    batch = sf.Batch(ints([0, 1]), ints([1500]), step.indices[None])
    alone = sf.paged_attention(step.q[:1], sf.KVCache(*step.pool.unbind(1)), batch, batch_invariant=True)
    assert torch.equal(out[:1], alone)


def replayer(run):
    """Without a GPU, the buffers for graphs are still exercised."""
    run()
    return capture(run).replay if HAS_GPU else run


def test_a_decode_graph_follows_later_plans():
    buffers = ints([0] * 4), ints([0] * 200), ints([0] * 3)
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(tiny_workspace(), *buffers)
    first = Step([(1, 1)] * 3, pages=200)
    first.plan_decode(wrapper)
    out = torch.empty_like(first.q)
    replay = replayer(lambda: wrapper.run(first.q, first.pool, out=out))
    for lengths in ([2500, 7, 100], [16, 17, 300]):
        step = Step([(1, length) for length in lengths], pages=200)
        first.q[:], first.pool[:] = step.q, step.pool
        step.plan_decode(wrapper)
        replay()
        step.assert_matches(out)
    assert torch.equal(buffers[0], step.indptr)
    with pytest.raises(sf.InputError, match="has 4 entries, and this plan has 3"):
        Step([(1, 5)] * 2).plan_decode(wrapper)
    with pytest.raises(sf.InputError, match="paged_kv_indices_buffer has 200 entries"):
        Step([(1, 1600)] * 3).plan_decode(wrapper)


@pytest.mark.parametrize("is_paged", [True, False])
def test_a_prefill_graph_follows_later_plans(is_paged):
    if is_paged:
        buffers = ints([0] * 3), ints([0] * 3), ints([0] * 40), ints([0] * 2)
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(tiny_workspace(), "NHD", True, *buffers)
    else:
        wrapper = ragged(use_cuda_graph=True, qo_indptr_buf=ints([0] * 3), kv_indptr_buf=ints([0] * 3))
    plan = Step.plan_prefill if is_paged else Step.plan_ragged
    first = Step([(100, 300), (100, 200)], pages=40)
    plan(first, wrapper, causal=True)
    out, keys = torch.empty_like(first.q), (first.pool,) if is_paged else (first.k, first.v)
    replay = replayer(lambda: wrapper.run(first.q, *keys, out=out))
    for requests in ([(1, 90), (1, 3)], [(150, 160), (3, 300)]):
        step = Step(requests, pages=40)
        for name in ("q", "k", "v", "pool"):
            getattr(first, name)[: len(getattr(step, name))] = getattr(step, name)
        plan(step, wrapper, causal=True)
        replay()
        step.assert_matches(out[: len(step.q)])
    with pytest.raises(sf.InputError, match="201 query tokens, and the graphs have room for 200"):
        plan(Step([(200, 200), (1, 1)]), wrapper, causal=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"pos_encoding_mode": "ROPE_LLAMA"}, "pos_encoding_mode"),
        ({"pos_encoding_mode": "ALIBI", "causal": False}, "pos_encoding_mode"),
        ({"custom_mask": torch.ones(1)}, "custom_mask"),
        ({"packed_custom_mask": torch.ones(1)}, "packed_custom_mask"),
        ({"prefix_len_ptr": torch.ones(1)}, "prefix_len_ptr"),
        ({"window_left": 3, "causal": False}, "window_left"),
        ({"head_dim_vo": 36}, "v_head_dim is 36"),
        ({"o_data_type": torch.float32}, "o_data_type"),
        ({"q_data_type": torch.float8_e4m3fn}, "q_data_type"),
    ],
)
def test_what_plan_cannot_serve_is_named_and_leaves_no_plan(options, named):
    step = Step(MIXED)
    wrapper = step.plan_prefill(prefill())
    with pytest.raises(sf.InputError, match=named):
        step.plan_prefill(wrapper, **options)
    with pytest.raises(sf.InputError, match="no plan"):
        wrapper.run(step.q, step.pool)


def test_what_run_cannot_serve_is_named():
    step = Step(DECODES)
    wrapper = step.plan_decode(decode())
    refused = {
        "skip_softmax_threshold_scale_factor": lambda: wrapper.run(
            step.q, step.pool, skip_softmax_threshold_scale_factor=0.1
        ),
        "window_left is 3": lambda: wrapper.run(step.q, step.pool, window_left=3),
        "q requires grad": lambda: wrapper.run(step.q.clone().requires_grad_(), step.pool),
        "q has 3 tokens": lambda: wrapper.run(step.q[:3], step.pool),
        "paged_kv_cache has shape": lambda: wrapper.run(step.q, step.pool[:, 0]),
        "kv_layout": lambda: decode("HDN"),
        "jit_args": lambda: decode(jit_args=["mine"]),
        "custom_mask": lambda: flashinfer.single_prefill_with_kv_cache(step.q, step.k, step.v, custom_mask=step.q),
    }
    for named, call in refused.items():
        with pytest.raises(sf.InputError, match=named):
            call()


def test_value_checks_stop_a_request_from_reading_its_neighbour_s_page(monkeypatch):
    monkeypatch.setenv("SUREFOOT_CHECK", "1")
    step, wrapper = Step([(1, 32), (1, 9)]), flashinfer.BatchDecodeWithPagedKVCacheWrapper(tiny_workspace())
    step.assert_matches(step.plan_decode(wrapper).run(step.q, step.cache()))
    step.last[0] = 17
    with pytest.raises(sf.InputError, match=r"seq_lens\[0\] is 33.*last_page_len must be at most 16"):
        step.plan_decode(wrapper)
    step.indptr[2] = 1
    with pytest.raises(sf.InputError, match=r"indptr\[2\] is 1"):
        step.plan_decode(wrapper)


def test_speed_hints_are_accepted():
    step = Step(DECODES)
    wrapper = step.plan_decode(decode(use_tensor_cores=True, backend="fa2"), non_blocking=False, rope_theta=1e4)
    step.assert_matches(wrapper.run(step.q, step.pool, enable_pdl=True))


@pytest.mark.parametrize(("layout", "paired"), [("NHD", True), ("HND", False)])
def test_appending_fills_each_request_s_last_slots(layout, paired):
    step = Step(MIXED, junk=0)
    lengths = flashinfer.get_seq_lens(step.indptr, step.last, 16)
    assert lengths.tolist() == [20, 49, 5, 40]
    requests, positions = flashinfer.get_batch_indices_positions(step.qo_indptr, lengths, 28)
    assert requests.tolist() == [0] * 20 + [1] + [3] * 7
    assert positions.tolist() == [*range(20), 48, *range(33, 40)]

    expected, new = step.cache(layout, paired), step.kv_indptr[requests] + positions
    step.pool = step.pool.clone()
    step.pool[step.indices[step.indptr[requests] + positions // 16], :, positions % 16] = 0
    cache, lists = step.cache(layout, paired), (step.indices, step.indptr, step.last)
    flashinfer.append_paged_kv_cache(step.k[new], step.v[new], requests, positions, cache, *lists, layout)
    torch.testing.assert_close(cache, expected, atol=0, rtol=0)


def test_a_token_outside_its_request_s_pages_is_not_written():
    step = Step(DECODES, junk=0)
    before, (k, v) = step.pool.clone(), randn(2, 4, 2, 64)
    places = ints([1, -1, 4, 0]), ints([16, 0, 0, -1])
    flashinfer.append_paged_kv_cache(k, v, *places, step.pool, step.indices, step.indptr, step.last)
    assert torch.equal(step.pool, before)


@pytest.mark.parametrize("parts", [1, 2, 5])
def test_states_over_parts_of_the_keys_merge_into_the_whole(parts):
    q, k, v = randn(3, 30, 4, 64, dtype=torch.float64)
    states = [reference.attention(q, *part, causal=False) for part in zip(k.chunk(parts), v.chunk(parts), strict=True)]
    outs, lses = (torch.stack(side, dim=1).float() for side in zip(*states, strict=True))
    lses, (expected_out, expected_lse) = lses / math.log(2), reference.attention(q, k, v, causal=False)

    out, lse = outs[:, 0].clone(), lses[:, 0].clone()
    for part in range(1, parts):
        flashinfer.merge_state_in_place(out, lse, outs[:, part], lses[:, part])
    for merged_out, merged_lse in ((out, lse), flashinfer.merge_states(outs, lses)):
        reference.assert_close(merged_out, expected_out)
        reference.assert_lse_close(merged_lse, expected_lse / math.log(2))


def test_merging_nothing_and_merging_under_a_mask():
    out, lse = flashinfer.merge_states(randn(3, 0, 4, 64), randn(3, 0, 4, dtype=torch.float32))
    assert (out.dtype, out.abs().max(), lse.max()) == (HALF, 0, -math.inf)
    assert flashinfer.merge_states(randn(0, 3, 4, 64), randn(0, 3, 4))[0].shape == (0, 4, 64)

    (v, other), s = randn(2, 2, 4, 64), floats([[0] * 4] * 2)
    untouched = v[1].clone()
    flashinfer.merge_state_in_place(v, s, other, s.clone(), mask=ints([1, 0]).bool())
    assert torch.equal(v[1], untouched)
    torch.testing.assert_close(s, floats([[1] * 4, [0] * 4]))
