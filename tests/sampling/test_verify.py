"""`verify_draft` on every backend: whatever was drafted, the tokens follow the target's filtered distribution."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import surefoot as sf
from tests.sampling import reference
from tests.sampling.rows import KINDS, make_row
from tests.support import DEVICE, HAS_GPU, capture, floats, ints

INF, NAN = math.inf, math.nan


def certain_of(tokens, vocab):
    return torch.nn.functional.one_hot(ints(tokens, torch.int64), vocab).float()


def draws_for(backend):
    return 100_000 if HAS_GPU else 6000 if backend == "torch" else 120


def speculate(target, drafter, backend, claimed, **filters):
    """Drafts from ``drafter``, [n, vocab], and verifies with ``claimed`` as the drafts' probabilities."""
    draws = draws_for(backend)
    drafts = torch.multinomial(drafter, draws, replacement=True).T
    probs = None if claimed is None else claimed.expand(draws, -1, -1)
    seeds = ints(range(draws), torch.int64)
    return drafts, sf.verify_draft(target.expand(draws, -1, -1), drafts, probs, seeds=seeds, backend=backend, **filters)


@pytest.mark.parametrize("with_probs", [True, False])
@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 0.8},
        *(
            pytest.param(filters, marks=pytest.mark.slow("triton"))
            for filters in ({"top_k": 12, "top_p": 0.9}, {"top_p": 0.6}, {"min_p": 0.03, "temperature": 1.5})
        ),
    ],
    ids=str,
)
def test_every_slot_follows_the_target_and_drafts_stand_as_often_as_they_can(backend, filters, with_probs):
    slots = 3 if HAS_GPU or backend == "torch" else 2
    target = torch.stack([make_row("zipf", 300) for _ in range(slots)])
    drafter = (target[:-1] + torch.randn_like(target[:-1])).softmax(-1)
    _, (tokens, accepted) = speculate(target, drafter, backend, drafter if with_probs else None, **filters)
    for slot in range(slots):
        reached = accepted >= slot
        p = reference.distribution(target[slot], **filters)[1]
        assert reached.sum() <= 20 or reference.fits(tokens[reached, slot], p)
        if slot < slots - 1:
            p, q = floats(p), drafter[slot]
            rate, count = float(torch.minimum(p, q).sum() if with_probs else p @ q), int(reached.sum())
            assert abs((accepted > slot).sum() - rate * count) < 5 * math.sqrt(rate * (1 - rate) * count)


@pytest.mark.parametrize("honest", [True, False])
@pytest.mark.slow("triton")
def test_the_replacement_makes_up_for_a_biased_drafter_and_the_fit_test_notices_if_it_does_not(backend, honest):
    p, q = floats([0.5, 0.3, 0.2, 0]), floats([[0.02, 0.08, 0.7, 0.2]])
    _, (tokens, _) = speculate(p.log().expand(2, -1), q, backend, q if honest else p[None])
    assert reference.fits(tokens[:, 0], p.double().cpu().numpy()) == honest


@settings(max_examples=400 if HAS_GPU else 25)
@given(
    kind=st.sampled_from(KINDS),
    vocab=st.sampled_from([1, 2, 129, 1000, 9000]),
    n=st.integers(0, 3),
    temperature=st.sampled_from([1.0, 0.0, 0.25, 50.0]),
    top_k=st.sampled_from([0, 1, 20, 700]),
    top_p=st.sampled_from([1.0, 0.0, 0.5, 0.999]),
    drafter=st.sampled_from([None, "near", "junk"]),
    seed=st.integers(0, 1000),
)
def test_a_chain_is_its_accepted_drafts_one_kept_token_and_padding(
    backend, kind, vocab, n, temperature, top_k, top_p, drafter, seed
):
    torch.manual_seed(seed)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    target = torch.stack([make_row(kind, vocab) for _ in range(n + 1)])
    near = target[:n].nan_to_num(-1e4, 1e4, -1e4).softmax(-1)
    drafts = torch.multinomial(near, 1)[:, 0]
    junk = floats([NAN, -1, 0, 1, INF])[torch.randint(5, (n, vocab))]
    probs = {None: None, "near": near[None], "junk": junk[None]}[drafter]
    (tokens,), (accepted,) = sf.verify_draft(target[None], drafts[None], probs, seeds=seed, backend=backend, **filters)
    assert torch.equal(tokens[:accepted], drafts[:accepted])
    assert (tokens[accepted + 1 :] == -1).all()
    for row, token in zip(target, tokens[: accepted + 1].tolist(), strict=False):
        _, may = reference.bounds(row, **filters)
        assert token >= 0 and may[token] if may.any() else token == -1


@pytest.mark.parametrize("with_probs", [True, False])
def test_greedy_rows_accept_the_drafts_that_are_the_best_token(backend, with_probs):
    target = certain_of([[4, 2, 7, 1]] * 4, 10)
    drafts = ints([[4, 2, 7], [4, 3, 7], [0, 2, 7], [4, 2, -1]])
    probs = torch.full((4, 3, 10), 0.1, device=DEVICE) if with_probs else None
    tokens, accepted = sf.verify_draft(target, drafts, probs, temperature=0, backend=backend)
    assert tokens.tolist() == [[4, 2, 7, 1], [4, 2, -1, -1], [4, -1, -1, -1], [4, 2, 7, -1]]
    assert accepted.tolist() == [3, 1, 0, 2]
    assert tokens.dtype == accepted.dtype == torch.int64


@pytest.mark.parametrize("padding", [-1, 3, 2**32])
def test_a_chain_that_ends_early_draws_from_the_target_whatever_the_unused_probabilities(backend, padding):
    target, probs = floats([[[0, 0, -INF]] * 2] * 24), floats([[[1, 0, 0]]] * 24)
    tokens, accepted = sf.verify_draft(target, ints([[padding]] * 24, torch.int64), probs, backend=backend)
    assert set(tokens[:, 0].tolist()) == {0, 1}
    assert (tokens[:, 1] == -1).all()
    assert not accepted.any()


def test_a_slot_with_nothing_to_draw_ends_its_chain_alone(backend):
    target = certain_of([[1, 2, 0]] * 3, 3).log()
    target[0, 1], target[1, 0] = NAN, -INF
    drafts = ints([[1, 2], [-1, 2], [1, 2]])
    tokens, accepted = sf.verify_draft(target, drafts, certain_of([[1, 2]] * 3, 3), backend=backend)
    assert (tokens.tolist(), accepted.tolist()) == ([[1, -1, -1], [-1, -1, -1], [1, 2, 0]], [1, 0, 2])


def test_a_rejected_draft_gives_way_to_the_only_token_with_a_surplus(backend):
    target = torch.zeros(6, 2, 9000, device=DEVICE)
    target[:, :, 17] = -INF
    probs = torch.full((6, 1, 9000), 1 / 8000, device=DEVICE)
    probs[range(6), 0, [0, 127, 128, 8191, 8192, 8999]] = 0
    tokens, _ = sf.verify_draft(target, ints([[17]] * 6), probs, backend=backend)
    assert tokens[:, 0].tolist() == [0, 127, 128, 8191, 8192, 8999]


def test_a_seeded_row_is_the_same_alone_in_a_batch_and_with_any_strides(backend):
    target = torch.full((3, 5, 303), 1e9, device=DEVICE)[:, 1:4, 1:301].normal_().to(torch.float32)
    probs = torch.randn(2, 3, 300, device=DEVICE).softmax(-1).transpose(0, 1)
    drafts = target[:, :2].argmax(-1).T.contiguous().T
    columns = {"temperature": floats([1, 0, 0.7]), "top_k": ints([0, 0, 9]), "seeds": ints([1, 2, 3])}
    together = sf.verify_draft(target, drafts, probs, positions=ints([7, 8, 9]), backend=backend, **columns)
    for row in range(3):
        inputs = (tensor[row, None].contiguous() for tensor in (target, drafts, probs))
        parameters = {name: values[row].item() for name, values in columns.items()}
        alone = sf.verify_draft(*inputs, positions=7 + row, backend=backend, **parameters)
        assert torch.equal(alone.tokens[0], together.tokens[row])
        assert alone.accepted == together.accepted[row]


def test_without_probabilities_the_text_is_the_same_whatever_was_drafted(backend):
    target = torch.randn(1, 3, 5000, device=DEVICE)

    def verify(first, drafts):
        logits = target[:, first : first + len(drafts) + 1]
        return (
            sf.verify_draft(logits, ints([drafts]), seeds=3, positions=40 + first, backend=backend).tokens[0].tolist()
        )

    text = [verify(first, [])[0] for first in range(3)]
    assert verify(0, text[:2]) == text
    assert verify(0, [text[0], text[1] ^ 1]) == [*text[:2], -1]


def test_a_draft_sampled_with_the_same_seed_does_not_steer_its_own_verdict(backend):
    logits, seeds = torch.zeros(16, 2, 5000, device=DEVICE), ints(range(16))
    drafts = sf.sample(logits[:, 0], seeds=seeds, backend=backend)[:, None]
    assert sf.verify_draft(logits, drafts, seeds=seeds, backend=backend).accepted.sum() <= 1


def test_more_rows_than_one_program_cuts(backend):
    drafts = (torch.arange(130, device=DEVICE) % 2)[:, None]
    result = sf.verify_draft(floats([[[0, 1]] * 2] * 130).half(), drafts, temperature=0, backend=backend)
    assert result.tokens.tolist() == [[1, -1], [1, 1]] * 65


def test_no_rows(backend):
    result = sf.verify_draft(torch.empty(0, 3, 10, device=DEVICE), ints([]).view(0, 2), backend=backend)
    assert (result.tokens.shape, result.accepted.shape) == ((0, 3), (0,))


@pytest.mark.parametrize(
    ("target", "drafts", "probs", "message"),
    [
        ((2, 10), (2, 1), None, r"target_logits has shape \[2, 10\]; it must be \[rows, n \+ 1, vocab\]"),
        ((2, 0, 10), (2, 0), None, r"need n \+ 1 sets"),
        ((2, 3, 10), (2, 3), None, r"draft_tokens has shape \[2, 3\]; it must be \[2, 2\]"),
        ((2, 3, 10), (2, 2), (2, 2, 9), r"draft_probs has shape \[2, 2, 9\]; it must be \[2, 2, 10\]"),
    ],
)
def test_bad_shapes(target, drafts, probs, message):
    probs = probs and torch.zeros(probs, device=DEVICE)
    with pytest.raises(sf.InputError, match=message):
        sf.verify_draft(torch.zeros(target, device=DEVICE), torch.zeros(drafts, device=DEVICE).long(), probs)


def test_it_compiles_whole(backend):
    def step(target):
        drafts, options = target[:, :2].argmax(-1), {"top_k": 5, "seeds": 1, "backend": backend}
        probs = torch.full_like(target[:, :2], 0.2)
        return *sf.verify_draft(target, drafts, probs, **options), *sf.verify_draft(target, drafts, **options)

    target = torch.randn(2, 3, 200, device=DEVICE)
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    assert all(map(torch.equal, compiled(target), step(target)))


@pytest.mark.gpu
def test_unseeded_verdicts_are_fresh_on_each_replay(backend):
    target, drafts, results = torch.zeros(8, 2, 1000, device=DEVICE), ints([[0]] * 8), []
    sf.verify_draft(target, drafts, backend=backend)
    graph = capture(lambda: results.extend(sf.verify_draft(target, drafts, backend=backend)))
    assert len({(graph.replay(), *results[0][:, 0].tolist()) for _ in range(5)}) == 5
