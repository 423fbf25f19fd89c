"""Linear layers in the commands. With --attention-backend CUSTOM a model is served without them."""

import json

import pytest
import torch

import surefoot as sf
from surefoot.deploy import bundle, doctor
from surefoot.deploy.deployment import Deployment
from surefoot.deploy.model import read_model
from surefoot.devices import GPUS
from surefoot.ops.linear.api import engine
from surefoot.ops.linear.operator import OPERATOR as LINEAR
from surefoot.ops.linear.spec import LinearSpec
from tests.cli.reports import read_report
from tests.cli.test_doctor import SMALL, no_gpu
from tests.deploy.bundles import edit_manifest, stand_in_for_the_compiler
from tests.deploy.configs import FP8_BLOCKS, MOE, QWEN3_32B, save

FP8_MODEL = QWEN3_32B | {"quantization_config": FP8_BLOCKS}


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """The folder of the only bundle, on a host that may not compile."""
    stand_in_for_the_compiler(monkeypatch, tmp_path / "cache")
    monkeypatch.setenv("SUREFOOT_BUNDLE", str(tmp_path / "out"))
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    return tmp_path / "out"


def examine(surefoot, *arguments):
    """The status, the linear operations, and the notes."""
    status, out, _ = surefoot("doctor", *arguments, "--json")
    report = read_report("doctor", out)
    return status, [each["name"] for each in report["operations"] if "linear" in each["name"]], report["notes"]


def drop_linear_kernels(manifest):
    manifest["kernels"] = {key: each for key, each in manifest["kernels"].items() if ".linear." not in each["module"]}


def test_the_doctor_tries_each_format_once_and_says_what_is_left_out(surefoot, tmp_path):
    model = save(tmp_path, MOE | SMALL | {"quantization_config": FP8_BLOCKS})
    formats = "float8_e4m3fn weights, block scales, float16 inputs rounded to fp8", "float16 weights"
    note = "Left out of linear: the routers and any shared experts (their shapes are not known)."
    assert examine(surefoot, model) == (0, [f"linear, {each}" for each in formats], [note])
    assert note in surefoot("doctor", model)[1]
    assert (
        "The size for linear leaves out the routers and any shared experts (their shapes are not known)."
        in surefoot("workspace", model)[2]
    )


@no_gpu
def test_a_model_s_bundle_has_their_kernels_and_one_from_before_them_passes_with_a_note(surefoot, offline, tmp_path):
    model = save(tmp_path, FP8_MODEL | SMALL)
    bundle.build(offline, [Deployment.of(read_model(model), GPUS["h100"]).required()])
    assert examine(surefoot) == (0, [], [])
    status, tried, (note, small) = examine(surefoot, model)
    assert (status, tried, "linear kernels for qwen3 on h100" in note) == (0, [], True)
    assert "elementwise kernels for qwen3 on h100" in small
    assert "--attention-backend SUREFOOT and `surefoot generate` on a GPU need them" in note
    status, _, errors = surefoot("doctor", model, "--attention-backend", "SUREFOOT")
    assert (status, "of its kernels, and SUREFOOT_COMPILE is off" in errors) == (1, True)

    assert surefoot("bundle", "build", model, "--target", "h100", "--out", offline)[0] == 0
    for backend in ("CUSTOM", "SUREFOOT"):
        status, tried, notes = examine(surefoot, model, "--attention-backend", backend)
        assert (status, len(tried), notes) == (0, 2, [])


def test_the_doctor_refuses_a_backend_that_is_not_ours(surefoot):
    status, _, errors = surefoot("doctor", "--attention-backend", "FLASH_ATTN")
    assert (status != 0, "it must be SUREFOOT or CUSTOM" in errors) == (True, True)


@no_gpu
def test_a_catalogue_from_before_them_passes_with_a_note_and_can_be_brought_up_to_date(surefoot, offline, monkeypatch):
    def catalogue_of_the_example(cls, gpu):
        return cls("all", Deployment.of(doctor._EXAMPLE, gpu).specs, gpu, True)

    monkeypatch.setattr(Deployment, "catalogue", classmethod(catalogue_of_the_example))  # which is quicker
    bundle.build(offline, [Deployment.catalogue(GPUS["h100"])])
    edit_manifest(offline, drop_linear_kernels)
    status, tried, (note,) = examine(surefoot)
    assert (status, tried, "linear kernels for all on h100" in note) == (0, [], True)
    assert bundle.build(offline, []).added > 0
    assert examine(surefoot) == (0, ["linear, float16 weights"], [])


def test_a_recorded_run_that_called_them_needs_their_kernels(surefoot, offline, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.delenv("SUREFOOT_BUNDLE")
        patch.setenv("SUREFOOT_RECORD", str(tmp_path / "record"))
        patch.setattr(engine, "engine_for", engine.engine_for.__wrapped__)
        sf.Linear(sf.Weight.dense(torch.zeros(8, 16, dtype=torch.bfloat16)))
    monkeypatch.setattr(doctor, "_specs_to_try", lambda *_: [])
    _, out, _ = surefoot(
        "bundle", "build", "--record", tmp_path / "record", "--target", "h100", "--out", offline, "--json"
    )
    assert json.loads(out)["deployments"][0]["operators"] == {"linear": [LINEAR.record(LinearSpec(n=8, k=16))]}
    assert examine(surefoot, "--target", "h100")[0] == 0
    edit_manifest(offline, drop_linear_kernels)
    assert examine(surefoot, "--target", "h100")[0] == 1


@pytest.mark.parametrize(("compiling", "status", "notes"), [("off", 0, 1), ("on", 1, 0)])
def test_kernels_that_cannot_be_had_fail_only_a_host_that_should_compile_them(
    surefoot, monkeypatch, compiling, status, notes
):
    def fail(*_):
        raise sf.BundleError("They are not built.")

    monkeypatch.setenv("SUREFOOT_COMPILE", compiling)
    monkeypatch.setattr(doctor, "_specs_to_try", lambda *_: [LinearSpec(n=8, k=16)])
    monkeypatch.setattr(engine, "engine_for", fail)
    found, _, noted = examine(surefoot)
    assert (found, len(noted)) == (status, notes)


def test_the_workspace_is_the_largest_layer_s_and_is_not_in_the_total(surefoot, tmp_path):
    command = "workspace", save(tmp_path, FP8_MODEL), "--target", "h100", "--max-tokens", 512
    report = read_report("workspace", surefoot(*command, "--json")[1])
    codes, scales = (
        torch.empty(5120, 25600, dtype=torch.float8_e4m3fn, device="meta"),
        torch.empty(40, 200, device="meta"),
    )
    largest = sf.Linear.workspace_needed(sf.Weight.fp8(codes, scales, (128, 128)), max_tokens=512, fp8_inputs=True)
    assert report["linear_bytes"] == largest < sum(each["bytes"] for each in report["linear"])
    assert report["bytes"] == report["attention_bytes"] + report["sampler_bytes"]
    assert f"{largest:,}  linear, the largest of 257 layers" in surefoot(*command)[1].partition("in all")[2]
    for server, says in (("vllm", True), ("library", False)):
        assert ("vLLM counts it as activations" in surefoot(*command, "--server", server)[1]) == says
