"""What `surefoot doctor MODEL` says of vLLM's own start-up."""

import shlex

import pytest

from surefoot.deploy import doctor
from surefoot.deploy.model import read_model
from surefoot.deploy.vllm_start_up import start_up_of
from tests.cli.reports import read_report
from tests.deploy.configs import DEEPSEEK_V3, FP8_BLOCKS, FP8_CACHE_FILE, GEMMA3_4B, MOE, PLAIN, QWEN3_32B, save
from tests.deploy.test_four_bit import GPT_OSS

NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
MXFP4_EXPERTS = {"quantization_config": {"quant_method": "mxfp4"}}
FIRST_CONFIG, NO_DOWNLOAD = "VLLM_TRITON_FORCE_FIRST_CONFIG=1", "FLASHINFER_NO_DOWNLOAD=1"
NO_TUNER = "--no-enable-flashinfer-autotune"


def compressed(kind, bits):
    groups = {"all": {"weights": {"type": kind, "num_bits": bits, "group_size": 32}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


@pytest.fixture
def start_up(surefoot, monkeypatch):
    monkeypatch.setattr(doctor, "_specs_to_try", lambda *_: [])

    def run(*arguments, target="h100"):
        status, out, _ = surefoot("doctor", *arguments, "--target", target, "--json")
        assert status == 0
        return read_report("doctor", out)["vllm_start_up"]

    return run


@pytest.mark.parametrize(
    ("config", "options", "names", "environment", "flags"),
    [
        (QWEN3_32B, "", "", "", ""),
        (QWEN3_32B | {"quantization_config": FP8_BLOCKS}, "", "", "", ""),
        (QWEN3_32B | {"torch_dtype": "float32"}, "", "", "", ""),
        (QWEN3_32B, "--dtype fp32", "Inductor", "", "--dtype float32 -cc.mode=0"),
        (QWEN3_32B, "--dtype half --kv-dtype fp8_e5m2", "", "", "--dtype float16 --kv-cache-dtype fp8_e5m2"),
        (QWEN3_32B, "--tp 4", "All-reduce", "VLLM_ALLREDUCE_USE_FLASHINFER=0", "--tensor-parallel-size 4"),
        (QWEN3_32B, "--tp 4 --batch-invariant", "", "VLLM_BATCH_INVARIANT=1", "--tensor-parallel-size 4"),
        (GEMMA3_4B, "", "Inductor", "", "-cc.mode=0"),
        (DEEPSEEK_V3, "", "", "", ""),
        (DEEPSEEK_V3, "--kv-dtype fp8", "MLA", "", "--kv-cache-dtype fp8"),
        (DEEPSEEK_V3, "--batch-invariant", "", "VLLM_BATCH_INVARIANT=1", ""),
        (QWEN3_32B | NVFP4, "", "", "", ""),
        (QWEN3_32B | compressed("float", 4), "", "", "", ""),
        (QWEN3_32B | compressed("float", 4) | {"intermediate_size": 1040}, "", "Linear", NO_DOWNLOAD, NO_TUNER),
        (QWEN3_32B | compressed("int", 8), "", "Linear", NO_DOWNLOAD, NO_TUNER),
        (MOE, "", "", "", ""),
        (MOE | {"quantization_config": FP8_BLOCKS}, "", "", "", ""),
        (PLAIN | {"num_experts": 8}, "", "Inductor", "", "-cc.mode=0"),
        (MOE | compressed("int", 4), "", "", "", ""),
        (MOE | compressed("int", 8), "", "MoE Linear", NO_DOWNLOAD, NO_TUNER),
        (GPT_OSS | MXFP4_EXPERTS, "", "", "", ""),
        (MOE | NVFP4 | {"moe_intermediate_size": 40}, "", "MoE", NO_DOWNLOAD, f"--moe-backend marlin {NO_TUNER}"),
        ({"model_type": "nemotron_h"}, "", "Mamba", "", ""),
        (
            {"model_type": "qwen3_5_text"},
            "",
            "GDN Qwen3.5",
            f"{FIRST_CONFIG} {NO_DOWNLOAD}",
            f"--gdn-prefill-backend triton {NO_TUNER}",
        ),
    ],
)
def test_each_source_is_named_and_has_its_switches(start_up, tmp_path, config, options, names, environment, flags):
    found = start_up(save(tmp_path, config), *options.split())
    assert [each["name"].split()[0] for each in found["sources"]] == ["Triton", *names.split()]
    assert found["torch_compile"] == ("Inductor" in names)
    assert found["command"] == f"{environment} vllm serve {tmp_path} --attention-backend SUREFOOT {flags}".strip()


@pytest.mark.parametrize(
    ("target", "options", "backend"),
    [("h100", [], "triton"), ("a100", [], "marlin"), ("a100", ["--batch-invariant"], "")],
)
def test_fp8_experts_that_are_cut_inside_a_block_get_only_a_backend_that_can_serve_them(
    start_up, tmp_path, target, options, backend
):
    command = start_up(save(tmp_path, MOE | {"quantization_config": FP8_BLOCKS}), "--tp", 4, *options, target=target)[
        "command"
    ]
    assert command.partition("--moe-backend ")[2].partition(" ")[0] == backend


@pytest.mark.parametrize(
    ("quant", "target", "options", "names", "marlins"),
    [
        (NVFP4, "b200", [], "MoE Linear", 2),
        (NVFP4, "a100", [], "MoE Linear", 2),
        (NVFP4, "a100", ["--batch-invariant"], "", 0),
        (MXFP4_EXPERTS, "b200", ["--batch-invariant"], "MoE", 0),
        (compressed("int", 4), "b200", [], "MoE Linear", 0),
        (compressed("int", 4), "b200", ["--batch-invariant"], "", 0),
    ],
)
def test_the_gpu_decides_whose_4_bit_layers_are(start_up, tmp_path, quant, target, options, names, marlins):
    found = start_up(save(tmp_path, MOE | quant), *options, target=target)
    assert [each["name"].split()[0] for each in found["sources"]] == ["Triton", *names.split()]
    assert found["command"].count("-backend marlin") == marlins


@pytest.mark.parametrize(("target", "names"), [("a100", "MoE"), ("b200", "MoE Linear")])
def test_a_named_backend_takes_4_bit_layers_but_not_from_fp4_tensor_cores(
    start_up, tmp_path, monkeypatch, target, names
):
    monkeypatch.setenv("SUREFOOT_LINEAR", "triton")
    found = start_up(save(tmp_path, MOE | NVFP4), target=target)
    assert [each["name"].split()[0] for each in found["sources"]] == ["Triton", *names.split()]
    assert found["command"].startswith("SUREFOOT_LINEAR=triton ")


@pytest.mark.parametrize(("target", "switches"), [("a100", []), ("b200", [([NO_DOWNLOAD], [NO_TUNER])])])
def test_the_gpu_decides_whose_mla_is(start_up, tmp_path, target, switches):
    sources = start_up(save(tmp_path, DEEPSEEK_V3), target=target)["sources"]
    assert [(each["environment"], each["flags"]) for each in sources if each["name"] == "MLA"] == switches


def test_a_cache_type_that_vllm_finds_by_itself_gets_no_flag(start_up, tmp_path):
    assert start_up(save(tmp_path, QWEN3_32B, FP8_CACHE_FILE))["command"].endswith("SUREFOOT")


@pytest.mark.parametrize(
    ("folder", "given", "named"),
    [
        ("it's a $model; ok", "it's a $model; ok", "it's a $model; ok"),
        ("model", "model/config.json", "model"),
        ("model", "~/model", "{home}/model"),
        ("-model", "./-model", "./-model"),
    ],
)
def test_the_shell_gives_vllm_the_model_s_folder(tmp_path, monkeypatch, folder, given, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / folder).mkdir()
    save(tmp_path / folder, PLAIN)
    words = shlex.split(start_up_of(given, read_model(given), 1, None).command)
    assert words[:3] == ["vllm", "serve", named.format(home=tmp_path)]


def test_it_is_printed_only_for_a_model_that_vllm_serves(surefoot, start_up, tmp_path):
    model = save(tmp_path, QWEN3_32B)
    out = surefoot("doctor", model, "--target", "h100")[1]
    assert "runs this model without torch.compile" in out
    assert f"\n    {start_up(model)['command']}\n" in out
    assert (start_up(), start_up(model, "--server", "library")) == (None, None)
    assert start_up(save(tmp_path, {"model_type": "novel"})) is None
