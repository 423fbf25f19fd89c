"""Reads a model's shapes on one GPU from its config."""

import difflib
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from surefoot import checks
from surefoot.deploy.architecture import architecture_of
from surefoot.deploy.cache_type import cache_type
from surefoot.deploy.config_file import read_config, read_quant_file
from surefoot.deploy.deployment import layers_of
from surefoot.deploy.errors import CannotTellError, NotServedError
from surefoot.deploy.experts import with_experts
from surefoot.deploy.families import FAMILIES, MULTIMODAL, Family
from surefoot.deploy.fields import Fields, quote
from surefoot.deploy.latent import decompressed_head_dim, latent_of
from surefoot.deploy.layouts import MAX_LAYERS, Layer, layer_count
from surefoot.deploy.plain import plain_family
from surefoot.deploy.projections import with_linear_layers
from surefoot.deploy.quantization import QuantFile
from surefoot.deploy.refusals import refuse_unserved
from surefoot.deploy.servers import Server, as_run_by, vllm_dtype
from surefoot.deploy.tower import with_tower
from surefoot.deploy.weight_format import formats_of
from surefoot.errors import InputError
from surefoot.ops.model import AttentionLayer, Model

MAX_HEADS = 4096
_LARGEST = 2**31 - 1
_DTYPES = {checks.dtype_name(dtype): dtype for dtype in checks.FLOATS}
_WITHOUT_A_CONFIG = (
    "The plugin may well serve it. For a bundle, run `surefoot bundle build --all --target GPU --out DIR`, or start "
    "the server once with SUREFOOT_RECORD=FILE and run `surefoot bundle build --record FILE --out DIR`."
)


class _TextModel(NamedTuple):
    model_type: str
    family: Family
    config: Fields
    is_wrapped: bool  # in a multimodal model


def read_model(
    name: str,
    *,
    tp: int = 1,
    dtype: torch.dtype | None = None,
    kv_dtype: torch.dtype | None = None,
    page_size: int = 16,
    batch_invariant: bool = False,
    servers: Sequence[Server] = (Server.LIBRARY,),
) -> Model:
    """``name`` is a Hugging Face id, a model folder or a config file. ``tp`` GPUs share each layer's heads."""
    tp = checks.integer("tp", tp, 1, MAX_HEADS)
    whole, quant_file = Fields(read_config(name)), functools.cache(lambda: read_quant_file(name))
    try:
        text = _text_model(whole)
        model = replace(_shapes(text, tp), page_size=page_size, batch_invariant=batch_invariant)
        if dtype is None:
            model = _with_stated_dtype(model, whole, text.config)
            auto_dtype = vllm_dtype(whole.text("model_type"), model.dtype)
        else:
            model, auto_dtype = replace(model, dtype=dtype, dtype_source="--dtype"), dtype
        model = _with_cache_type(model, whole, quant_file, kv_dtype)
        sizes, formats = _with_defaults(text.config, text.family), formats_of(whole, quant_file)
        model = with_linear_layers(model, text.family, sizes, formats, tp)
        model = replace(model, architecture=architecture_of(text.family, text.config, whole, formats))
        model = with_experts(model, sizes, formats, tp)
        if text.is_wrapped or whole.get("vision_config"):
            model = with_tower(model, whole, tp)
        model = as_run_by(servers, model, auto_dtype, _stated_softcap(text.config))
        layers_of(model)  # an operator may refuse the options
    except CannotTellError as error:
        message = f"Surefoot cannot tell what the model {name!r} needs: {error} {_WITHOUT_A_CONFIG}"
        raise CannotTellError(message) from None
    except InputError as error:
        kind = NotServedError if isinstance(error, NotServedError) else InputError
        raise kind(f"The model {name!r} cannot be served: {error}") from None
    return model


def _text_model(whole: Fields) -> _TextModel:
    nested = whole.section("text_config")
    for config in filter(None, (nested, whole)):
        refuse_unserved(config, whole)
    if whole.get("model_type") is None:
        raise InputError("its config has no model_type. Give the config.json that Transformers saves with the weights.")
    outer = whole.text("model_type")
    wrapper = MULTIMODAL.get(outer)
    if outer in FAMILIES:
        return _TextModel(outer, FAMILIES[outer], whole, is_wrapped=False)
    if wrapper is None:
        text = nested or whole
        model_type = outer if text.get("model_type") is None else text.text("model_type")
        plain = _unlisted(whole, whole, text)
        return _TextModel(model_type, FAMILIES.get(model_type, plain), text, nested is not None)
    if not wrapper.any_text_type:
        return _TextModel(wrapper.text_type, FAMILIES[wrapper.text_type], nested or whole, is_wrapped=True)
    if nested is None:
        raise whole.wrong("text_config", "the config of the text model")
    model_type = replace(nested, defaults={"model_type": wrapper.text_type}).text("model_type")
    family = FAMILIES.get(model_type) or _unlisted(nested, whole, nested)
    return _TextModel(model_type, family, nested, is_wrapped=True)


def _unlisted(named_in: Fields, whole: Fields, text: Fields) -> Family:
    try:
        return plain_family(whole, text)
    except CannotTellError as doubt:
        typed = named_in.text("model_type")[:100].lower()
        nearest = difflib.get_close_matches(typed, [*FAMILIES, *MULTIMODAL], n=1, cutoff=0.95)
        raise CannotTellError(
            f"{named_in.describe('model_type')}, which is not a family that Surefoot knows"
            f"{f' (the nearest: {quote(nearest[0])})' if nearest else ''}, and {doubt}"
        ) from None


def _shapes(text: _TextModel, tp: int) -> Model:
    """All that does not depend on the server's choice of types."""
    family = text.family
    config = _with_defaults(text.config, family)
    heads = _heads_per_gpu(config, "num_key_value_heads", tp)
    local = AttentionLayer(*heads, _head_dim(config, family), None, _softcap(config, family), family.sinks)
    if "v_head_dim" in family.options and (family.options["v_head_dim"] or config.get("v_head_dim") is not None):
        local = local._replace(v_head_dim=config.integer("v_head_dim", 1, _LARGEST))
    kinds = {
        Layer.FULL: _with_global_heads(local, config, family, tp),
        Layer.SLIDING: local._replace(
            kv_heads=_heads_per_gpu(config, "num_key_value_heads", tp, family.sliding_kv_factor)[1],
            window=_window(config, family),
            sinks=family.sinks or family.sliding_sinks,
        ),
    }
    layers = Counter(kinds[layer] for layer in _layers(config, family) if layer in kinds)
    if not layers:
        raise NotServedError("none of its layers is an attention layer, so it needs no attention kernels.")
    vocab, chunk = (
        config.integer("vocab_size", 1, _LARGEST),
        config.optional_integer("attention_chunk_size", 0, _LARGEST),
    )
    latent = latent_of(config) if family.has_latent else None
    model = Model(text.model_type, dict(layers), vocab, chunk=chunk or None, latent=latent)
    try:
        layers_of(model)
    except InputError as error:
        raise NotServedError(str(error)) from None
    return model


def _with_cache_type(model: Model, whole: Fields, quant_file: QuantFile, given: torch.dtype | None) -> Model:
    kv_dtype, source, passed_over = cache_type(whole, quant_file, given)
    model = replace(model, kv_dtype=kv_dtype, kv_dtype_source=source)
    if passed_over:
        fact = f"{passed_over}, but vLLM does not act on it in this form, so the KV cache has the model's dtype."
    elif kv_dtype != given:
        fact = f"The KV cache is {checks.dtype_name(kv_dtype)}, as vLLM reads it from {source}."
    else:
        return model
    return replace(model, notes=(*model.notes, f"{fact} --kv-dtype chooses another."))


def _with_defaults(text: Fields, family: Family) -> Fields:
    values = {name: value for name, value in text.values.items() if name not in family.ignored}
    return Fields(values, text.prefix, {**family.shape._asdict(), **family.options}, family.aliases)


def _with_stated_dtype(model: Model, whole: Fields, text: Fields) -> Model:
    """The outer config's comes first, and the newer name before the older, as when the weights are loaded."""
    for config in filter(None, (whole, text, whole.section("vision_config"))):
        for name in ("dtype", "torch_dtype"):
            value = config.get(name)
            if value is None:
                continue
            if not isinstance(value, str) or value not in _DTYPES:
                raise InputError(
                    f"{config.describe(name)}; it must be {' or '.join(_DTYPES)}. Choose one with --dtype."
                )
            return replace(model, dtype=_DTYPES[value], dtype_source=config.label(name))
    note = (
        "The config states no dtype, so bfloat16 is assumed. vLLM goes by the weights, which are not read here: "
        "if they are float16, give --dtype float16."
    )
    source = "assumed, as the config states no dtype"
    return replace(model, dtype=torch.bfloat16, dtype_source=source, notes=(*model.notes, note))


def _heads_per_gpu(config: Fields, kv_field: str, tp: int, kv_factor: int = 1) -> tuple[int, int]:
    """Query heads are shared out. So are KV heads, until each GPU has one; beyond that they are copied."""
    q_heads = config.integer("num_attention_heads", 1, MAX_HEADS)
    kv_heads = kv_factor * (config.optional_integer(kv_field, 1, MAX_HEADS) or q_heads)
    if q_heads % kv_heads:
        raise config.wrong(kv_field, f"a divisor of the {q_heads} query heads" + f" over {kv_factor}" * (kv_factor > 1))
    sizes = [n for n in range(1, q_heads + 1) if q_heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if tp not in sizes:
        raise InputError(
            f"tp is {tp}; it must divide the {q_heads} query heads, and divide or be a multiple of the {kv_heads} KV "
            f"heads. Set --tp to one of {', '.join(map(str, sizes))}."
        )
    return q_heads // tp, max(kv_heads // tp, 1)


def _head_dim(config: Fields, family: Family) -> int:
    """Where a family has a head dim of its own, the hidden size says nothing about it, so null is an error."""
    if family.has_latent:
        return decompressed_head_dim(config)
    if family.shape.head_dim is not None or config.get("head_dim") is not None:
        head_dim = config.integer("head_dim", 1, _LARGEST)
    else:
        heads = config.integer("num_attention_heads", 1, MAX_HEADS)
        head_dim, left = divmod(config.integer("hidden_size", 1, _LARGEST), heads)
        if left:
            raise config.wrong("hidden_size", f"a multiple of the {heads} query heads, since there is no head_dim")
    return head_dim


def _with_global_heads(layer: AttentionLayer, config: Fields, family: Family, tp: int) -> AttentionLayer:
    """The layers without a window may have a head dim of their own, and KV heads too where keys serve as values."""
    if "global_head_dim" not in family.options:
        return layer
    if config.switch("attention_k_eq_v") and config.get("num_global_key_value_heads") is not None:
        layer = layer._replace(kv_heads=_heads_per_gpu(config, "num_global_key_value_heads", tp)[1])
    return layer._replace(head_dim=config.optional_integer("global_head_dim", 1, _LARGEST) or layer.head_dim)


def _softcap(config: Fields, family: Family) -> float | None:
    return _stated_softcap(config) if "attn_logit_softcapping" in family.options else None


def _stated_softcap(config: Fields) -> float | None:
    return config.optional_number("attn_logit_softcapping", 0, _LARGEST) or None


def _window(config: Fields, family: Family) -> int | None:
    if "sliding_window" not in family.options:
        return None
    if "use_sliding_window" in family.options and not config.switch("use_sliding_window"):
        return None
    if "sliding_window_size" in family.options and config.get("sliding_window_size") is not None:
        return config.integer("sliding_window_size", 0, _LARGEST) + 1  # it does not count the query's own key
    return config.optional_integer("sliding_window", 0, 2**63 - 1) or None


def _layers(config: Fields, family: Family) -> list[Layer]:
    if config.get("layer_types") is None:
        return family.layout(config)
    kinds = {"full_attention": Layer.FULL, "attention": Layer.FULL} | dict.fromkeys(family.other_layers, Layer.OTHER)
    if "sliding_window" in family.options:
        kinds["sliding_attention"] = Layer.SLIDING
    if config.get("attention_chunk_size"):
        kinds["chunked_attention"] = Layer.FULL  # vLLM cuts the requests into chunks, and attends within each as usual
    listed = config.choices("layer_types", kinds, MAX_LAYERS)
    if family.shape.num_hidden_layers is not None and len(listed) != layer_count(config):
        raise InputError(
            f"{config.label('layer_types')} has {len(listed)} entries and {config.describe('num_hidden_layers')}; "
            "they must agree. Correct the config."
        )
    return [kinds[name] for name in listed]
