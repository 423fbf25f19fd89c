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
_FEATURES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},  # sinks
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # learnt positions
}
FAMILIES = list(_FEATURES)


def miniature_config(family, **overrides):
    return transformers.AutoConfig.for_model(family, **(_SHAPE | _FEATURES.get(family, {}) | overrides))


def miniature_pair(family, auto=transformers.AutoModelForCausalLM, **overrides):
    """The same weights with Transformers' own attention, and with Surefoot's."""
    register()
    config = miniature_config(family, **overrides)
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
