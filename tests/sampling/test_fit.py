"""Seeded goodness of fit on every path of `sample`. Each test also shows that its draws are enough to notice a bias."""

import math

import pytest
import torch

import surefoot as sf
from tests.sampling import reference
from tests.sampling.rows import make_row
from tests.support import HAS_GPU, floats, ints

_ROWS_AT_ONCE = 2500  # the torch backend makes histograms and float64 copies of each


def draws_for(backend, torch_on_cpu=2000):
    return 100_000 if HAS_GPU else torch_on_cpu if backend == "torch" else 100


def draw(row, draws, backend, **parameters):
    batches = torch.arange(draws, device=row.device).split(_ROWS_AT_ONCE)
    return torch.cat(
        [sf.sample(row.expand(len(at), -1), seeds=5, positions=at, backend=backend, **parameters) for at in batches]
    )


def check_fit(tokens, row, **parameters):
    """The bias moves half of 100 draws, 5% of 10,000 or 1.6% of 100,000 to the least likely of the kept tokens."""
    probabilities = reference.distribution(row, **parameters)[1]
    assert reference.fits(tokens, probabilities)

    least_likely = (-probabilities).argsort(stable=True)[(probabilities > 0).sum() - 1]
    biased = tokens.clone()
    biased[: round(5 * math.sqrt(len(tokens)))] = int(least_likely)
    assert probabilities[biased.cpu().numpy()].all()  # or any number of draws would notice
    assert not reference.fits(biased, probabilities)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("zipf", {"temperature": 1.3}),
        ("zipf", {"top_k": 12, "temperature": 2.0}),
        ("zipf", {"top_p": 0.8}),
        ("zipf", {"min_p": 0.02}),
        ("flat", {"top_p": 0.31}),  # most draws are rejected
        ("tied", {"top_k": 30, "top_p": 0.7}),
        pytest.param("equal", {"top_k": 150}, marks=pytest.mark.gpu),  # ties alone place the cut
        ("inf", {}),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(backend, kind, parameters):
    row = make_row(kind, 400)
    check_fit(draw(row, draws_for(backend, 10_000), backend, **parameters), row, **parameters)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("zipf", {"top_k": 50, "top_p": 0.95}),
        ("sorted", {"top_k": 50, "temperature": 1.5}),
        ("zipf", {"top_p": 0.97}),
        ("zipf", {"top_p": 0.9, "min_p": 0.01, "temperature": 2.0}),
        ("flat", {"top_p": 0.001}),
        ("flat", {"top_k": 4000, "top_p": 0.5}),
        ("tied", {"top_k": 100}),
    ],
    ids=str,
)
def test_draws_from_a_whole_vocabulary(kind, parameters):
    row = make_row(kind, 151_936)
    check_fit(draw(row, 100_000, "triton", **parameters), row, **parameters)


@pytest.mark.slow("triton")
def test_draws_with_a_large_k(backend):
    # A row of few distinct values costs the interpreter least.
    row, top_k = (make_row("zipf", 20_000), 5000) if HAS_GPU else (make_row("tied", 1200).clamp(0, 1), 1000)
    parameters = {"temperature": 3.0, "top_k": top_k}
    check_fit(draw(row, draws_for(backend), backend, **parameters), row, **parameters)


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, *(pytest.param(dtype, marks=pytest.mark.gpu) for dtype in (torch.bfloat16, torch.float32))],
    ids=str,
)
@pytest.mark.slow("triton")
def test_each_row_of_a_mixed_batch_of_each_precision_follows_its_own_parameters(backend, dtype):
    modes = [{"temperature": 0.0}, {"temperature": 1.5, "top_p": 0.9}]
    if HAS_GPU or backend == "torch":
        modes += [{"temperature": 2.0, "top_k": 12}, {"min_p": 0.01}, {}]
    defaults, draws = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}, draws_for(backend, 1000)
    columns = {name: floats([mode.get(name, off) for mode in modes]).repeat(draws) for name, off in defaults.items()}
    rows = torch.stack([make_row("zipf", 200) for _ in modes]).to(dtype)
    columns["seeds"] = ints(range(draws * len(modes)))
    tokens = torch.cat(
        [
            sf.sample(rows[at % len(modes)], backend=backend, **{name: values[at] for name, values in columns.items()})
            for at in columns["seeds"].split(_ROWS_AT_ONCE)
        ]
    )
    greedy, *others = tokens.view(draws, -1).T
    assert (greedy == rows[0].argmax()).all()
    for drawn, row, mode in zip(others, rows[1:], modes[1:], strict=True):
        check_fit(drawn, row, **mode)


# On the CPU, a k of up to an eighth of the vocabulary is looked for in a shortlist, and a larger one in the whole row.
@pytest.mark.parametrize("top_k", [40, 120], ids=["shortlist", "radix"])
@pytest.mark.parametrize(("kind", "dtype"), [("zipf", torch.bfloat16), ("tied", torch.float32)], ids=str)
def test_both_selections_of_the_torch_backend(kind, dtype, top_k):
    row, parameters = make_row(kind, 400).to("cpu", dtype), {"temperature": 2.0, "top_k": top_k, "top_p": 0.9}
    check_fit(draw(row, 2000, "torch", **parameters), row, **parameters)


def test_the_fit_test_notices_a_bias():
    row = make_row("zipf", 400)
    tokens = sf.sample(row.expand(10_000, -1), temperature=1.1, backend="torch")
    assert reference.fits(tokens, reference.distribution(row, temperature=1.1)[1])
    assert not reference.fits(tokens, reference.distribution(row)[1])
