"""4-bit checkpoints under real vLLM, against Transformers on the weights that each format's own library unpacks."""

import json
import re

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import HAS_HOPPER
from tests.vllm import checkpoints, engine, packers
from tests.vllm.packers import Packer, awq, compressed_tensors, gptq, modelopt
from tests.vllm.test_experts import TWO_RANKS, with_experts
from tests.vllm.test_generation import PROMPTS, STORY, largest_error
from tests.vllm.test_takeover import FUSED_ROPE, REQUESTS, WHOLE, assert_like_transformers, miniature

pytestmark = checkpoints.NEEDS_4_BITS

#: Elsewhere than on sm90, a GPU's 4-bit layers are ours only if asked for.
ASKED = {"SUREFOOT_LINEAR": "triton", "SUREFOOT_EXPERTS": "triton"} if engine.HAS_GPU and not HAS_HOPPER else {}
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.04}
#: Every token takes every expert, so that no rounding changes a choice.
EXPERTS = SIZES | {"moe_intermediate_size": 256, "num_experts": 4, "num_experts_per_tok": 4}
WHOLE_ROWS = {"strategy": "channel", "group_size": None}
#: Each one's packer, and its format in the log.
FORMS = {
    "ModelOpt NVFP4": (modelopt, "NVFP4"),
    "ModelOpt W4A16": (lambda: modelopt("W4A16_NVFP4"), "NVFP4"),
    "compressed-tensors NVFP4": (lambda: compressed_tensors("NVFP4"), "NVFP4"),
    "compressed-tensors MXFP4": (lambda: compressed_tensors("MXFP4A16"), "MXFP4"),
    "compressed-tensors zero points": (lambda: compressed_tensors("W4A16_ASYM", group_size=32), "int4"),
    "compressed-tensors whole rows": (lambda: compressed_tensors("W4A16", **WHOLE_ROWS), "int4"),
    "AWQ": (lambda: awq(64), "int4"),
    "GPTQ": (lambda: gptq(128), "int4"),
}


def write(folder, packer_of, config):
    """In place, each projection by ``packer_of(its name)``. Returns the model that the checkpoint stands for."""
    path, meant, kept = folder / "model.safetensors", {}, []
    written = safetensors.torch.load_file(path)
    for name, weight in list(written.items()):
        module = name.removesuffix(".weight")
        if packer := module.endswith("_proj") and packer_of(module):
            factor = 1.5 if module.endswith(("up_proj", "v_proj")) else 1  # so fused global scales differ
            tensors, meant[name] = packer.pack(factor * written.pop(name).float())
            written |= {f"{module}.{key}": tensor for key, tensor in tensors.items()}
        else:
            meant[name] = weight
            kept += [module] * (weight.ndim == 2)
    return save(folder, written, meant, {"ignore": kept} | config)


def save(folder, written, meant, quantization):
    def write_tensors(tensors):
        own = {name: each.contiguous() for name, each in tensors.items()}
        safetensors.torch.save_file(own, folder / "model.safetensors", {"format": "pt"})

    write_tensors(meant)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # or it would map the file that is about to change
    write_tensors(written)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def write_all(folder, packer):
    return write(folder, lambda name: packer, packer.config)


def assert_ours(model, folder, dtype, *served, env=None, **arguments):
    dtype = "float16" if engine.HAS_GPU and dtype == "float32" else dtype
    log = assert_like_transformers(model, folder, ASKED | (env or {}), dtype=dtype, **arguments)
    assert all(each in log for each in served), re.findall("Surefoot.*", log)
    assert all(".gate " in line for line in re.findall("Surefoot leaves.*", log))
    assert not re.search(r"(Humming|Marlin|Machete|Fake)\w*(Kernel|Experts)", log)
    return log


def served(name):
    return f"{name} linear layers (4)", f"{name} layers of experts (2), routers (2)", FUSED_ROPE


@pytest.mark.parametrize("form", FORMS)
def test_each_maker_s_linear_layers_and_experts(tmp_path, form):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS)
    packer, name = FORMS[form][0](), FORMS[form][1]
    assert "torch.compile took" not in assert_ours(write_all(tmp_path, packer), tmp_path, packer.dtype, *served(name))


def test_on_the_transformers_backend_with_biases(tmp_path):
    miniature(tmp_path, "llama", **SIZES, attention_bias=True)
    expected = "NVFP4 linear layers (8)", FUSED_ROPE, "residual adds with norms (2)"
    assert_ours(write_all(tmp_path, modelopt()), tmp_path, "float16", *expected)


def write_gpt_oss(folder):
    """Two ranks cut its five groups into three and two."""
    with_experts(folder, "gpt_oss", **SIZES | {"hidden_size": 192, "intermediate_size": 160}, num_experts_per_tok=4)
    written = safetensors.torch.load_file(folder / "model.safetensors")
    meant = dict(written)
    for name in [name for name in written if name.endswith("_proj")]:
        tensors, meant[name] = packers.gpt_oss(written.pop(name))
        written |= {f"{name}_{key}": tensor for key, tensor in tensors.items()}
    return save(folder, written, meant, {"quant_method": "mxfp4"})


TENSORS, BY_EXPERT = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}


@pytest.mark.parametrize(
    "cut", [{}, *(pytest.param(each, marks=TWO_RANKS) for each in (TENSORS, BY_EXPERT))], ids=["whole", "TP", "EP"]
)
def test_gpt_oss(tmp_path, cut):
    expected = "MXFP4 layers of experts (2), routers (2), norms (5)", FUSED_ROPE
    assert "torch.compile took" not in assert_ours(write_gpt_oss(tmp_path), tmp_path, "bfloat16", *expected, **cut)


@TWO_RANKS
@pytest.mark.parametrize(
    ("form", "width", "cut"),
    [
        ("compressed-tensors NVFP4", 96, TENSORS),
        ("compressed-tensors whole rows", 96, TENSORS),
        ("ModelOpt NVFP4", 96, BY_EXPERT),
        ("AWQ", 128, TENSORS),  # one group on each rank
        ("GPTQ", 384, TENSORS),  # through a group
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_two_ranks(tmp_path, form, width, cut):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS | {"moe_intermediate_size": width})
    packer, name = FORMS[form][0](), FORMS[form][1]
    assert_ours(write_all(tmp_path, packer), tmp_path, packer.dtype, *served(name), **cut)


def test_compressed_tensors_mixes_formats(tmp_path):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS)
    by_target = {
        r".*\.0\.self_attn\.[qkv]_proj": compressed_tensors("W4A16_ASYM", group_size=64),
        r".*\.o_proj": compressed_tensors("MXFP4A16"),
        r".*\.0\.mlp\.experts\..*": compressed_tensors("NVFP4A16"),
        r".*\.1\.mlp\.experts\..*": compressed_tensors("W4A16"),
    }
    groups = {
        key: each.config["config_groups"]["group"] | {"targets": [f"re:{key}"]} for key, each in by_target.items()
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    model = write(tmp_path, lambda name: next((by_target[key] for key in groups if re.match(key, name)), None), config)
    linear = "int4 linear layers (1)", "MXFP4 linear layers (2)"
    assert_ours(model, tmp_path, "float32", *linear, "NVFP4 layers of experts (1)", "int4 layers of experts (1)")


def _fp8_weights(matrix):
    scale = matrix.abs().max() / 448
    codes = (matrix / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def test_modelopt_mixes_formats(tmp_path):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS)
    names = [name.removesuffix(".weight") for name in safetensors.torch.load_file(tmp_path / "model.safetensors")]
    kinds = {"0.mlp.experts.": "NVFP4", "1.mlp.experts.": "W4A16_NVFP4", "0.self_attn.o_proj": "W8A16_FP8"}
    kinds |= {f"1.self_attn.{each}_proj": "NVFP4" for each in "qkv"}
    layers = {name: {"quant_algo": kind} for part, kind in kinds.items() for name in names if part in name}
    by_kind = {kind: Packer(_fp8_weights, {}) if "FP8" in kind else modelopt(kind) for kind in kinds.values()}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    model = write(tmp_path, lambda name: name in layers and by_kind[layers[name]["quant_algo"]], config)
    expected = "fp8 linear layers (1)", "NVFP4 linear layers (1)", "NVFP4 layers of experts (2)"
    assert_ours(model, tmp_path, "float16", *expected)


def test_gptq_mixes_groups(tmp_path):
    miniature(tmp_path, "qwen3", **SIZES)
    dynamic = {
        r"-:.*\.0\.self_attn\.o_proj": {},
        r"+:.*\.mlp\..*": {"group_size": 32},
        "+:.*o_proj": {"group_size": -1},
    }

    def packer_of(name):
        return ".0.self_attn.o_" not in name and gptq(32 if ".mlp." in name else -1 if "o_proj" in name else 128)

    model = write(tmp_path, packer_of, gptq(128).config | {"dynamic": dynamic})
    assert_ours(model, tmp_path, "float16", "int4 linear layers (7)")


def test_ids_that_something_else_wants_pass_through_vllm_s_dispatch(tmp_path):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS)
    model, options = write_all(tmp_path, modelopt()), {"enable_return_routed_experts": True, "enforce_eager": True}
    assert_ours(model, tmp_path, "float16", *served("NVFP4"), **options)


@pytest.mark.parametrize(
    ("form", "mode"), [("ModelOpt NVFP4", "direct"), ("AWQ", "direct"), ("compressed-tensors MXFP4", "layerwise")]
)
def test_weights_are_reloaded_and_on_a_gpu_after_sleep(tmp_path, form, mode):
    """The experts' rows of 192 are padded, so their packed tensors outgrow the checkpoint's."""
    models, sleep = [], [{"sleep": {"level": 2}}, {"wake_up": {}}] * engine.HAS_GPU
    for name in ("first", "second"):
        with_experts(tmp_path / name, "qwen3_moe", **EXPERTS | {"moe_intermediate_size": 192})
        models.append(write_all(tmp_path / name, FORMS[form][0]()))

    def reloading(name):
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path / name)}}
        return [*sleep, {"collective_rpc": call}, REQUESTS]

    options = WHOLE | {"dtype": "float16", "enable_prefix_caching": False, "enable_sleep_mode": engine.HAS_GPU}
    rounds, env = [REQUESTS, *reloading("second"), *reloading("first")], ASKED | {"VLLM_RELOAD_MODE": mode}
    (first, second, again), _ = engine.run(tmp_path / "first", rounds, env, **options)
    assert first == again != second
    assert largest_error(models[1], PROMPTS, second) < 0.02


@pytest.mark.parametrize(("form", "bits"), [("ModelOpt NVFP4", 4.5), ("compressed-tensors whole rows", 4.25)])
def test_one_copy_is_left_which_mla_and_compiled_code_can_read(tmp_path, request, form, bits):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS)
    model, path = write_all(tmp_path, FORMS[form][0]()), str(tmp_path / "found")
    folders = filter(None, (engine.environment().get("PYTHONPATH"), str(request.config.rootpath)))
    options = WHOLE | {"dtype": "float16", "worker_extension_cls": "tests.vllm.inspection.Inspection"}
    call = {"collective_rpc": {"method": "save_4_bit_layers", "args": [path]}}
    engine.run(tmp_path, [call], ASKED | {"PYTHONPATH": ":".join(folders)}, **options)
    found, meant = torch.load(path), model.model.layers[1].self_attn.o_proj.weight.detach()
    layer, experts = (found[f"model.layers.1.{name}"] for name in ("self_attn.o_proj", "mlp.experts.routed_experts"))
    assert torch.equal(layer["read"], layer["compiled"])
    torch.testing.assert_close(layer["read"], meant.half())
    for each, weights in ((layer, meant.numel()), (experts, 4 * 3 * meant.numel())):
        assert 8 * each["bytes"] / weights < bits + 0.15  # NVFP4 has a float32 for each row too


def test_with_batch_invariance_prompts_give_the_same_bits_alone_and_batched(tmp_path):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS | {"num_experts_per_tok": 2})
    write_all(tmp_path, compressed_tensors("W4A16"))
    options = WHOLE | {"dtype": "bfloat16", "enable_prefix_caching": False}
    rounds = [REQUESTS, *([each] for each in REQUESTS)]
    (batched, *alone), log = engine.run(tmp_path, rounds, {"VLLM_BATCH_INVARIANT": "1"}, **options)
    assert batched == [each for (each,) in alone]
    assert all(each in log for each in served("int4"))


@pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")
def test_the_user_may_still_ask_for_torch_compile(tmp_path):
    with_experts(tmp_path, "qwen3_moe", **EXPERTS)
    log = assert_like_transformers(write_all(tmp_path, modelopt()), tmp_path, compilation_config={"mode": 3})
    assert "torch.compile took" in log
    assert "NVFP4 linear layers (4)" in log


def test_nvfp4_scales_that_the_checkpoint_lacks_are_an_error(tmp_path):
    miniature(tmp_path, "qwen3", **SIZES)
    write_all(tmp_path, modelopt())
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(tmp_path / "model.safetensors").items()}
    del tensors["model.layers.1.mlp.down_proj.weight_scale"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    log = engine.start(tmp_path, [], ASKED, **WHOLE | {"dtype": "bfloat16", "enforce_eager": True}).stdout
    assert "NVFP4 scales of model.layers.1.mlp.down_proj were not loaded" in log


def test_a_backend_that_the_user_names_stands(tmp_path):
    """On a CPU vLLM has an NVFP4 kernel only for batch invariance."""
    miniature(tmp_path, "qwen3", **SIZES)
    write_all(tmp_path, modelopt())
    named = {"enable_jit_warmup": False, "linear_backend": "emulation"}
    options = WHOLE | {"dtype": "bfloat16", "enforce_eager": True, "kernel_config": named}
    assert re.search(
        r"Surefoot leaves .* \(8\): --linear-backend is emulation",
        engine.run(tmp_path, [], {"VLLM_BATCH_INVARIANT": "1"}, **options).log,
    )


@pytest.mark.hub
def test_a_real_model_as_modelopt_exports_it(tmp_path):
    pytest.importorskip("modelopt")
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints.SMOLLM, dtype=torch.float32)
    checkpoints.modelopt_nvfp4(checkpoints.SMOLLM, tmp_path, None)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    prompt = transformers.AutoTokenizer.from_pretrained(checkpoints.SMOLLM)(STORY)["input_ids"]
    (results,), log = engine.run(tmp_path, [[(prompt, REQUESTS[0][1])]], ASKED, **WHOLE | {"dtype": "float16"})
    unrounded = largest_error(model, [prompt], results)
    for name, weight in model.named_parameters():
        if f"{name}_scale" in tensors:
            weight.data = packers.modelopt_meaning(*(tensors[name + each] for each in ("", "_scale", "_scale_2")))
    assert largest_error(model, [prompt], results) < unrounded / 10
    assert "NVFP4 linear layers (120)" in log
