"""Names the kinds of attention that cannot be served, whichever family a config is of."""

from surefoot.deploy.fields import Fields
from surefoot.errors import InputError

_LATENT = "multi-head latent attention (MLA)"
_CHUNKED = "chunked attention"
_BIDIRECTIONAL = "bidirectional attention"

_BY_FIELD = {
    "kv_lora_rank": _LATENT,
    "attention_chunk_size": _CHUNKED,
    "dual_chunk_attention_config": f"dual {_CHUNKED}",
    "is_encoder_decoder": "an encoder-decoder layout",
    "add_cross_attention": "cross-attention",
    "use_bidirectional_attention": _BIDIRECTIONAL,
    "per_layer_config": "settings that differ from layer to layer",
}
# In these the field has a default, so a config need not show it.
_BY_TYPE = {"deepseek_v2": _LATENT, "deepseek_v3": _LATENT, "llama4": _CHUNKED, "llama4_text": _CHUNKED}


def refuse_unserved(config: Fields) -> None:
    for name, feature in _BY_FIELD.items():
        if config.get(name):
            raise _refusal(config, name, feature)
    if config.get("is_causal") is not None and not config.switch("is_causal"):
        raise _refusal(config, "is_causal", _BIDIRECTIONAL)
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in _BY_TYPE:
        raise _refusal(config, "model_type", _BY_TYPE[model_type])


def _refusal(config: Fields, name: str, feature: str) -> InputError:
    return InputError(
        f"{config.describe(name)}, so it uses {feature}, which is not supported. "
        "Serve it with another attention backend."
    )
