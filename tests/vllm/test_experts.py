"""Mixtures of experts with ``--attention-backend SUREFOOT``, under real vLLM."""

import json
import re

import pytest
import safetensors.torch
import torch

from tests.integrations.models import WITH_EXPERTS
from tests.vllm import engine
from tests.vllm.checkpoints import NEEDS_FP8
from tests.vllm.test_generation import PROMPTS, largest_error
from tests.vllm.test_takeover import BLOCKS_OF_128, FUSED_ROPE, REQUESTS, WHOLE, assert_like_transformers, miniature

KERNELS = {} if engine.HAS_GPU else {"SUREFOOT_EXPERTS": "triton"}
SERVED = "layers of experts (2), routers (2)"
TWO_RANKS = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


def with_experts(folder, family, **overrides):
    return miniature(folder, family, **WITH_EXPERTS[family] | overrides)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "glm4_moe", "gpt_oss"])
def test_a_family_that_is_not_compiled_is_ours(tmp_path, family):
    log = assert_like_transformers(with_experts(tmp_path, family), tmp_path, KERNELS if family == "mixtral" else None)
    assert SERVED in log
    assert FUSED_ROPE in log
    assert all(".gate " in line for line in re.findall("Surefoot leaves.*", log))
    assert "torch.compile took" not in log
    if family == "mixtral":
        assert "linear layers (7)" in log  # two in each attention, the gates and the LM head


def test_nemotron_has_no_gate_and_nothing_is_autotuned(tmp_path):
    """vLLM's Mamba kernels need a GPU, and without them it must be told that the model is no hybrid."""
    kinds = ["mamba"] * engine.HAS_GPU + ["moe", "attention", "moe"]
    model = with_experts(tmp_path, "nemotron_h", layers_block_type=kinds, num_hidden_layers=len(kinds), use_cache=False)
    env = {"TRITON_PRINT_AUTOTUNING": "1"} | ({} if engine.HAS_GPU else {"CPU_HOST_NO_HYBRID": "1"})
    log = assert_like_transformers(model, tmp_path, env)
    assert SERVED in log
    assert "Autotuning kernel" not in log
    assert "'s RoPE" not in log
    assert ("turns off Triton's autotuner" in log) == engine.HAS_GPU


def test_deepseek_routes_by_groups_beside_shared_experts(tmp_path):
    model = with_experts(tmp_path, "deepseek_v3", head_dim=16, topk_method="noaux_tc", scoring_func="sigmoid")
    assert SERVED in assert_like_transformers(model, tmp_path, {"VLLM_MLA_DISABLE": "1"}, enforce_eager=True)


@TWO_RANKS
@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor parallel", "expert parallel"])
def test_two_ranks(tmp_path, by_expert):
    model = with_experts(tmp_path, "glm4_moe")
    assert SERVED in assert_like_transformers(model, tmp_path, tensor_parallel_size=2, enable_expert_parallel=by_expert)


def test_ids_that_something_else_wants_pass_through_vllm_s_dispatch(tmp_path):
    model = with_experts(tmp_path, "qwen3_moe")
    assert SERVED in assert_like_transformers(model, tmp_path, enable_return_routed_experts=True, enforce_eager=True)


@pytest.mark.gpu
def test_a_backend_that_the_user_names_stands(tmp_path):
    named = {"enable_jit_warmup": False, "moe_backend": "triton"}
    log = assert_like_transformers(with_experts(tmp_path, "mixtral"), tmp_path, kernel_config=named, enforce_eager=True)
    assert re.search(r"Surefoot leaves to vLLM \S+experts \(2\): --moe-backend is triton", log)


_CHANNELS = {"num_bits": 8, "type": "float", "strategy": "channel"}
_TOKENS = _CHANNELS | {"strategy": "token", "dynamic": True}
#: Each one's config, and the name of its scales.
FP8 = {
    "blocks": ({"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}, "_scale_inv"),
    "static": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale"),
    "channels": (
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": _CHANNELS, "input_activations": _TOKENS}},
        },
        "_scale",
    ),
}


def write_fp8(folder, form):
    """In place. Only the experts are rounded, and each block or row has a size of its own."""
    (quantization, suffix), path = FP8[form], folder / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    for name in [name for name in weights if ".experts." in name]:
        (n, k), weight = weights[name].shape, weights[name]
        rows, columns = {"blocks": (128, 128), "static": (n, k), "channels": (1, k)}[form]
        parts = weight.view(n // rows, rows, k // columns, columns)
        scales = parts.abs().amax((1, 3), keepdim=True) / 448 * (1 + 3 * torch.rand(n // rows, 1, k // columns, 1))
        weights[name] = (parts / scales).view(n, k).to(torch.float8_e4m3fn)
        weights[name + suffix] = scales.squeeze() if form == "static" else scales.squeeze((1, 3))
        if form == "static":
            weights[name.replace("weight", "input_scale")] = torch.tensor(0.03 if "down" in name else 0.02)
    safetensors.torch.save_file(weights, path)
    kept = sorted({name.removesuffix(".weight") for name in weights if ".experts." not in name})
    key = "ignored_layers" if form == "blocks" else "ignore"
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization | {key: kept}}
    (folder / "config.json").write_text(json.dumps(config))


@NEEDS_FP8
@pytest.mark.parametrize("form", [*FP8, "online"])
def test_fp8_experts(tmp_path, form):
    """Every token takes every expert, so that no rounding changes a choice."""
    model = with_experts(tmp_path, "qwen3_moe", **BLOCKS_OF_128, moe_intermediate_size=256, num_experts=3)
    options = WHOLE | {"dtype": "bfloat16", "enforce_eager": True}
    if form == "online":
        options["quantization"] = "fp8_per_block"
    else:
        write_fp8(tmp_path, form)
    (results,), log = engine.run(tmp_path, [REQUESTS], **options)
    assert f"fp8 {SERVED}" in log
    error = largest_error(model, PROMPTS, results)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.data[0] *= 2
    assert error < largest_error(model, PROMPTS, results) / 2
