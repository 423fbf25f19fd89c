"""Experts in the commands."""

import json

import pytest
import torch

import surefoot as sf
from surefoot.deploy.deployment import Deployment
from surefoot.deploy.model import read_model
from surefoot.devices import GPUS, gpu_of, resolve
from surefoot.ops.limits import Limits
from surefoot.ops.linear.backends.tuned import BANDS
from surefoot.ops.model import ExpertsLayer, Fp8Weights
from surefoot.ops.moe.api import engine
from surefoot.ops.moe.operator import OPERATOR
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.ops.moe.tuning.subjects import TileSubject
from tests.cli.reports import read_report
from tests.cli.test_doctor import SMALL
from tests.deploy.configs import FP8_BLOCKS, MOE, QWEN3_32B, save
from tests.deploy.test_projections import FP8, compressed
from tests.moe.case import Case
from tests.support import DEVICE, HALF
from tests.tuning.results import store

NEMOTRON = {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*EE", "hidden_size": 2688}
NEMOTRON |= {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 14336}
FP8_MOE = MOE | {"quantization_config": FP8_BLOCKS}


@pytest.mark.parametrize(
    ("config", "tp", "expected"),
    [
        (QWEN3_32B, 1, {}),
        (FP8_MOE, 2, {ExpertsLayer(128, 8, 5120, 384, True, Fp8Weights(True, True)): 64}),
        (MIXTRAL, 4, {ExpertsLayer(8, 2, 4096, 3584): 32}),
        (NEMOTRON, 2, {ExpertsLayer(128, 6, 2688, 928, gated=False): 3}),
    ],
)
def test_a_config_gives_one_gpu_s_experts(tmp_path, config, tp, expected):
    model = read_model(save(tmp_path, config), tp=tp)
    assert (model.experts, OPERATOR.left_out(model)) == (expected, ())


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (FP8_MOE, "768, which 4 GPUs cannot share in whole blocks"),
        (MOE | {"num_experts": None}, "num_experts"),
        (MOE | {"num_experts": 2048}, "experts is 2048; it must be an integer from 1 to 1,024"),
        (MOE | {"moe_intermediate_size": 96}, "width is 24; it must be a multiple of 16"),
        (MOE | {"quantization_config": compressed((FP8, None))}, "their format"),
    ],
)
def test_what_cannot_be_served_is_left_out_with_its_reason(tmp_path, config, reason):
    model = read_model(save(tmp_path, config), tp=4)
    (left_out,) = OPERATOR.left_out(model)
    assert reason in left_out
    assert not OPERATOR.specs_for(model)


def test_the_catalogue_has_every_kernel_of_a_model(tmp_path):
    held = set(Deployment.catalogue(GPUS["h100"]).variants())
    (spec,) = OPERATOR.specs_for(read_model(save(tmp_path, FP8_MOE)))
    assert set(OPERATOR.default_variants(spec, GPUS["h100"])) <= held


def test_the_doctor_tries_them(surefoot, tmp_path):
    status, out, _ = surefoot("doctor", save(tmp_path, MOE | SMALL), "--json")
    assert status == 0
    assert "moe, float16 weights" in [each["name"] for each in read_report("doctor", out)["operations"]]


@pytest.mark.parametrize("format", [{"weight_dtype": HALF}, {"weight_dtype": torch.float8_e4m3fn, "fp8_inputs": True}])
def test_the_self_test_sees_a_wrong_routing(monkeypatch, format):
    spec = OPERATOR.stand_in(ExpertsSpec(experts=1, top_k=1, hidden=16, width=16, dtype=HALF, **format))
    sample, real = OPERATOR.build(spec, Limits(), torch.device(DEVICE)), sf.Experts.from_logits
    assert OPERATOR.self_test(sample) is None
    monkeypatch.setattr(sf.Experts, "from_logits", lambda *arguments: real(*arguments, renormalize=False))
    assert "the relative error at 1 tokens" in OPERATOR.self_test(sample)


def test_workspace_gives_what_the_layer_takes(surefoot, tmp_path):
    out = surefoot("workspace", save(tmp_path, MOE), "--max-tokens", 512, "--target", "h100", "--json")[1]
    shapes = (128, 1536, 5120), (128, 5120, 768)
    weights = (sf.Weight.dense(torch.empty(shape, dtype=torch.bfloat16, device="meta")) for shape in shapes)
    assert str(sf.Experts.workspace_needed(*weights, top_k=8, max_tokens=512)) in out


def test_the_benchmark_checks_and_times_them(surefoot):
    status, out, _ = surefoot("bench", "--case", "cpu-moe*", "--repeats", 1, "--json")
    results = [json.loads(line)["timings"] for line in out.splitlines()]
    assert (status, len(results)) == (0, 4)
    assert all(each[name]["us"] > 0 for each in results for name in ("surefoot", "surefoot-two-calls", "pytorch"))


def test_a_trial_checks_and_times_a_tile_and_a_stored_winner_runs(tmp_path, monkeypatch):
    case = Case("dense", 2, 1, 16, 16)
    subject = TileSubject(case.layer("triton")._spec, gpu_of(resolve(DEVICE)), "triton", BANDS[0])
    default, other, *_ = (each.name for each in subject.candidates())
    trial = subject.try_out(default, other, resolve(DEVICE))
    assert [len(times) for times in trial] == [2, 2]
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(engine, "engine_for", engine.engine_for.__wrapped__)
    monkeypatch.setattr(engine, "_ENGINES", {})
    store(tmp_path, subject, other)
    experts, inputs = case.layer("triton"), case.inputs(8)
    assert f"at 1 to 8 tokens: {other}" in experts.explain()
    case.assert_matches(*inputs, experts(*inputs))
