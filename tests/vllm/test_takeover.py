"""``--attention-backend SUREFOOT`` under real vLLM, on miniature models."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers

from surefoot.deploy.servers import UNCOMPILED_FAMILIES
from tests.integrations.models import WITH_EXPERTS, miniature_config
from tests.support import HAS_HOPPER, NEEDS_AN_IDLE_GPU
from tests.vllm import checkpoints, engine
from tests.vllm.checkpoints import NEEDS_FP8
from tests.vllm.test_generation import PROMPTS, largest_error

KERNELS = {} if engine.HAS_GPU else {"SUREFOOT_LINEAR": "triton", "SUREFOOT_ELEMENTWISE": "triton"}
#: On a GPU, with the flag's own defaults.
WHOLE = {"attention_backend": "SUREFOOT"} | ({"dtype": "float16", "compilation_config": {}} if engine.HAS_GPU else {})
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.16}
REQUESTS = [(prompt, {"temperature": 0, "max_tokens": 4, "logprobs": 3}) for prompt in PROMPTS]
FUSED_ROPE = "RoPE with the heads' norms and the cache write (2)"
BLOCKS_OF_128 = {"hidden_size": 512, "intermediate_size": 768, "head_dim": 128, "initializer_range": 0.03}


def miniature(folder, family, **overrides):
    """Its norms and biases are not all alike, as they are in a new model."""
    config = miniature_config(
        family, **{"head_dim": 64 if engine.HAS_GPU else 16, "initializer_range": 0.1} | overrides
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.state_dict().items():
        if parameter.ndim == 1 or name.endswith("_bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def in_fp8(source, folder, form="compressed-tensors blocks"):
    folder.mkdir()
    checkpoints.WRITERS[form](source, folder, torch.tensor(PROMPTS[:1]))
    return folder


def assert_like_transformers(model, folder, env=None, **arguments):
    (results,), log = engine.run(folder, [REQUESTS], env, **WHOLE | arguments)
    assert largest_error(model, PROMPTS, results) < TOLERANCES[(engine.ARGUMENTS | WHOLE | arguments)["dtype"]]
    return log


@pytest.mark.parametrize("family", sorted(UNCOMPILED_FAMILIES - {*WITH_EXPERTS, "deepseek_v2", "kimi_k2"}))
def test_a_family_that_is_not_compiled_is_wholly_ours(tmp_path, family):
    options = {"dtype": "bfloat16"} if engine.HAS_GPU and "gemma" in family else {}  # vLLM refuses them float16
    log = assert_like_transformers(
        miniature(tmp_path, family), tmp_path, KERNELS if family == "qwen3" else None, **options
    )
    assert FUSED_ROPE in log
    assert "Surefoot leaves" not in log
    assert ("residual adds with norms (2)" in log) == ("Transformers modeling backend" in log)
    assert "torch.compile took" not in log
    assert ("(FULL)" in log and "(PIECEWISE)" in log) == engine.HAS_GPU


@pytest.mark.parametrize(
    ("family", "overrides", "left"),
    [
        ("olmo", {"clip_qkv": 0.5}, r"self_attn's RoPE \(2\)"),
        ("smollm3", {"no_rope_layer_interval": 2}, r"self_attn's RoPE \(1\)"),
        ("llama", {"intermediate_size": 72}, r"mlp.down_proj \(2\): its rows have 72 elements"),
    ],
    ids=["a clamp", "a layer without RoPE", "a layer that is too narrow"],
)
def test_what_only_looks_like_ours_stays_vllm_s(tmp_path, family, overrides, left):
    model = miniature(tmp_path, family, **overrides)
    log = assert_like_transformers(model, tmp_path, enforce_eager=True)
    assert re.search(rf"Surefoot leaves to vLLM model.layers.\*.{left}", log)


def test_attention_that_we_refuse_stays_vllm_s(tmp_path):
    log = assert_like_transformers(miniature(tmp_path, "qwen3", head_dim=36), tmp_path, enforce_eager=True)
    assert re.search(r"Surefoot leaves a kind of attention to vLLM: .*head_size", log)
    assert "linear layers (9)" in log


@NEEDS_FP8
@pytest.mark.parametrize("form", ["fp8 weights only", "fp8", "fp8_per_block"])
def test_fp8_weights_with_exact_inputs_and_those_that_vllm_quantises_as_it_loads(tmp_path, form):
    folder, options = tmp_path / "model", WHOLE | {"dtype": "bfloat16", "enforce_eager": True}
    model = miniature(folder, "qwen3", **BLOCKS_OF_128)
    if is_written := form == "fp8 weights only":
        checkpoints.compressed_tensors("FP8_DYNAMIC", rounds_inputs=False)(
            folder, tmp_path / "fp8", torch.tensor(PROMPTS[:1])
        )
    options |= {"quantization": None if is_written else form}
    ((ours,), log), ((theirs,), _) = (
        engine.run(tmp_path / "fp8" if is_written else folder, [REQUESTS], **options | {"attention_backend": backend})
        for backend in ("SUREFOOT", "CUSTOM")
    )
    assert largest_error(model, PROMPTS, ours) < 2 * largest_error(model, PROMPTS, theirs) < 1.5
    assert "fp8 linear layers (8)" in log
    assert ("rounding to fp8" in log) != is_written


def test_a_spawned_engine_knows_the_flag(tmp_path):
    spawned = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    assert FUSED_ROPE in assert_like_transformers(miniature(tmp_path, "llama"), tmp_path, spawned)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize("kind", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks(tmp_path, kind):
    assert "Surefoot fuses" in assert_like_transformers(miniature(tmp_path, "llama"), tmp_path, **{kind: 2})


def test_a_draft_model_is_ours_too(tmp_path):
    """The model drafts for itself, so drafts stand only if the drafter's layers are right."""
    drafter = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    model = miniature(tmp_path, "qwen3")
    log = assert_like_transformers(model, tmp_path, speculative_config=drafter, disable_log_stats=False)
    drafted, accepted = map(int, re.search(r"DRAFTS (\d+) (\d+)", log).groups())
    assert accepted == drafted > 0


def test_lora(tmp_path):
    model, adapter, weights = miniature(tmp_path / "model", "qwen3"), tmp_path / "adapter", {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            down, up = 0.1 * torch.randn(8, layer.in_features), 0.1 * torch.randn(layer.out_features, 8)
            weights |= {f"base_model.model.{name}.lora_{side}.weight": each for side, each in (("A", down), ("B", up))}
            layer.weight.data += up @ down
    adapter.mkdir()
    safetensors.torch.save_file(weights, adapter / "adapter_model.safetensors")
    targets = sorted({name.split(".")[-3] for name in weights})
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": targets}))
    options = WHOLE | {"enable_lora": True, "enforce_eager": True, "dtype": "float16"}
    (without, adapted), log = engine.run(tmp_path / "model", [REQUESTS, {"lora": str(adapter)}, REQUESTS], **options)
    assert largest_error(model, PROMPTS, adapted) < 0.02 < 0.2 < largest_error(model, PROMPTS, without)
    assert FUSED_ROPE in log


@pytest.mark.parametrize("form", ["bfloat16", pytest.param("compressed-tensors static", marks=NEEDS_FP8)])
def test_weights_are_reloaded_and_on_a_gpu_after_sleep(tmp_path, form):
    folders = []
    for name in ("first", "second"):
        miniature(tmp_path / name, "qwen3", **BLOCKS_OF_128)
        folders.append(in_fp8(tmp_path / name, tmp_path / f"{name}-written", form))

    def reloading(folder):
        sleep = [{"sleep": {"level": 2}}, {"wake_up": {}}] * engine.HAS_GPU
        return [*sleep, {"collective_rpc": {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}}]

    rounds = [REQUESTS, *reloading(folders[1]), REQUESTS, *reloading(folders[0]), REQUESTS]
    options = WHOLE | {"dtype": "bfloat16", "enable_prefix_caching": False, "enable_sleep_mode": engine.HAS_GPU}
    (first, second, again), _ = engine.run(folders[0], rounds, **options)
    assert first == again != second
    assert largest_error(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "second"), PROMPTS, second) < 0.3


@pytest.mark.parametrize("form", ["bfloat16", pytest.param("compressed-tensors blocks", marks=NEEDS_FP8)])
def test_with_batch_invariance_prompts_give_the_same_bits_alone_batched_and_chunked(tmp_path, form):
    sizes = BLOCKS_OF_128 | ({"hidden_size": 2048, "intermediate_size": 6144} if engine.HAS_GPU else {})
    miniature(tmp_path / "model", "qwen3", **sizes)
    folder, rng = in_fp8(tmp_path / "model", tmp_path / "written", form), random.Random(0)
    count, longest = (100, 900) if engine.HAS_GPU else (4, 24)
    prompts = [[rng.randrange(200) for _ in range(rng.randrange(1, longest))] for _ in range(count)]
    requests = [(prompt, {"temperature": 0.8, "seed": 1, "max_tokens": 5, "logprobs": 5}) for prompt in prompts]
    options = WHOLE | {"dtype": "bfloat16", "enable_prefix_caching": False, "max_model_len": 1024}

    def run(rounds, tokens):
        limits = {"max_num_batched_tokens": tokens, "max_num_seqs": min(tokens, 64), "kv_cache_memory_bytes": 256 << 20}
        return engine.run(folder, rounds, {"VLLM_BATCH_INVARIANT": "1"}, **options | limits).rounds

    jobs = ([requests, *([each] for each in requests)], 4096), ([requests], longest // 3)
    with ThreadPoolExecutor() as pool:
        (batched, *alone), (chunked,) = pool.map(run, *zip(*jobs, strict=True))
    assert batched == [each for (each,) in alone] == chunked


@pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")
@pytest.mark.parametrize("form", ["bfloat16", "compressed-tensors channels"])
def test_the_user_may_still_ask_for_torch_compile(tmp_path, form):
    model = miniature(tmp_path / "model", "qwen3", **BLOCKS_OF_128)
    folder = in_fp8(tmp_path / "model", tmp_path / "written", form)
    runs = WHOLE | {"compilation_config": {"mode": 3}}, WHOLE | {"attention_backend": "CUSTOM", "enforce_eager": True}
    with ThreadPoolExecutor() as pool:
        ((ours,), log), ((theirs,), _) = pool.map(lambda options: engine.run(folder, [REQUESTS], **options), runs)
    assert largest_error(model, PROMPTS, ours) < 2 * largest_error(model, PROMPTS, theirs) < 1.5
    assert "torch.compile took" in log
    assert "torch.compile fuses it" in log


@pytest.mark.gpu
@NEEDS_AN_IDLE_GPU
def test_with_a_cache_that_vllm_sizes_itself(tmp_path):
    """Its graphs are then captured over a cache that is mostly not yet mapped."""
    model = miniature(tmp_path, "qwen3")
    assert "(FULL)" in assert_like_transformers(model, tmp_path, kv_cache_memory_bytes=None, gpu_memory_utilization=0.1)


_DEFAULTS = """
import json, sys, vllm
for arguments in json.loads(sys.argv[1]):
    config = vllm.EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()
    vllm.config.replace(config, attention_config=vllm.config.AttentionConfig())  # as for some drafters
    print("BREAKABLE", config.compilation_config.use_breakable_cudagraph, "surefoot.ops.linear" in sys.modules)
"""


def test_only_the_flag_changes_vllm_s_default_and_only_for_a_model_that_we_cover(tmp_path):
    miniature(tmp_path / "llama", "llama")
    miniature(tmp_path / "olmo", "olmo")
    ours = {"model": str(tmp_path / "llama"), "dtype": "bfloat16", "attention_backend": "SUREFOOT"}
    others = [
        {"attention_backend": None},
        {"attention_backend": "CUSTOM"},
        {"model": str(tmp_path / "olmo")},
        {"compilation_config": {"mode": 3}},
        {"compilation_config": {"pass_config": {"fuse_norm_quant": True}}},
        {"optimization_level": 3},
        {"enable_lora": True},
    ]
    command = sys.executable, "-c", _DEFAULTS, json.dumps([*(ours | each for each in others), ours])
    output = subprocess.run(command, env=engine.environment(), text=True, capture_output=True, check=True).stdout
    found = re.findall(r"BREAKABLE (\w+) (\w+)", output)
    assert [is_breakable for is_breakable, _ in found] == ["False"] * len(others) + ["True"]
    assert found[0][1] == "False"
