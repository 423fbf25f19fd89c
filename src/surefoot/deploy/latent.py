"""Multi-head latent attention (MLA): its sizes in a config, and the form in which vLLM runs it."""

from dataclasses import replace

from surefoot.deploy.fields import Fields
from surefoot.ops.model import AttentionLayer, Latent, Model

_LARGEST = 2**30 - 1  # so that a sum of two fits 32 bits


def latent_of(config: Fields) -> Latent:
    return Latent(
        config.integer("kv_lora_rank", 1, _LARGEST),
        config.integer("qk_rope_head_dim", 1, _LARGEST),
        config.optional_integer("q_lora_rank", 1, _LARGEST),
    )


def decompressed_head_dim(config: Fields) -> int:
    return config.integer("qk_nope_head_dim", 1, _LARGEST) + latent_of(config).rope_dim


def over_the_latent(model: Model, latent: Latent) -> Model:
    """The cache holds the latent, as one KV head. vLLM decompresses it for prefill, which would give other bits."""
    ((heads, count),) = model.attention.items()
    paged = AttentionLayer(heads.q_heads, 1, latent.kv_rank + latent.rope_dim, v_head_dim=latent.kv_rank)
    return replace(model, attention={paged: count}, prefill={} if model.batch_invariant else model.attention)
