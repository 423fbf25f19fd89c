"""The configs of the models that are timed under vLLM."""

from typing import Any

_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
_32B = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64}
_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_FP8_BUT_GATES = _BLOCK_FP8 | {"ignored_layers": [f"model.layers.{each}.mlp.gate" for each in range(48)]}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*.mlp.gate"]}
_64_HEADS = {"dtype": "bfloat16", "num_attention_heads": 64, "num_key_value_heads": 8}
_LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "head_dim": 128,
}
_GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "max_position_embeddings": 131_072,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "head_dim": 64,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
_NEMOTRON_3_NANO = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "dtype": "bfloat16",
    "vocab_size": 131_072,
    "max_position_embeddings": 262_144,
    "hidden_size": 2688,
    "num_hidden_layers": 52,
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "FP8",
        "ignore": ["lm_head", "*conv1d*", "*.gate"],
    },
}
_DEEPSEEK_V2_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "dtype": "bfloat16",
    "vocab_size": 102_400,
    "max_position_embeddings": 163_840,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
}

MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3 | _8B,
    "qwen3-32b-fp8": _QWEN3 | _32B | {"quantization_config": _BLOCK_FP8},
    "qwen3-30b-a3b-fp8": _QWEN3 | _30B_A3B | {"quantization_config": _FP8_BUT_GATES},
    "nemotron-3-nano-fp8": _NEMOTRON_3_NANO,
    "llama-70b-nvfp4": _64_HEADS | _LLAMA_70B | {"quantization_config": _NVFP4},
    "qwen3-30b-a3b-nvfp4": _QWEN3 | _30B_A3B | {"quantization_config": _NVFP4},
    "gpt-oss-20b": _64_HEADS | _GPT_OSS_20B,
    "deepseek-v2-lite": _DEEPSEEK_V2_LITE,
}
#: Two engines of these do not fit in 80 GB.
LARGE = frozenset(("llama-70b-nvfp4",))
#: What else vLLM is given. Most of Nemotron's cache is its Mamba layers' state.
ARGUMENTS: dict[str, dict[str, Any]] = {
    "nemotron-3-nano-fp8": {"kv_cache_dtype": "fp8", "kv_cache_memory_bytes": 4608 << 20},
}


def with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Only the first ones."""
    kinds = {name: value[:layers] for name, value in config.items() if name == "hybrid_override_pattern"}
    return config | kinds | {"num_hidden_layers": min(layers, config["num_hidden_layers"])}
