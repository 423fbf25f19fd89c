"""FlashInfer's sampling calls, against float64."""

import math

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from surefoot.compat import flashinfer
from surefoot.compat.flashinfer import _draws
from tests.compat.samplers import CASES
from tests.sampling.reference import bounds, distribution, fits
from tests.support import DEVICE, capture, floats, ints

VOCAB = 200


def random_logits(*rows):
    return 1.5 * torch.randn(*rows, VOCAB, device=DEVICE)


@pytest.mark.parametrize("name", CASES)
def test_frequencies(name):
    case, logits, rows = CASES[name], random_logits(2), ints([1, 0] * 3000, torch.int64)
    tokens = case.draw(flashinfer, logits, indices=rows, seed=7, offset=3)
    assert tokens.dtype == torch.int64
    assert all(fits(tokens[rows == row], case.probabilities(logits[row])) for row in (0, 1))
    assert not fits(tokens[rows == 0], case.probabilities(logits[1]))
    plain = case.draw(flashinfer, logits)
    assert (plain.dtype, plain.shape) == (torch.int32, (2,))


@pytest.mark.usefixtures("any_backend")
def test_filters_follow_the_rows_that_indices_name(monkeypatch):
    monkeypatch.setattr(_draws, "_GATHERED_LOGITS", 3 * VOCAB)
    probs = random_logits(3).softmax(-1)
    tokens, valid = flashinfer.top_k_top_p_sampling_from_probs(
        probs, ints([1, VOCAB, VOCAB]), floats([1, 1, 0]), ints([2, 0, 3, 0, -1]), seed=1, offset=0, return_valid=True
    )
    best = probs.argmax(-1).tolist()
    assert tokens.tolist() == [best[2], best[0], 0, best[0], 0]
    assert valid.tolist() == [True, True, False, True, False]


def test_seeds_offsets_and_generators():
    probs = torch.full((64, VOCAB), 1 / VOCAB, device=DEVICE)

    def draw(**dice):
        return flashinfer.sampling_from_probs(probs, **dice).tolist()

    seeded = draw(seed=2**64 - 1, offset=4)
    assert len(set(seeded)) > 32
    assert seeded == draw(seed=ints([-1], torch.int64), offset=ints([4] * 64, torch.int64))
    assert draw(seed=2**64 - 1, offset=5) != seeded != draw(seed=0, offset=4)
    assert draw(seed=3) == draw(seed=3, offset=0)
    first, second = (torch.Generator(DEVICE).manual_seed(1) for _ in range(2))
    assert draw(generator=first) == draw(generator=second) != draw(generator=first)


@pytest.mark.gpu
def test_a_graph_reads_its_offset_afresh():
    probs, (seed, offset), drawn = random_logits(64).softmax(-1), ints([[5], [0]], torch.int64), []

    def draw():
        drawn.append(flashinfer.top_p_sampling_from_probs(probs, 0.9, seed=seed, offset=offset))

    draw()
    graph = capture(draw)
    offset += 1
    graph.replay()
    draw()
    assert drawn[0].tolist() != drawn[1].tolist() == drawn[2].tolist()


@settings(max_examples=20)
@given(top_k=st.integers(1, VOCAB + 5), top_p=st.floats(0.01, 1), temperature=st.floats(0.1, 5))
def test_renormalising_masking_and_softmax(top_k, top_p, temperature):
    logits = random_logits(1)
    probs, (kept, expected) = logits.softmax(-1), distribution(logits[0], top_k=top_k)
    numpy.testing.assert_allclose(flashinfer.top_k_renorm_probs(probs, top_k)[0].cpu(), expected, rtol=1e-5)
    masked = flashinfer.top_k_mask_logits(logits, ints([top_k]))
    assert torch.equal(masked, logits.masked_fill(~torch.tensor(kept, device=DEVICE), -math.inf))

    nucleus, (must, may) = flashinfer.top_p_renorm_probs(probs, top_p), bounds(logits[0], top_p=top_p)
    kept = (nucleus[0] > 0).cpu().numpy()
    assert (must <= kept).all()
    assert (kept <= may).all()
    torch.testing.assert_close(nucleus, probs * (nucleus > 0) / probs[nucleus > 0].sum())

    expected = (logits.double() / temperature).softmax(-1)
    torch.testing.assert_close(flashinfer.softmax(logits, temperature).double(), expected, rtol=1e-4, atol=1e-30)


def test_ties_and_rows_with_nothing_to_draw():
    probs = floats([[0.25] * 4, [0] * 4, [math.nan] * 4])
    assert flashinfer.top_k_renorm_probs(probs, 2).tolist() == [[0.5, 0.5, 0, 0], [0] * 4, [0] * 4]
    assert flashinfer.sampling_from_probs(probs, return_valid=True)[1].tolist() == [True, False, False]


def test_speculative_sampling_keeps_the_target_s_distribution_and_counts():
    rows, target, draft = 6000, random_logits(3).softmax(-1), random_logits(2).softmax(-1)
    draft = (draft + target[:2]) / 2
    drafts = torch.multinomial(draft, rows, replacement=True).T.int()
    totals = ints([[10] * rows] * 2).unbind()
    tokens, accepted, emitted = flashinfer.chain_speculative_sampling(
        draft.expand(rows, -1, -1), drafts, target.expand(rows, -1, -1), *totals, seed=3, offset=0
    )
    assert (accepted is totals[0], emitted is totals[1], tokens.dtype) == (True, True, torch.int32)
    assert torch.equal(emitted - 10, (tokens >= 0).sum(1) - 1)
    for slot in range(3):
        assert fits(tokens[tokens[:, slot] >= 0, slot], target[slot].double().cpu().numpy())
    standing = torch.minimum(draft, target[:2]).sum()
    assert abs(accepted.float().mean() - 10 - standing) < 5 * (0.5 / rows) ** 0.5


def test_what_is_not_supported_is_named():
    probs = random_logits(2).softmax(-1)
    refused = {
        "filter_apply_order": lambda: flashinfer.top_k_top_p_sampling_from_probs(probs, 2, 0.5, None, "top_p_first"),
        "probs contains NaN": lambda: flashinfer.sampling_from_probs(probs * math.nan, check_nan=True),
        "offset is given": lambda: flashinfer.sampling_from_probs(probs, offset=3),
        "batch_invariant": lambda: flashinfer.sampling_from_probs(probs, batch_invariant=True),
        "temperature": lambda: flashinfer.sampling_from_logits(probs, temperature=0, batch_invariant=False),
        "probs requires grad": lambda: flashinfer.top_p_renorm_probs(probs.clone().requires_grad_(), 0.5),
        "top_k has shape": lambda: flashinfer.top_k_sampling_from_probs(probs, ints([1] * 3), ints([0] * 3)),
    }
    for named, call in refused.items():
        with pytest.raises(sf.InputError, match=named):
            call()
