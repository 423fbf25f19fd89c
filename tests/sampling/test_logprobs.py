"""`logprobs` on every backend, against a stable sort in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from tests.sampling.rows import KINDS, make_row
from tests.support import DEVICE, HAS_GPU, capture, floats, ints

INF, NAN = math.inf, math.nan


def check(logits, tokens, top, backend):
    original = logits.clone()
    result = sf.logprobs(logits, tokens, top=top, backend=backend)
    assert [tensor.dtype for tensor in result] == [torch.float32, torch.int64, torch.int64, torch.float32]
    for index, row in enumerate(logits.double().nan_to_num(-INF, INF, -INF)):
        order = (row + 0).sort(descending=True, stable=True).indices
        expected = (torch.where(row == INF, 0, -INF) if row.max() == INF else row).double().log_softmax(0)
        expected = expected.nan_to_num(-INF, INF, -INF)
        assert result.rank[index] == order.tolist().index(int(tokens[index])) + 1
        assert torch.equal(result.top_ids[index], order[:top])
        found = torch.cat([result.chosen[index, None], result.top_logprobs[index]]).double()
        torch.testing.assert_close(found, expected[torch.cat([tokens[index, None], order[:top]])], rtol=1e-6, atol=1e-5)
    torch.testing.assert_close(logits, original, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=400 if HAS_GPU else 30)
@given(
    kind=st.sampled_from(KINDS),
    vocab=st.sampled_from([1, 2, 127, 129, 1000, 9000]),
    top=st.sampled_from([0, 1, 5, 20, 130]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]),
    seed=st.integers(0, 1000),
)
def test_values_ranks_and_alternatives_match_a_sort(backend, kind, vocab, top, dtype, seed):
    torch.manual_seed(seed)
    check(make_row(kind, vocab).to(dtype)[None], torch.randint(vocab, (1,), device=DEVICE), min(top, vocab), backend)


def test_every_kind_of_row_in_one_strided_batch(backend):
    vocab = 151_936 if HAS_GPU else 2100
    padded = torch.full((len(KINDS), vocab + 3), 1e9, device=DEVICE)
    logits = padded[:, 1:-2].copy_(torch.stack([make_row(kind, vocab) for kind in KINDS]))
    check(logits, torch.randint(vocab, (len(KINDS), 2), device=DEVICE, dtype=torch.int32)[:, 1], 20, backend)


def test_the_most_alternatives_from_more_blocks_than_one_load_holds(backend):
    check(make_row("tied", 20_000)[None], ints([19_999]), 1024, backend)


def test_more_alternatives_than_the_kernels_rank_go_to_pytorch(recwarn):
    logits = make_row("tied", 1500)[None]
    check(logits, ints([3]), 1500, "auto")
    assert len(recwarn) == HAS_GPU
    with pytest.raises(sf.InputError, match=r"top is 1,025.*at most 1,024"):
        sf.logprobs(logits, ints([3]), top=1025, backend="triton")


def test_masked_tokens_come_last_in_order_of_id(backend):
    logits = floats([[-INF, 0, NAN, -INF, 0], [NAN] * 5])
    result = sf.logprobs(logits, ints([3, 1]), top=4, backend=backend)
    assert result.top_ids.tolist() == [[1, 4, 0, 2], [0, 1, 2, 3]]
    torch.testing.assert_close(result.top_logprobs, floats([[0.5, 0.5, 0, 0], [0] * 4]).log())
    assert (result.chosen.tolist(), result.rank.tolist()) == ([-INF, -INF], [5, 2])


def test_a_token_outside_the_vocabulary_has_no_rank(backend):
    result = sf.logprobs(floats([[1, 2]] * 4), ints([-1, 2, 2**32 + 1, 1], torch.int64), top=1, backend=backend)
    assert result.rank.tolist() == [0, 0, 0, 1]
    assert (result.chosen == -INF).tolist() == [True, True, True, False]
    assert result.top_ids.tolist() == [[1]] * 4


def test_no_rows(backend):
    result = sf.logprobs(torch.empty(0, 10, device=DEVICE), ints([]), top=3, backend=backend)
    assert [tuple(tensor.shape) for tensor in result] == [(0,), (0,), (0, 3), (0, 3)]


@pytest.mark.parametrize(
    ("tokens", "top", "message"),
    [
        (ints([1]), 0, r"tokens has shape \[1\]; it must be \[2\]"),
        (floats([1, 2]), 0, "tokens is float32"),
        ([1, 2], 0, "tokens is a list"),
        (ints([1, 2]), 11, "top is 11.*from 0 to 10"),
        (ints([1, 2]), -1, "top is -1"),
    ],
)
def test_bad_arguments(tokens, top, message):
    with pytest.raises(sf.InputError, match=message):
        sf.logprobs(torch.zeros(2, 10, device=DEVICE), tokens, top=top)


def test_it_compiles_whole(backend):
    def step(logits):
        result = sf.logprobs(logits, logits.argmin(-1), top=3, backend=backend)
        return result.chosen, result.rank, result.top_ids, result.top_logprobs

    logits = torch.randn(2, 300, device=DEVICE)
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    assert all(map(torch.equal, compiled(logits), step(logits)))


@pytest.mark.gpu
def test_a_graph_replays_on_new_logits(backend):
    logits, tokens, results = torch.randn(4, 32_000, device=DEVICE), ints([5] * 4), []
    sf.logprobs(logits, tokens, top=5, backend=backend)
    graph = capture(lambda: results.extend(sf.logprobs(logits, tokens, top=5, backend=backend)))
    logits.normal_()
    graph.replay()
    assert all(map(torch.equal, results, sf.logprobs(logits, tokens, top=5, backend=backend)))
