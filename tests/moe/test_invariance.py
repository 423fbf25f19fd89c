"""A token's bits depend on nothing else in the call."""

import random

import pytest
import torch

from surefoot.ops.moe.backends.base import TopK
from surefoot.ops.moe.backends.plans import Load, Plan
from tests.linear.case import MAIN_FORMATS, same_bits
from tests.moe.case import Case
from tests.support import HAS_GPU


@pytest.mark.parametrize("form", MAIN_FORMATS)
def test_in_random_batches(backend, form):
    case, dice = Case(form, 12 if HAS_GPU else 3, 3 if HAS_GPU else 2, 528 if HAS_GPU else 144), random.Random(0)
    experts, inputs = case.layer(backend, batch_invariant=True), case.inputs(1024 if HAS_GPU else 20)
    expected = experts(*inputs)
    for _ in range(200 if HAS_GPU and backend != "torch" else 3):
        tokens = dice.sample(range(len(expected)), int(len(expected) ** dice.random()))
        assert same_bits(experts(*(each[tokens] for each in inputs)), expected[tokens])


@pytest.mark.parametrize("form", ["channel-dynamic", "block-dynamic"])
@pytest.mark.parametrize("factor", [1000, torch.nan])
def test_beside_a_far_larger_token(backend, form, factor):
    case = Case(form)
    experts, (x, ids, weights) = case.layer(backend, batch_invariant=True), case.inputs(2)
    x[1], ids[1] = x[1] * factor, ids[0]
    assert same_bits(experts(x, ids, weights)[:1], experts(x[:1], ids[:1], weights[:1]))


def test_on_every_run(backend):
    case = Case("block-dynamic", 16, 8, 64, 32)
    experts, inputs = case.layer(backend), case.inputs(4)
    first = experts(*inputs)
    assert all(same_bits(experts(*inputs), first) for _ in range(100 if HAS_GPU else 1))


@pytest.mark.parametrize("form", MAIN_FORMATS)
@pytest.mark.parametrize("tokens", [3, 50, 900] if HAS_GPU else [20])
def test_on_every_tile(kernel_backend, form, tokens):
    """Hopper's programs are persistent, and three of them must take many items each."""
    case = Case(form, 7 if HAS_GPU else 2, 2, 656 if HAS_GPU else 144, 208 if HAS_GPU else 80)
    experts, (x, *routing) = case.layer(kernel_backend, batch_invariant=True), case.inputs(tokens)
    backend, expected = experts._engine.backend, experts(x, *routing)
    case.assert_matches(x, *routing, expected)
    for tile in backend.tiles(backend.spec, backend.gpu):
        for programs in (backend.gpu.sms, 3) if kernel_backend == "hopper" else (None,):
            launch = backend.launch_of(Plan(tile, programs), Load(tokens, 2, case.experts, case.experts), False)
            out = torch.full_like(x, torch.nan)
            experts._layer.workspace.fill_(0xFF)
            experts._mix.launch(launch, x, TopK(*routing), out)
            assert same_bits(out, expected), (tile, programs)
