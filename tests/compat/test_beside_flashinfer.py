"""The same calls on the same inputs, to real FlashInfer and to ours."""

import inspect

import pytest
import torch

from surefoot.compat import flashinfer as ours
from tests.compat.samplers import CASES
from tests.compat.steps import Step, randn
from tests.sampling.reference import fits
from tests.support import DEVICE, floats, ints

SHAPE = {"heads": (8, 2), "dim": 128, "junk": 0}
CACHES = pytest.mark.parametrize(("layout", "paired"), [("NHD", False), ("HND", True)])
SCORINGS = pytest.mark.parametrize("scoring", [{}, {"window_left": 99, "logits_soft_cap": 2.0, "sm_scale": 0.2}])


def workspace():
    return torch.zeros(128 << 20, dtype=torch.uint8, device=DEVICE)


def assert_agree(mine, theirs):
    """Each side is within a rounding of the truth. Theirs sums rounded weights for its LSE."""
    assert (mine[0].dtype, mine[0].shape) == (theirs[0].dtype, theirs[0].shape)
    errors, lengths = (mine[0].float() - theirs[0].float()).norm(dim=-1), theirs[0].float().norm(dim=-1)
    assert (errors <= 2 * torch.finfo(mine[0].dtype).eps * lengths).all()
    torch.testing.assert_close(mine[1], theirs[1], atol=torch.finfo(mine[0].dtype).eps, rtol=0)


@CACHES
@SCORINGS
def test_paged_decode(real, layout, paired, scoring):
    step = Step([(1, 5000), (1, 16), (1, 1), (1, 333)], **SHAPE)

    def run(library):
        options = {"use_tensor_cores": bool(scoring), "backend": "fa2"}
        wrapper = step.plan_decode(
            library.BatchDecodeWithPagedKVCacheWrapper(workspace(), layout, **options), **scoring
        )
        return wrapper.run(step.q, step.cache(layout, paired), return_lse=True)

    assert_agree(run(ours), run(real))


@CACHES
@SCORINGS
def test_paged_and_ragged_prefill(real, layout, paired, scoring):
    step = Step([(300, 300), (1, 2000), (77, 900)], **SHAPE)

    def run(library, causal):
        paged = library.BatchPrefillWithPagedKVCacheWrapper(workspace(), layout, backend="fa2")
        step.plan_prefill(paged, causal=causal, **scoring)
        yield paged.run(step.q, step.cache(layout, paired), return_lse=True)
        ragged = library.BatchPrefillWithRaggedKVCacheWrapper(workspace(), layout, backend="fa2")
        yield step.plan_ragged(ragged, causal=causal, **scoring).run(step.q, *step.ragged(layout), return_lse=True)

    for causal in {True, bool(scoring)}:
        for results in zip(run(ours, causal), run(real, causal), strict=True):
            assert_agree(*results)


@CACHES
def test_appending(real, layout, paired):
    step, (k, v) = Step([(20, 20), (1, 49), (7, 40)], **SHAPE), randn(2, 28, 2, 128)
    original = step.pool

    def run(library):
        step.pool = original.clone()
        cache, lengths = step.cache(layout, paired), library.get_seq_lens(step.indptr, step.last, 16)
        places = library.get_batch_indices_positions(step.qo_indptr, lengths, 28)
        library.append_paged_kv_cache(k, v, *places, cache, step.indices, step.indptr, step.last, layout)
        return lengths, places, cache

    torch.testing.assert_close(run(ours), run(real), atol=0, rtol=0)


def test_merging(real):
    v, s = randn(9, 5, 8, 128), 4 * randn(9, 5, 8, dtype=torch.float32)
    assert_agree(ours.merge_states(v, s), real.merge_states(v, s))
    pair = [x[:, part].contiguous() for part in (0, 1) for x in (v, s)]
    assert_agree(ours.merge_state(*pair), real.merge_state(*pair))


@pytest.mark.parametrize("name", CASES)
def test_samplers_draw_the_same_tokens_as_often(real, name):
    case, logits = CASES[name], 1.5 * torch.randn(1, 200, device=DEVICE)
    rows, probabilities = ints([0] * 200_000), case.probabilities(logits[0])
    mine, theirs = (case.draw(library, logits, indices=rows, seed=5, offset=0) for library in (ours, real))
    assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
    assert fits(mine, probabilities)
    assert fits(theirs, probabilities)
    if case.filters:
        assert mine.unique().tolist() == theirs.unique().tolist()


def test_filters_keep_the_same_tokens(real):
    logits = 3 * torch.randn(16, 32000, device=DEVICE)
    top_k, top_p = ints([1, 20, 50, 4000] * 4), floats([0.1, 0.3, 0.5, 0.8] * 4)

    def run(library):
        probs = logits.softmax(-1)
        return (
            library.top_k_mask_logits(logits, top_k),
            library.top_k_renorm_probs(probs, top_k),
            library.top_p_renorm_probs(probs, top_p),
            library.softmax(logits, top_p + 0.5),
        )

    torch.testing.assert_close(run(ours), run(real), atol=0, rtol=1e-4)


def test_they_keep_every_token_tied_at_a_cut_and_we_do_not(real):
    probs, rows = floats([[0.1, 0.3, 0.1, 0.3, 0.1, 0.1]]), ints([0] * 2000)

    def kept(library):
        return [
            library.top_k_sampling_from_probs(probs, 3, rows).unique().tolist(),
            library.top_p_sampling_from_probs(probs, 0.65, rows).unique().tolist(),
            library.top_k_renorm_probs(probs, 3)[0].nonzero()[:, 0].tolist(),
            library.top_p_renorm_probs(probs, 0.65)[0].nonzero()[:, 0].tolist(),
            library.top_k_mask_logits(probs, 3)[0].isfinite().nonzero()[:, 0].tolist(),
        ]

    assert kept(ours) == [[0, 1, 3]] * 5
    assert kept(real) == [[0, 1, 2, 3, 4, 5]] * 5


def test_speculative_sampling(real):
    rows, (target, noise) = 50_000, torch.randn(2, 4, 200, device=DEVICE).softmax(-1)
    draft = ((target + noise) / 2)[:3]
    drafts = torch.multinomial(draft, rows, replacement=True).T.int().contiguous()
    inputs = draft.repeat(rows, 1, 1), drafts, target.repeat(rows, 1, 1)
    mine, theirs = (library.chain_speculative_sampling(*inputs, seed=1, offset=0) for library in (ours, real))
    assert [(x.dtype, x.shape) for x in mine] == [(x.dtype, x.shape) for x in theirs]
    for tokens in (mine[0], theirs[0]):
        assert all(fits(tokens[tokens[:, n] >= 0, n], target[n].double().cpu().numpy()) for n in range(4))
    for counts in zip(mine[1:], theirs[1:], strict=True):
        assert abs((counts[0] - counts[1]).float().mean()) < 5 * (2 * 1.5**2 / rows) ** 0.5


def test_positional_arguments_are_in_their_order(real):
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]

    for name in ours.__all__:
        if callable(mine := getattr(ours, name)):
            theirs = getattr(real, name)
            assert positional(mine) == positional(theirs)[: len(positional(mine))], name
