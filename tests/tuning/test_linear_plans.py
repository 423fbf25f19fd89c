"""Tuning a linear layer: the candidates, their trials, and what a stored result changes."""

import pickle
from dataclasses import replace

import pytest
import torch

import surefoot as sf
from surefoot.devices import GPUS, gpu_of, resolve
from surefoot.ops.linear.api import engine
from surefoot.ops.linear.backends.kernel_backend import Kernels
from surefoot.ops.linear.backends.tuned import BANDS, fastest
from surefoot.ops.linear.catalogue import catalogue
from surefoot.ops.linear.operator import OPERATOR
from surefoot.ops.linear.spec import E4M3, LinearSpec
from surefoot.ops.linear.tuning.subjects import WITH_PLANS, PlanSubject, subjects_for
from surefoot.runtime.backends import Measured
from surefoot.tuning import search
from tests.support import DEVICE, HALF, HAS_HOPPER
from tests.tuning.results import store

GPU = gpu_of(resolve(DEVICE))
SPEC = LinearSpec(n=32, k=1024, dtype=HALF, weight_dtype=HALF)
SUBJECT = PlanSubject(SPEC, GPU, "triton", BANDS[0])
pytestmark = pytest.mark.usefixtures("shared_kernels")


@pytest.fixture
def launched(monkeypatch):
    """The plans that have run. Each layer gets a new engine, as in a new process."""
    plans, launch = [], Kernels.launch
    monkeypatch.setattr(Kernels, "launch", lambda self, *values: (plans.append(values[0].plan), launch(self, *values)))
    monkeypatch.setattr(engine, "engine_for", engine.engine_for.__wrapped__)
    monkeypatch.setattr(engine, "_ENGINES", {})
    return plans


def checked_layer(*token_counts):
    weight = torch.randn(SPEC.n, SPEC.k, dtype=HALF, device=DEVICE)
    linear = sf.Linear(sf.Weight.dense(weight), dtype=HALF, backend="triton")
    for tokens in token_counts:
        x = torch.randn(tokens, SPEC.k, dtype=HALF, device=DEVICE)
        torch.testing.assert_close(linear(x), (x.double() @ weight.double().T).to(HALF), atol=1e-3, rtol=1e-2)
    return linear


def test_a_stored_winner_runs_within_its_band_alone(cache, launched):
    winner = SUBJECT.candidates()[-1].name
    store(cache, SUBJECT, winner)
    linear = checked_layer(1, 8, 9)
    assert [plan.name == winner for plan in launched] == [True, True, False]
    assert "1 to 8 tokens are tuned: 8.0 µs" in linear.explain()


@pytest.mark.parametrize("winner", ["default", "tile=16/64/64/4/0, rows=64, splits=99"])
def test_a_winner_that_is_no_other_candidate_leaves_the_default(cache, launched, winner):
    store(cache, SUBJECT, winner)
    assert "are tuned" not in checked_layer(8).explain()
    assert launched == WITH_PLANS["triton"].plans(SPEC, GPU, 8)[:1]


def test_a_winner_is_passed_over_at_a_count_that_it_cannot_serve():
    spec, band = LinearSpec(n=4096, k=4096), BANDS[2]
    few, many = (WITH_PLANS["triton"].plans(spec, GPUS["h100"], tokens) for tokens in band)
    only_for_few = next(plan for plan in few if plan not in many)
    winners = {band: Measured(only_for_few.name, "")}
    assert (fastest(few, band.least, winners), fastest(many, band.most, winners)) == (only_for_few, many[0])


@pytest.mark.parametrize("backend", WITH_PLANS)
def test_every_candidate_is_a_loaded_kernel_and_none_splits_a_batch_invariant_sum(backend):
    kind, gpu = WITH_PLANS[backend], GPUS["h100"]
    for spec in (replace(each, n=n) for each in catalogue() for n in (128, 4096)):
        for plan in (plan for band in BANDS for tokens in band for plan in kind.plans(spec, gpu, tokens)):
            assert plan.tile in kind.tiles(spec, gpu)
            assert plan.splits == 1 or not spec.batch_invariant


def test_what_cublas_serves_is_not_tuned():
    dense = LinearSpec(n=4096, k=4096)
    specs = dense, replace(dense, batch_invariant=True), replace(dense, weight_dtype=E4M3)
    assert [subjects_for(spec, GPUS["a100"], "triton")[-1].band.most for spec in specs] == [64, 256, 256]


@pytest.mark.parametrize("backend", ["triton", *["hopper"] * HAS_HOPPER])
@pytest.mark.parametrize(
    "spec", [SPEC, replace(SPEC, k=256, weight_dtype=E4M3, block_scales=True, fp8_inputs=True)], ids=["dense", "fp8"]
)
def test_a_trial_times_both_ends_of_the_band(backend, spec):
    subject = pickle.loads(pickle.dumps(PlanSubject(spec, GPU, backend, BANDS[0])))
    trial = subject.try_out("default", subject.candidates()[-1].name, resolve(DEVICE))
    assert (len(trial.default), len(trial.candidate), trial.us > 0) == (2, 2, True)


@pytest.mark.parametrize(
    ("invariant", "factor", "message"), [(False, 1.05, "wrong numbers"), (True, 1.004, "other bits")]
)
def test_a_candidate_with_other_results_fails_its_trial(monkeypatch, invariant, factor, message):
    subject, call = replace(SUBJECT, spec=replace(SPEC, k=64, batch_invariant=invariant)), Kernels.__call__

    def spoil_the_candidate(self, x, out):
        call(self, x, out)
        out *= 1 if self._backend.winners[subject.band].winner == "default" else factor

    monkeypatch.setattr(Kernels, "__call__", spoil_the_candidate)
    with pytest.raises(sf.SurefootError, match=message):
        subject.try_out("default", subject.candidates()[-1].name, resolve(DEVICE))


def test_a_layer_tunes_as_it_is_built_only_if_asked_and_the_doctor_s_never(monkeypatch):
    asked = []
    monkeypatch.setattr(search, "tune_missing", lambda subjects, device: asked.extend(subjects))
    monkeypatch.setenv("SUREFOOT_LINEAR", "triton")
    checked_layer()
    monkeypatch.setenv("SUREFOOT_AUTOTUNE", "on")
    OPERATOR.build(SPEC, sf.Limits(), resolve(DEVICE))
    assert not asked
    checked_layer()
    assert asked[0] == SUBJECT
