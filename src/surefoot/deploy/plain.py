"""Reads a config of no known family, if its fields leave nothing to a default or to the model's own code."""

import re

from surefoot.deploy import layouts
from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.families import Family, Mlp, Shape
from surefoot.deploy.fields import Fields, quote

_REQUIRED = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
# Each is off unless the config states it. The global ones are those of the layers without a window.
_OPTIONS = ("sliding_window", "attn_logit_softcapping", "global_head_dim", "num_global_key_value_heads", "v_head_dim")
_UNDERSTOOD = {
    *_REQUIRED,
    *_OPTIONS,
    *("layer_types", "attention_chunk_size", "attention_k_eq_v", "use_bidirectional_attention", "is_causal"),
    # These change what goes into attention, and none of its kernels.
    *("attention_bias", "attention_dropout", "attn_scale", "attn_temperature_tuning", "num_kv_shared_layers"),
    "vocab_size_per_layer_input",
}
# A field with one of these in its name may change the attention, or put another kind of layer in its place.
_SUSPECT = re.compile(
    r"att(entio)?n|head|kv|key|window|sink|alibi|spars|prefix|lora|lambda|mamba|ssm|conv|linear|hybrid|pattern"
    r"|layers?_type|loop|recur|stack|vocab|(?<!token_)index|(?<!moe_)block|(?<!moe_layer_)step"
)
_GENERATES = ("ForCausalLM", "ForConditionalGeneration")


def plain_family(whole: Fields, text: Fields) -> Family:
    """``text`` is the text model's part of ``whole``, or all of it."""
    if doubt := _doubt(whole, text):
        raise CannotTellError(doubt)
    # No default of the shape is ever used, since all of it is stated.
    return Family(Shape(0, 0, 0, 0), layouts.all_full, dict.fromkeys(_OPTIONS), mlp=Mlp.UNKNOWN)


def _doubt(whole: Fields, text: Fields) -> str | None:
    if whole.get("auto_map"):
        return "it comes with code of its own (auto_map)."
    if whole.get("transformers_version") is None:
        return "it has no transformers_version, so it may lack fields that Transformers would have saved."
    classes = whole.get("architectures")
    if not (isinstance(classes, list) and len(classes) == 1 and str(classes[0]).endswith(_GENERATES)):
        return f"{whole.describe('architectures')}, so it may not generate text."
    for config in (text, whole):
        for name, value in config.values.items():
            if value and name not in _UNDERSTOOD and not name.startswith("_") and _SUSPECT.search(name):
                return f"it has the field {quote(config.prefix + name)}, which may change its attention."
    for name in _REQUIRED:
        if text.get(name) is None:
            return f"{text.describe(name)}."
    if text.get("layer_types") is None and (text.get("sliding_window") or text.get("global_head_dim")):
        return "it has no layer_types to say which layers have a window."
    return None
