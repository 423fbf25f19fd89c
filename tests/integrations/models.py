"""Miniature models with random weights, each standing for a feature of attention."""

import copy

import tokenizers
import torch
import transformers

from surefoot.integrations.transformers import register
from tests.support import DEVICE

_SHAPE = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # large enough that attention decides the tokens
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
_FEATURES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},  # sinks
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # learnt positions
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 2, "num_key_value_heads": 4},  # heads of 32 in K and 16 in V
}
FAMILIES = list(_FEATURES)
_GROUPED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
_ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
#: Each stands for a way of routing, or an activation.
WITH_EXPERTS = {
    "qwen3_moe": _ROUTED | {"num_experts": 8, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "glm4_moe": _ROUTED | _GROUPED | {"first_k_dense_replace": 0, "attention_bias": True},
    "deepseek_v3": _ROUTED | _GROUPED | _LATENT | {"first_k_dense_replace": 0, "num_key_value_heads": 4},
    "nemotron_h": _ROUTED | _GROUPED | _MAMBA | {"moe_shared_expert_intermediate_size": 48},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def miniature_config(family, **overrides):
    return transformers.AutoConfig.for_model(family, **(_SHAPE | _FEATURES.get(family, {}) | overrides))


def miniature_pair(family, auto=transformers.AutoModelForCausalLM, **overrides):
    """The same weights with Transformers' own attention, and with Surefoot's."""
    return pair_of(miniature_config(family, **overrides), auto)


def pair_of(config, auto):
    register()
    stock, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name, experts_implementation="eager")
        for name in ("eager", "surefoot")
    )
    ours.load_state_dict(stock.state_dict())
    return stock.to(DEVICE).eval(), ours.to(DEVICE).eval()


def save_with_tokenizer(model, folder):
    """The word "7" is token 7, up to ten past the vocabulary."""
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(210)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def left_padded(prompts):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE),
        "attention_mask": torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=DEVICE),
    }


def greedy(model, prompts, tokens, **options):
    inputs = left_padded(prompts)
    ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=0, **options)
    return ids[:, inputs["input_ids"].shape[1] :].tolist()
