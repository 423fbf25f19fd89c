"""`surefoot doctor`."""

import importlib.util
import os
import re

import pytest
import torch

from surefoot import settings
from surefoot.cli import options as cli_options
from surefoot.deploy import doctor
from surefoot.devices import GPUS
from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.elementwise.exports import GatedActivation, RMSNorm
from surefoot.ops.linear.api.layer import Linear
from surefoot.ops.sampling import self_test
from surefoot.ops.sampling.api.server import Sampler
from tests.cli.reports import read_report
from tests.deploy.bundles import stand_in_for_the_compiler
from tests.deploy.configs import FP8_CACHE_FILE, GPT_OSS_20B, PLAIN, QWEN3_32B, save
from tests.support import HAS_GPU

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 300, "dtype": "float16"}
no_gpu = pytest.mark.skipif(HAS_GPU, reason="the stand-in compiler's kernels cannot run")


def test_it_shows_each_setting_s_source_and_each_operation_s_backend(surefoot, monkeypatch):
    monkeypatch.setenv("VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE", "64M")
    monkeypatch.setenv("SUREFOOT_SAMPLER", "torch")
    status, out, _ = surefoot("doctor")
    assert status == 0
    assert all(setting.name in out for setting in settings.ALL)
    assert "67108864 (from VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE)" in out
    assert "not triton: SUREFOOT_SAMPLER=torch was asked for" in out
    assert (out.count("self-test: passed"), torch.__version__ in out) == (6, True)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (GPT_OSS_20B, ["--kv-dtype", "fp8", "--max-tokens", 1]),
        ({"model_type": "gemma2", "sliding_window": 100}, ["--dtype", "fp32"]),
    ],
    ids=["sinks", "softcap"],
)
def test_each_backend_passes_on_each_kind_of_layer(surefoot, tmp_path, monkeypatch, backend, config, options):
    for name in ("SUREFOOT_ATTENTION", "SUREFOOT_SAMPLER", "SUREFOOT_LINEAR", "SUREFOOT_ELEMENTWISE"):
        monkeypatch.setenv(name, backend)
    status, out, _ = surefoot("doctor", save(tmp_path, config | SMALL), *options, "--json")
    report = read_report("doctor", out)
    assert (status, report["ok"]) == (0, True)
    assert [operation["backend"] for operation in report["operations"]] == [backend] * 7


@pytest.mark.parametrize(
    ("owner", "name", "spoil", "message"),
    [
        (PagedAttention, "__call__", lambda out: out * 1.02, "relative error of attention"),
        (PagedAttention, "__call__", lambda out: out.index_fill(0, out.new_ones(1).long(), torch.nan), "is nan"),
        (Sampler, "__call__", lambda tokens: tokens + 1, "a greedy draw, a top-k draw"),
        (Linear, "__call__", lambda out: out * 1.01, "linear, float16 weights: the relative error at 1 tokens"),
        (GatedActivation, "__call__", lambda out: out * 1.002, "float16 activations: the relative error of silu"),
        (RMSNorm, "with_residual", lambda pair: (pair[0] * 1.002, pair[1]), "the relative error of rms_norm of 256"),
        (self_test, "logprobs", lambda result: result._replace(top_logprobs=result.top_logprobs + 0.01), "logprobs"),
    ],
)
def test_wrong_numbers_fail_the_self_test(surefoot, tmp_path, monkeypatch, owner, name, spoil, message):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: spoil(real(*arguments, **options)))
    status, out, err = surefoot("doctor", save(tmp_path, QWEN3_32B | SMALL))
    assert (status, out.count("self-test: FAILED")) == (1, 1)
    assert message in err


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SUREFOOT_COMPILE", "maybe", "SUREFOOT_COMPILE is 'maybe'"),
        ("SUREFOOT_BUNDLE", "/no/such/bundle", "does not exist"),
        ("SUREFOOT_WORKSPACE_BYTES", "100", "the least workspace"),
        ("SUREFOOT_ATTENTION", "hopper", "cannot serve this"),
    ],
)
def test_what_would_stop_a_server_is_reported_with_the_rest(surefoot, tmp_path, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    status, out, err = surefoot("doctor", save(tmp_path, QWEN3_32B | SMALL))
    assert status == 1
    assert "SUREFOOT_CACHE_DIR" in out
    assert message in err


@pytest.mark.parametrize(
    ("target", "name", "value", "message"),
    [
        ("h100", "SUREFOOT_ATTENTION", "hopper", ""),
        ("a100", "SUREFOOT_SAMPLER", "triton", ""),
        ("a100", "SUREFOOT_ATTENTION", "hopper", "on a100: it needs an sm90 GPU"),
        ("a100", "SUREFOOT_LINEAR", "hopper", "cannot serve float16 weights on a100"),
        ("a100", "SUREFOOT_WORKSPACE_BYTES", "100", "on a100: SUREFOOT_WORKSPACE_BYTES is 100"),
    ],
)
def test_settings_are_held_against_the_target(surefoot, tmp_path, monkeypatch, target, name, value, message):
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    status, out, err = surefoot("doctor", save(tmp_path, QWEN3_32B | SMALL | {"head_dim": 64}), "--target", target)
    assert (status, f"settings suit {target}" in out) == ((1, False) if message else (0, True))
    assert message in err
    assert (out.count("self-test: passed"), os.environ[name]) == (6, value)


def test_the_least_ceiling_for_a_small_server_passes_though_the_self_test_needs_more(surefoot, tmp_path, monkeypatch):
    command = "doctor", save(tmp_path, QWEN3_32B | SMALL), "--max-requests", 1, "--max-tokens", 1
    monkeypatch.setenv("SUREFOOT_WORKSPACE_BYTES", "100")
    least = int(re.search(r"1 requests and 1 tokens is (\d+) bytes", surefoot(*command)[2])[1])
    for ceiling, status in ((least - 1, 1), (least, 0)):
        monkeypatch.setenv("SUREFOOT_WORKSPACE_BYTES", str(ceiling))
        assert surefoot(*command)[0] == status


@no_gpu
@pytest.mark.parametrize(
    ("options", "compiling", "status", "whole"),
    [
        (None, "off", 0, True),
        (["--target", "h200"], "off", 0, True),
        (["--target", "b200"], "off", 1, False),
        (["--page-size", 32], "off", 0, True),
        (["--kv-dtype", "fp8"], "off", 1, False),
        (["--kv-dtype", "fp8"], "on", 0, False),
        (["--batch-invariant"], "off", 1, False),
    ],
)
def test_a_gap_in_the_bundle_fails_unless_it_can_be_compiled(
    surefoot, tmp_path, monkeypatch, options, compiling, status, whole
):
    stand_in_for_the_compiler(monkeypatch, tmp_path / "cache")
    model = save(tmp_path, QWEN3_32B | SMALL)
    surefoot("bundle", "build", model, "--target", "h100", "--out", tmp_path / "out")
    monkeypatch.setenv("SUREFOOT_BUNDLE", str(tmp_path / "out"))
    monkeypatch.setenv("SUREFOOT_COMPILE", compiling)
    found, out, err = surefoot("doctor", *([] if options is None else [model, *options]), "--json")
    (coverage,) = read_report("doctor", out)["coverage"]
    assert (found, coverage["bundled"] == coverage["needed"], not coverage["gaps"]) == (status, whole, whole)
    assert ("surefoot bundle build" in err) == bool(status)


@pytest.mark.parametrize(("here", "cached", "status"), [(True, True, 0), (True, False, 1), (False, True, 1)])
def test_a_gap_that_the_self_test_would_not_meet_fails_unless_this_host_s_cache_fills_it(
    surefoot, tmp_path, monkeypatch, here, cached, status
):
    stand_in_for_the_compiler(monkeypatch, tmp_path / "cache")
    surefoot("bundle", "build", save(tmp_path, QWEN3_32B), "--target", "h100", "--out", tmp_path / "out")
    next((tmp_path / "out").glob("sample-*")).unlink()
    for name, value in (("BUNDLE", "out"), ("CACHE_DIR", "cache" if cached else "empty")):
        monkeypatch.setenv(f"SUREFOOT_{name}", str(tmp_path / value))
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    stand_ins = {
        "resolve": lambda name: torch.device("cuda", 0),
        "gpu_of": lambda device: GPUS["h100"],
        "driver_version": lambda: (12, 8),
        "_specs_to_try": lambda *_: [],
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(doctor, name, stand_in)
    found, out, err = surefoot("doctor", *([] if here else ["--target", "h100"]))
    assert (found, "lacks 1 of its kernels" in err) == (status, bool(status))
    assert "CUDA 12.8" in out


@pytest.fixture
def untried(monkeypatch, tmp_path):
    """No operation is run, and no kernel is really compiled."""
    monkeypatch.setattr(doctor, "_specs_to_try", lambda *_: [])
    stand_in_for_the_compiler(monkeypatch, tmp_path / "cache")


@pytest.fixture
def check_bundle(surefoot, untried, tmp_path, monkeypatch):
    """Builds a bundle with some options, and gives the doctor's status with others, with compiling off."""

    def check(model, built, checked):
        assert surefoot("bundle", "build", model, "--target", "h100", "--out", tmp_path / "out", *built)[0] == 0
        monkeypatch.setenv("SUREFOOT_BUNDLE", str(tmp_path / "out"))
        monkeypatch.setenv("SUREFOOT_COMPILE", "off")
        return surefoot("doctor", model, "--target", "h100", *checked)[0]

    return check


IMAGES = {"use_bidirectional_attention": "vision"}


@pytest.mark.parametrize(
    ("config", "verdict", "status", "reason"),
    [
        (QWEN3_32B, "served", 0, "bfloat16 KV cache (the model's dtype, as there is no hf_quant_config.json)"),
        (PLAIN | {"text_config": PLAIN | {"attention_chunk_size": 8192}}, "served", 0, "bfloat16 (dtype)"),
        (PLAIN | {"text_config": PLAIN | IMAGES}, "served", 0, "bfloat16 (dtype)"),
        (PLAIN | IMAGES, "served", 0, "bfloat16 (dtype)"),
        ({"model_type": "deepseek_v3"}, "served", 0, "bfloat16 KV cache"),
        ({"model_type": "deepseek_v32"}, "not served", 1, "sparse multi-head latent attention"),
        ({"model_type": "mimo_v2_flash"}, "not served", 1, "give --server library"),
        ({"model_type": "novel"}, "cannot tell", 0, "surefoot bundle build --all"),
    ],
    ids=["a family", "chunks", "images", "images in a text model", "latent", "sparse", "narrow V", "unknown"],
)
def test_it_ends_with_a_verdict(surefoot, untried, tmp_path, config, verdict, status, reason):
    command = "doctor", save(tmp_path, config), "--target", "h100"
    found, out, _ = surefoot(*command)
    last = out.splitlines()[-1]
    assert (found, last.startswith(f"Verdict: {verdict}. "), reason in last) == (status, True, True)
    assert ("Serving works" in out) == (verdict == "served")
    report = read_report("doctor", surefoot(*command, "--json")[1])
    assert (report["ok"], report["verdict"], reason in report["model"]["reason"]) == (not status, verdict, True)


@pytest.mark.parametrize(
    "command", [["bundle", "build", "--out", "out"], ["workspace"], ["tune", "--explain"]], ids=lambda words: words[0]
)
def test_the_other_commands_refuse_where_it_cannot_tell(surefoot, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    status, out, err = surefoot(*command, save(tmp_path, PLAIN | {"alibi": True}), "--target", "h100")
    assert (status, out, "cannot tell" in err, (tmp_path / "out").exists()) == (1, "", True, False)


def test_it_names_the_cache_type_that_vllm_will_use_and_its_source(surefoot, untried, tmp_path):
    _, out, _ = surefoot("doctor", save(tmp_path, QWEN3_32B, FP8_CACHE_FILE), "--target", "h100", "--json")
    model = read_report("doctor", out)["model"]
    assert model["kv_dtype"] == "float8_e4m3fn"
    assert model["kv_dtype_source"] == "hf_quant_config.json: quantization.kv_cache_quant_algo"


@pytest.mark.parametrize(
    ("built", "checked", "status"), [(["--kv-dtype", "bf16"], [], 1), ([], ["--kv-dtype", "fp8"], 0)]
)
def test_a_checkpoint_with_an_fp8_cache_needs_and_gets_fp8_kernels(check_bundle, tmp_path, built, checked, status):
    assert check_bundle(save(tmp_path, QWEN3_32B, FP8_CACHE_FILE), built, checked) == status


@pytest.mark.parametrize("server", ["vllm", "library"])
def test_a_bundle_for_pages_that_vllm_never_uses_serves_it_too(check_bundle, tmp_path, server):
    pages = ["--page-size", 24]  # which the Hopper kernel cannot read, and vLLM's pages of 16 need that kernel
    assert check_bundle(save(tmp_path, QWEN3_32B), pages, [*pages, "--server", server]) == 0


@pytest.mark.parametrize(("has_vllm", "sizes"), [(True, {"16", "32"}), (False, {"32"})])
def test_vllm_s_pages_are_checked_too_unless_this_host_lacks_it(surefoot, tmp_path, monkeypatch, has_vllm, sizes):
    real = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: (has_vllm or None) if name == "vllm" else real(name, *rest)
    )
    monkeypatch.setattr(cli_options, "local_gpu", lambda: GPUS["h100"])
    _, out, _ = surefoot("doctor", save(tmp_path, QWEN3_32B | SMALL), "--page-size", 32)
    assert set(re.findall(r"pages of (\d+)", out)) == sizes


@pytest.mark.parametrize("checked", [[], ["--dtype", "bfloat16"], ["--server", "library"]])
def test_a_float32_config_s_bundle_serves_vllm_and_the_library(check_bundle, tmp_path, checked):
    assert check_bundle(save(tmp_path, QWEN3_32B | {"torch_dtype": "float32"}), [], checked) == 0


def test_a_model_s_options_are_not_ignored_without_one(surefoot):
    status, _, err = surefoot("doctor", "--kv-dtype", "fp8")
    assert (status, "need a MODEL" in err) == (1, True)


@no_gpu
def test_it_says_when_it_had_no_gpu_to_check_for(surefoot, monkeypatch):
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    assert "no kernel was run. --target" in surefoot("doctor")[2]
