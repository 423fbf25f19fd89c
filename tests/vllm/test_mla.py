"""DeepSeek's and Kimi's attention under real vLLM, against Transformers."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import HAS_HOPPER
from tests.vllm import engine, test_takeover
from tests.vllm.test_experts import with_experts
from tests.vllm.test_generation import KERNELS, largest_error, miniature
from tests.vllm.test_takeover import TOLERANCES, WHOLE

SIZES = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
#: Steps of 160 tokens. The first prompt is decompressed whole, then over its first chunk, and ends on the latent.
STEPS = {"max_model_len": 400, "max_num_batched_tokens": 160}
_LONG = random.Random(0).choices(range(200), k=330)
PROMPTS = [_LONG, [7, 150, 9], [*_LONG[:40], *range(140)]]
REQUESTS = [(prompt, {"temperature": 0, "max_tokens": 3, "logprobs": 3}) for prompt in PROMPTS]


def deepseek(folder, **overrides):
    """With no experts unless asked, since vLLM's own do not run on a CPU."""
    return with_experts(folder, "deepseek_v3", **SIZES | ROUTING | {"first_k_dense_replace": 2} | overrides)


def served(folder, env=None, **arguments):
    """The last prompt comes in a second round, and finds its beginning in the prefix cache."""
    (first, second), log = engine.run(folder, [REQUESTS[:-1], REQUESTS[-1:]], env, **STEPS | arguments)
    assert second[0]["cached"] == 32
    return [*first, *second], log


def test_deepseek_v3_on_the_kernels(tmp_path):
    model = deepseek(tmp_path, num_hidden_layers=1 + engine.HAS_GPU)
    results, log = served(tmp_path, KERNELS)
    assert largest_error(model, PROMPTS, results) < TOLERANCES["float32"]
    assert "Using SUREFOOT MLA prefill backend" in log
    assert "attention triton," in log


def test_deepseek_v2_with_the_whole_decoder(tmp_path):
    """Like DeepSeek V2-Lite, it does not compress q."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 4}
    model = test_takeover.miniature(
        tmp_path, "deepseek_v2", **SIZES | experts, q_lora_rank=None, n_group=1, topk_group=1
    )
    results, log = served(tmp_path, **WHOLE)
    assert largest_error(model, PROMPTS, results) < TOLERANCES[(engine.ARGUMENTS | WHOLE)["dtype"]]
    assert "attention layers (2)" in log
    assert ("MLA's products with the latent (2)" in log) == engine.HAS_GPU
    assert "layers of experts (2)" in log
    assert "RoPEs of MLA (2)" in log
    assert "torch.compile took" not in log


@pytest.mark.parametrize("model_type", ["deepseek_v3", "kimi_k2"])
def test_v3_and_kimi_with_yarn_and_the_whole_decoder(tmp_path, model_type):
    """Kimi K2 is V3 under another name. Both stretch their positions, for which vLLM has a RoPE of its own."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 10000.0}
    yarn |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    model = deepseek(tmp_path, first_k_dense_replace=1, rope_parameters=yarn, max_position_embeddings=512)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    results, log = served(tmp_path, **WHOLE)
    assert largest_error(model, PROMPTS, results) < TOLERANCES[(engine.ARGUMENTS | WHOLE)["dtype"]]
    assert "RoPEs of MLA (2)" in log
    assert "torch.compile took" not in log


def test_a_few_tokens_go_into_the_latent_s_space_and_out_of_it_on_our_kernels(tmp_path):
    model, options = deepseek(tmp_path, num_hidden_layers=1), WHOLE | STEPS | {"dtype": "float16"}
    (results,), log = engine.run(tmp_path, [REQUESTS[1:2]], KERNELS, **options)
    assert largest_error(model, PROMPTS[1:2], results) < TOLERANCES["float16"]
    assert "MLA's products with the latent (1)" in log


def test_a_drafter_without_mla_gets_the_other_backend(tmp_path):
    model, folder = deepseek(tmp_path / "target"), miniature(tmp_path / "draft", "llama")
    drafter = {"speculative_config": {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}}
    (results,), log = engine.run(tmp_path / "target", [REQUESTS[1:]], **STEPS, **drafter, disable_log_stats=False)
    assert largest_error(model, PROMPTS[1:], results) < TOLERANCES["float32"]
    assert int(re.search(r"DRAFTS (\d+)", log)[1]) > 0
    assert json.loads(re.search(r"LAYERS (.*)", log)[1]) == [["MlaImpl", 4, 1, 576], ["SurefootImpl", 4, 2, 16]]


def test_an_fp8_cache_changes_the_logprobs_only_a_little(tmp_path):
    """On a CPU, vLLM cannot gather such a cache for a long prompt's second chunk."""
    model, chosen = deepseek(tmp_path, initializer_range=0.03), slice(0 if engine.HAS_GPU else 1, None)
    (results,), _ = engine.run(tmp_path, [REQUESTS[chosen]], **STEPS, kv_cache_dtype="fp8")
    assert 1e-4 < largest_error(model, PROMPTS[chosen], results) < 0.15


@pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm90 GPU")
def test_an_fp8_latent_stays_vllm_s_in_a_model_that_is_not_compiled(tmp_path):
    model = deepseek(tmp_path, initializer_range=0.03, num_attention_heads=16, num_key_value_heads=16)
    options = WHOLE | STEPS | {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "block_size": 64}
    (results,), log = engine.run(tmp_path, [REQUESTS], **options)
    assert largest_error(model, PROMPTS, results) < TOLERANCES["bfloat16"]
    assert "RoPEs of MLA (2)" in log
    assert "attention layers" not in log


def test_with_batch_invariance_a_long_prompt_has_the_bits_of_its_chunks(tmp_path):
    """Interpreted, vLLM's own product with the latent is invariant only for rows that keep their place in a tile."""
    model, env = deepseek(tmp_path, num_hidden_layers=1), KERNELS | {"VLLM_BATCH_INVARIANT": "1"}

    def run(tokens):
        return engine.run(tmp_path, [REQUESTS[2:]], env, **WHOLE | STEPS | {"max_num_batched_tokens": tokens}).rounds[0]

    with ThreadPoolExecutor() as pool:
        whole, chunked = pool.map(run, (192, 50 if engine.HAS_GPU else 128))
    assert largest_error(model, PROMPTS[2:], whole) < TOLERANCES[(engine.ARGUMENTS | WHOLE)["dtype"]]
    assert whole == chunked


def test_sparse_mla_is_refused_by_name(tmp_path):
    deepseek(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    sparse = {
        "architectures": ["DeepseekV32ForCausalLM"],
        "index_topk": 2048,
        "index_n_heads": 64,
        "index_head_dim": 128,
    }
    (tmp_path / "config.json").write_text(json.dumps(config | sparse))
    process = engine.start(tmp_path, [], load_format="dummy", dtype="bfloat16")
    assert process.returncode
    assert "sparse MLA not supported" in process.stdout
