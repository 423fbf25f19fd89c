"""The fields that settle, in any family, that the plugin does not serve a model or that a config cannot show it."""

from surefoot.deploy.errors import CannotTellError, NotServedError
from surefoot.deploy.families import FAMILIES, MULTIMODAL
from surefoot.deploy.fields import Fields

_SPARSE = "sparse multi-head latent attention (MLA with an indexer)"
_BIDIRECTIONAL = "bidirectional attention"
# In these the indexer has defaults, so a config need not show it.
_SPARSE_TYPES = ("deepseek_v32", "glm_moe_dsa")

_UNSERVED = {
    "compress_ratios": "compressed multi-head latent attention (MLA)",
    "is_encoder_decoder": "an encoder-decoder layout",
    "add_cross_attention": "cross-attention",
}
_UNCLEAR = {
    "dual_chunk_attention_config": "vLLM may ask for dual chunked attention, which is not served",
    "per_layer_config": "its settings differ from layer to layer",
}


def refuse_unserved(config: Fields, whole: Fields) -> None:
    """``config`` is ``whole`` or the text model's part of it."""
    for name, feature in _UNSERVED.items():
        if config.get(name):
            raise _refusal(config, name, feature)
    # Of a listed family the rank may be a default. Only vLLM's MLA layers can select keys.
    if config.get("index_topk") and (config.get("kv_lora_rank") or _has_latent(config, whole)):
        raise _refusal(config, "index_topk", _SPARSE)
    if config.get("model_type") in _SPARSE_TYPES:
        raise _refusal(config, "model_type", _SPARSE)
    if config.get("is_causal") is not None and not config.switch("is_causal"):
        raise _refusal(config, "is_causal", _BIDIRECTIONAL)
    # With "vision" an image's tokens, and no others, see each other in both directions.
    if (tokens := config.get("use_bidirectional_attention")) and tokens != "vision":
        raise _refusal(config, "use_bidirectional_attention", _BIDIRECTIONAL)
    for name, doubt in _UNCLEAR.items():
        if config.get(name):
            raise CannotTellError(f"{config.describe(name)}, so {doubt}.")
    if config.get("kv_lora_rank") and not _has_latent(config, whole):
        raise CannotTellError(
            f"{config.describe('kv_lora_rank')}, and in this family vLLM may run that as MLA or as ordinary attention."
        )


def _has_latent(config: Fields, whole: Fields) -> bool:
    """Whether its family is one of those that are listed with MLA."""
    name = str(whole.get("model_type"))
    if wrapper := MULTIMODAL.get(name):
        name = str((wrapper.any_text_type and config.get("model_type")) or wrapper.text_type)
    return name in FAMILIES and FAMILIES[name].has_latent


def _refusal(config: Fields, name: str, feature: str) -> NotServedError:
    return NotServedError(
        f"{config.describe(name)}, so it uses {feature}, which is not supported. "
        "Serve it with another attention backend."
    )
