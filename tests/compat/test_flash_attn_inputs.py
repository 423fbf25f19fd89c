"""What flash-attn takes and our own calls do not: its windows, head dims, strides and keywords, and its LSE."""

import math

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.compat import flash_attn
from surefoot.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from tests.attention import reference
from tests.compat.steps import Step, randn
from tests.support import DEVICE, HAS_GPU, capture, floats, ints

SLOPES = floats([0.5, 0.25, 0.1, 0.01])
on_each_backend = pytest.mark.usefixtures("each_backend")


def expected(q, k, v, window_size=(-1, -1), alibi_slopes=None):
    """One request in float64, from the definitions in flash-attn's docstring and its causal kernel's ALiBi."""
    (left, right), keys = window_size, torch.arange(len(k), device=DEVICE)
    ahead = keys - torch.arange(len(k) - len(q), len(k), device=DEVICE)[:, None]
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) / math.sqrt(q.shape[2])
    if alibi_slopes is not None:
        scores += alibi_slopes.double()[:, None, None] * (keys if (left, right) == (-1, 0) else -ahead.abs())
    hidden = ((-ahead > left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1)


def assert_matches(out, lse, requests, **meaning):
    """``out`` and ``lse`` are ragged, and ``requests`` are each a q, k and v."""
    outs, lses = zip(*(expected(*request, **meaning) for request in requests), strict=True)
    reference.assert_close(out, torch.cat(outs))
    reference.assert_lse_close(lse, torch.cat(lses, dim=1))


def requests_of(step):
    queries, keys = ([request[side] for request in step.requests] for side in (0, 1))
    return list(zip(step.q.split(queries), step.k.split(keys), step.v.split(keys), strict=True))


def ragged(step, bounds=(99, 99), **options):
    lists = step.qo_indptr, step.kv_indptr
    return flash_attn_varlen_func(step.q, step.k, step.v, *lists, *bounds, return_softmax_lse=True, **options)


def assert_every_call_matches(q, k, v, options, **meaning):
    (batch, queries), keys, requests = q.shape[:2], k.shape[1], list(zip(q, k, v, strict=True))
    for out, lse in (
        flash_attn_func(q, k, v, return_attn_probs=True, **options)[:2],
        flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **options),
    ):
        assert_matches(out.flatten(0, 1), torch.cat(list(lse), dim=1), requests, **meaning)
    flat, edges = [x.flatten(0, 1) for x in (q, k, v)], ints(list(range(batch + 1)))
    result = flash_attn_varlen_func(
        *flat, edges * queries, edges * keys, queries, keys, return_attn_probs=True, **options
    )
    assert_matches(*result[:2], requests, **meaning)


@on_each_backend
@pytest.mark.parametrize(
    "window_size",
    [torch.tensor([9, 0]), tuple(torch.tensor([9, 0])), numpy.array([9, 0])],
    ids=["tensor", "two tensors", "array"],
)
def test_a_window_may_be_a_tensor(window_size):
    q, (k, v) = randn(1, 5, 4, 64), randn(2, 1, 20, 2, 64)
    assert_every_call_matches(q, k, v, {"window_size": window_size}, window_size=(9, 0))


@on_each_backend
@pytest.mark.parametrize("queries", [5, 30])  # 30 is more than the window reaches, which flash-attn overlooks
def test_a_window_wider_than_the_keys_is_none(queries):
    q, (k, v) = randn(2, queries, 4, 64), randn(2, 2, 12, 2, 64)
    assert_every_call_matches(q, k, v, {"window_size": (12, 12)})


@on_each_backend
@pytest.mark.parametrize(("window_size", "slopes"), [((2, 2), None), ((3, -1), SLOPES), ((-1, 1), SLOPES)])
def test_a_window_may_reach_to_the_right(window_size, slopes):
    q, (k, v) = randn(2, 6, 4, 64), randn(2, 2, 9, 2, 64)
    options = {"window_size": window_size, "alibi_slopes": slopes}
    assert_every_call_matches(q, k, v, options, **options)


@on_each_backend
@pytest.mark.parametrize("requests", [[(6, 6)], [(2, 9), (0, 4), (1, 7)]], ids=["six", "as many as requests"])
def test_a_bound_never_changes_a_result(requests):
    step = Step(requests)
    first, *rest = (ragged(step, bounds, window_size=(2, 2)) for bounds in ((1, 1), (1, 9), (6, 9), (None, None)))
    assert_matches(*first, requests_of(step), window_size=(2, 2))
    torch.testing.assert_close(rest, [first] * 3, atol=0, rtol=0)


@settings(max_examples=60)
@given(
    requests=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), max_size=3),
    window_size=st.tuples(st.integers(-1, 19), st.integers(-1, 19)),
    has_alibi=st.booleans(),
    is_paged=st.booleans(),
)
def test_any_window_over_any_lengths(requests, window_size, has_alibi, is_paged):
    step = Step([*requests, (2, 20)], page_size=16 if HAS_GPU else 4)
    options = {"window_size": window_size, "alibi_slopes": SLOPES if has_alibi else None}
    if is_paged:
        pages = torch.nn.utils.rnn.pad_sequence(step.indices.split(step.indptr.diff().tolist()), batch_first=True)
        lists = {"cu_seqlens_q": step.qo_indptr, "cache_seqlens": step.lengths, "page_table": pages}
        result = flash_attn_with_kvcache(step.q, *step.pool.unbind(1), return_softmax_lse=True, **lists, **options)
    else:
        result = ragged(step, **options)
    assert_matches(*result, requests_of(step), **options)


def test_one_split_is_batch_invariant_with_a_two_sided_window():
    q, k, v = randn(3, 46, 2, 64)
    options = {"window_size": (8, 8), "num_splits": 1}
    alone = flash_attn_varlen_func(q[:6], k[:6], v[:6], ints([0, 6]), ints([0, 6]), 6, 6, **options)
    together = flash_attn_varlen_func(q, k, v, ints([0, 6, 46]), ints([0, 6, 46]), 40, 40, **options)
    assert torch.equal(alone, together[:6])


def test_a_paged_fp8_cache_is_served_only_without_scales():
    q, (k, v) = randn(1, 2, 64), randn(2, 1, 16, 2, 64).to(torch.float8_e5m2)
    arguments = q, k, v, ints([0, 1]), ints([0, 9]), 1, 9
    out = flash_attn_varlen_func(*arguments, block_table=ints([[0]]))
    reference.assert_close(out, reference.attention(q, k[0, :9], v[0, :9])[0])
    with pytest.raises(sf.InputError, match="no scales"):
        flash_attn_varlen_func(*arguments, block_table=ints([[0]]), k_descale=floats([2]))


def test_a_two_sided_window_compiles_whole():
    torch.compiler.reset()
    step, attend = Step([(6, 9), (2, 3)]), torch.compile(ragged, fullgraph=True, backend="aot_eager")
    assert_matches(*attend(step, (1, 1), window_size=(2, 2)), requests_of(step), window_size=(2, 2))


@pytest.mark.gpu
def test_a_two_sided_window_in_a_graph_follows_later_lengths():
    step, results = Step([(1, 9), (1, 9)]), []
    ragged(step, (1, 9), window_size=(2, 2))
    graph = capture(lambda: results.extend(ragged(step, (1, 9), window_size=(2, 2))))
    step.requests, step.qo_indptr[1] = [(2, 9), (0, 9)], 2
    graph.replay()
    assert_matches(*results, requests_of(step), window_size=(2, 2))


@on_each_backend
@pytest.mark.parametrize(("head_dim", "stride"), [(100, 1), (64, 2)])
def test_any_head_dim_and_last_stride(head_dim, stride):
    q, (k, v) = randn(2, 5, 4, head_dim * stride)[..., ::stride], randn(2, 2, 20, 2, head_dim * stride)[..., ::stride]
    assert_every_call_matches(q, k, v, {"causal": True}, window_size=(-1, 0))


@on_each_backend
@pytest.mark.parametrize(("head_dim", "stride"), [(100, 1), (64, 2), (64, 1)])
def test_any_cache_is_appended_to_in_place(head_dim, stride):
    with torch.inference_mode():
        storage = randn(2, 2, 20, 2, head_dim * stride)
    q, new, after = randn(2, 1, 4, head_dim), randn(2, 2, 1, 2, head_dim * stride)[..., ::stride], storage.clone()
    caches = after[..., ::stride]
    caches[:, 0, 7], caches[:, 1, 19] = new[:, 0, 0], new[:, 1, 0]
    options = {"cache_seqlens": ints([7, 19]), "return_softmax_lse": True}
    out, lse = flash_attn_with_kvcache(q, *storage[..., ::stride], *new, **options)
    assert torch.equal(storage, after)
    assert_matches(out[:, 0], lse[..., 0].T, [(q[0], *caches[:, 0, :8]), (q[1], *caches[:, 1])])


def test_padding_hides_no_difference_in_head_dims():
    wide, narrow = randn(1, 2, 4, 100), randn(1, 2, 4, 98)
    for name, tensors in {"q": (narrow, wide, wide), "v": (wide, wide, wide, wide, narrow)}.items():
        with pytest.raises(sf.InputError, match=f"{name} has shape"):
            flash_attn_with_kvcache(*tensors, cache_seqlens=0)


@on_each_backend
@pytest.mark.parametrize(
    ("options", "window_size"),
    [({"causal": True}, (-1, 0)), ({"window_size": (-1, 0)}, (-1, 0)), ({"window_size": (9, 0)}, (9, 0))],
)
def test_the_lse_with_alibi_is_flash_attn_s(options, window_size):
    q, (k, v) = randn(2, 5, 4, 64), randn(2, 2, 20, 2, 64)
    assert_every_call_matches(q, k, v, options | {"alibi_slopes": SLOPES}, window_size=window_size, alibi_slopes=SLOPES)


def test_with_alibi_a_window_as_long_as_the_keys_gives_the_causal_lse_or_is_refused():
    step, options = Step([(5, 20)]), {"window_size": (20, 0), "alibi_slopes": SLOPES}
    out, lse, _ = flash_attn_func(step.q[None], step.k[None], step.v[None], return_attn_probs=True, **options)
    assert_matches(out[0], lse[0], requests_of(step), window_size=(-1, 0), alibi_slopes=SLOPES)
    with pytest.raises(sf.InputError, match="LSE then depends on that bound"):
        ragged(step, (5, 20), **options)


@on_each_backend
def test_a_call_as_vllm_makes_it():
    step, sinks, ones = Step([(3, 64), (1, 50)]), randn(4), floats([1]).expand(2, 2)
    out, lists = torch.empty_like(step.q), {"cu_seqlens_q": step.qo_indptr, "seqused_k": step.lengths}
    options = {"max_seqlen_q": 3, "max_seqlen_k": 64, "causal": True, "window_size": None, "s_aux": sinks}
    options |= {"scheduler_metadata": flash_attn.get_scheduler_metadata(2, 3, 64), "fa_version": 3, "num_splits": 0}
    options |= {"q_descale": ones, "k_descale": ones, "v_descale": ones, "cp_world_size": 1, "cp_rank": 0, "q_v": None}
    table, cache = step.indices.view(2, 4), step.pool.unbind(1)
    found, lse = flash_attn_varlen_func(
        step.q, *cache, block_table=table, out=out, return_softmax_lse=True, **lists, **options
    )
    assert found is out
    step.assert_matches(out, lse.T / math.log(2), sinks=sinks)


@on_each_backend
def test_calls_as_flash_attention_3_takes_them():
    step, hints = Step([(3, 64), (1, 50)]), {"pack_gqa": True, "sm_margin": 8, "attention_chunk": 0, "causal": True}
    lists = {"cu_seqlens_q": step.qo_indptr, "cu_seqlens_k_new": step.kv_indptr, "cache_seqlens": step.lengths}
    table, cache = step.indices.view(2, 4), step.pool.unbind(1)
    step.assert_matches(flash_attn_with_kvcache(step.q, *cache, page_table=table, max_seqlen_q=3, **lists, **hints))

    used = [(q, k[:length], v[:length]) for (q, k, v), length in zip(requests_of(step), (10, 33), strict=True)]
    assert_matches(*ragged(step, seqused_k=ints([10, 33]), **hints), used, window_size=(-1, 0))


def test_numpy_s_scalars_count_as_python_s():
    q, k, v = randn(3, 1, 5, 4, 64)
    options = {"dropout_p": 0.0, "softmax_scale": 0.5, "causal": True, "softcap": 2.0, "num_splits": 1}
    kinds = {float: numpy.float32, bool: numpy.bool_, int: numpy.int64}
    scalars = {name: kinds[type(value)](value) for name, value in options.items()}
    assert torch.equal(flash_attn_func(q, k, v, **scalars), flash_attn_func(q, k, v, **options))


@pytest.mark.parametrize(
    "keyword",
    [{"seqused_q": ints([5])}, {"qv": ints([0])}, {"attention_chunk": 8}, {"cp_world_size": 2}, {"casual": 0}],
)
def test_every_call_refuses_other_keywords_by_name(keyword):
    step = Step([(5, 5)])
    dense = step.q[None], step.k[None], step.v[None]
    for call, arguments in ((flash_attn_func, dense), (flash_attn_with_kvcache, dense), (ragged, [step])):
        with pytest.raises(sf.InputError, match=f"{next(iter(keyword))} is given"):
            call(*arguments, **keyword)


def test_keywords_that_conflict_or_are_missing_are_named():
    (q, k, v), edges, table = randn(3, 1, 5, 4, 64), ints([0, 5]), ints([[0]])
    refused = {
        "block_table and page_table": lambda: flash_attn_with_kvcache(q, k, v, block_table=table, page_table=table),
        "cu_seqlens_k_new": lambda: flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=0, cu_seqlens_k_new=edges),
        "cu_seqlens_k is missing": lambda: flash_attn_varlen_func(q[0], k[0], v[0], edges, seqused_k=edges[1:]),
        "s_aux gives the sinks a second time": lambda: flash_attn_func(q, k, v, sinks=SLOPES, s_aux=SLOPES),
        "out has shape": lambda: flash_attn_func(q, k, v, out=q[0]),
        "flash_attn_qkvpacked_func is used": lambda: flash_attn.flash_attn_qkvpacked_func,
    }
    for named, call in refused.items():
        with pytest.raises(sf.InputError, match=named):
            call()
