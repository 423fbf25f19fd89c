"""`route` chooses what a float64 sort does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.ops.moe.exports import few_logits
from tests.linear.case import randn, same_bits
from tests.moe.reference import route_token
from tests.support import DEVICE, HALF, HAS_GPU, Guarded, capture, floats, no_waiting_or_allocating

FAMILIES = {
    "mixtral": (8, {"top_k": 2}),
    "qwen3": (128, {"top_k": 8}),
    "olmoe": (64, {"top_k": 8, "renormalize": False}),
    "deepseek-v2": (160, {"top_k": 6, "renormalize": False, "groups": 8, "top_groups": 3, "scale": 16.0}),
    "deepseek-v3": (256, {"top_k": 8, "scoring": "sigmoid", "bias": True, "groups": 8, "top_groups": 4, "scale": 2.5}),
    "kimi": (384, {"top_k": 8, "scoring": "sigmoid", "bias": True, "scale": 2.827}),
    "the limits": (1024, {"top_k": 64, "bias": True, "groups": 4, "top_groups": 2}),
    "one expert": (1, {"top_k": 1}),
}


def assert_routes(logits, backend, **options):
    ids, weights = sf.route(logits, backend=backend, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    expected = [route_token(row, **options) for row in logits.cpu()]
    assert ids.tolist() == [each for each, _ in expected]
    torch.testing.assert_close(weights, floats([each for _, each in expected]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_families_rules(backend, family, dtype):
    """In 16 bits many logits tie."""
    experts, options = FAMILIES[family]
    bias = {"bias": randn(experts).to(dtype) / 16} if "bias" in options else {}
    assert_routes(randn(16 if HAS_GPU else 2, experts + 3).to(dtype)[:, 3:], backend, **options | bias)


@settings(max_examples=200 if HAS_GPU else 25)
@given(
    data=st.data(), groups=st.integers(1, 6), size=st.integers(1, 7), scoring=st.sampled_from(["softmax", "sigmoid"])
)
def test_ties_go_to_the_lower_expert_and_the_lower_group(backend, data, groups, size, scoring):
    values = st.lists(st.sampled_from([-1.0, -0.0, 0.0, 2.0]), min_size=groups * size, max_size=groups * size)
    top_groups, logits = data.draw(st.integers(1, groups)), floats([data.draw(values)])
    options = {"top_k": data.draw(st.integers(1, top_groups * size)), "groups": groups, "top_groups": top_groups}
    assert_routes(logits, backend, scoring=scoring, **options)
    assert_routes(torch.zeros_like(logits), backend, scoring="sigmoid", bias=logits[0], **options)


def test_equal_logits_in_groups_give_the_first_experts(backend):
    ids, weights = sf.route(floats([[0.0] * 8] * 3), top_k=2, groups=4, top_groups=2, backend=backend)
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]] * 3, [[0.5, 0.5]] * 3)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_whose_scores_saturate_keep_their_order(backend, scoring):
    ids, weights = sf.route(floats([[-300, 40, -200, 50, -torch.inf]]), top_k=5, scoring=scoring, backend=backend)
    assert ids.tolist() == [[3, 1, 2, 0, 4]]
    assert weights.sum().item() == pytest.approx(1)


def test_scores_that_are_all_zero_stay_zero(backend):
    assert sf.route(floats([[-200] * 4]), top_k=2, scoring="sigmoid", backend=backend)[1].tolist() == [[0, 0]]


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("family", ["qwen3", "deepseek-v2", "deepseek-v3"])
def test_a_row_of_junk_gets_distinct_experts_and_changes_no_other(backend, family, junk):
    experts, options = FAMILIES[family]
    logits, options = randn(3, experts), options | ({"bias": randn(experts)} if "bias" in options else {})
    before = sf.route(logits, backend=backend, **options)
    logits[1] = junk
    after = sf.route(logits, backend=backend, **options)
    assert all(same_bits(old[::2], new[::2]) for old, new in zip(before, after, strict=True))
    assert len(set(after[0][1].tolist()) & set(range(experts))) == options["top_k"]


def test_it_writes_to_out_and_nowhere_else(backend):
    logits, buffers = randn(3, 20), [Guarded((3, 7), dtype) for dtype in (torch.int32, torch.float32)]
    out = tuple(buffer.tensor[:, 1:5] for buffer in buffers)
    found = sf.route(logits, top_k=4, out=out, backend=backend)
    assert all(each is own for each, own in zip(found, out, strict=True))
    assert all(map(same_bits, out, sf.route(logits, top_k=4, backend=backend)))
    assert all(each.intact() and (each.tensor.view(torch.int32)[:, (0, 5, 6)] == -1).all() for each in buffers)


def test_padding_gets_no_experts(backend):
    logits, padding = randn(3, 8), torch.tensor([False, True, False], device=DEVICE)
    plain, padded = (sf.route(logits, top_k=2, padding=each, backend=backend) for each in (None, padding))
    assert all(same_bits(old[::2], new[::2]) for old, new in zip(plain, padded, strict=True))
    assert [each[1].tolist() for each in padded] == [[-1, -1], [0, 0]]


def test_no_tokens(backend):
    assert [each.shape for each in sf.route(randn(0, 8), top_k=2, backend=backend)] == [(0, 2)] * 2


def test_in_a_graph_with_no_wait_or_allocation(gpu_backend):
    logits, out = (
        randn(5, 128),
        tuple(torch.empty(5, 8, dtype=each, device=DEVICE) for each in (torch.int32, torch.float32)),
    )
    with no_waiting_or_allocating():
        sf.route(logits, top_k=8, out=out, backend=gpu_backend)
    graph = capture(lambda: sf.route(logits, top_k=8, out=out, backend=gpu_backend))
    logits.normal_()
    graph.replay()
    assert torch.equal(out[0], logits.topk(8).indices.int())


@pytest.mark.parametrize(("tokens", "experts", "hidden"), [(1, 3, 16), (2, 5, 2064), (3, 2, 8192)])
def test_the_router_s_product_for_a_few_tokens(monkeypatch, tokens, experts, hidden):
    monkeypatch.setenv("SUREFOOT_EXPERTS", "triton")
    x, weight = randn(tokens, hidden + 8).to(HALF)[:, 8:], randn(experts, hidden).to(HALF)
    torch.testing.assert_close(few_logits(x, weight), (x.double() @ weight.double().T).float(), rtol=0, atol=2e-4)
    bias = randn(experts).to(HALF)
    torch.testing.assert_close(few_logits(x, weight, bias), few_logits(x, weight) + bias, rtol=0, atol=2e-4)
    assert few_logits(x.repeat(1024, 1), weight) is few_logits(x, weight.float()) is few_logits(x[:0], weight) is None
