"""A model's linear layers on one GPU, fused and divided as in vLLM.

A model is served without them, so what a config does not settle is left out with its reason, and is never an error.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.families import Family, Mlp
from surefoot.deploy.fields import Fields
from surefoot.deploy.layouts import layer_count
from surefoot.deploy.module_names import Part
from surefoot.deploy.weight_format import Formats, reason_of
from surefoot.errors import InputError
from surefoot.ops.model import Latent, LinearLayer, Model
from surefoot.runtime.variant import ceil_div, round_up

LARGEST = 2**31 - 1
_VOCAB_MULTIPLE = 64  # vLLM pads the LM head to it

#: The n and k of some layers, and how many there are.
Shapes = Iterator[tuple[int, int, int]]


def with_linear_layers(model: Model, family: Family, text: Fields, formats: Formats, tp: int) -> Model:
    """``text`` is the text model's config, with the family's defaults. A shape counts in each of its part's formats."""
    try:
        head = ceil_div(round_up(model.vocab, _VOCAB_MULTIPLE), tp), _hidden_size(text), 1
    except InputError as error:
        return replace(model, unread_linear=(with_reason("all layers", error),))
    unread = ["the layers that do not attend"] * bool(family.other_layers)
    attention = _latent_attention(model, model.latent, text) if model.latent else _attention(model, family, text)
    parts = [(list(attention), formats.served(Part.ATTENTION))]
    try:
        parts.append((list(_mlps(family, text, tp)), formats.served(Part.MLPS)))
        unread += ["the routers"] * (family.mlp is Mlp.EXPERTS)
    except InputError as error:
        mlps = "the routers and any shared experts" if family.mlp is Mlp.EXPERTS else "the MLPs"
        mlps = f"the dense MLPs, {mlps}" if family.has_latent else mlps
        unread.append(with_reason(mlps, error))
        # The attention's shapes then bring the kernels of the MLPs' formats.
        parts.append((parts[0][0], [each for each in formats.served(Part.MLPS) if each and each not in parts[0][1]]))
    parts.append(([head], list(dict.fromkeys([*formats.served(Part.HEAD), None]))))
    if reason := formats.why_unserved(Part.ATTENTION, Part.MLPS, Part.HEAD):
        is_a_mix = formats.served(Part.ATTENTION, Part.MLPS)
        unread = [*unread, f"some layers ({reason})"] if is_a_mix else [f"all but the LM head ({reason})"]
    layers: Counter[LinearLayer] = Counter()
    for shapes, own_formats in parts:
        for format, (n, k, count) in product(own_formats, shapes):
            layers[LinearLayer(n, k, format)] += count
    return replace(model, linear=dict(layers), unread_linear=tuple(unread))


def _attention(model: Model, family: Family, text: Fields) -> Shapes:
    """Q, K and V are one product."""
    hidden = _hidden_size(text)
    for layer, count in model.attention.items():
        heads = layer.q_heads * (2 if family.gates_attention else 1) + layer.kv_heads
        yield heads * layer.head_dim + layer.kv_heads * layer.value_dim, hidden, count
        yield hidden, layer.q_heads * layer.value_dim, count


def _latent_attention(model: Model, latent: Latent, text: Fields) -> Shapes:
    """So are the two projections down to a low rank, which are not divided. ``model`` has the decompressed heads."""
    hidden = _hidden_size(text)
    for layer, count in model.attention.items():
        yield (latent.q_rank or 0) + latent.kv_rank + latent.rope_dim, hidden, count
        yield layer.q_heads * layer.head_dim, latent.q_rank or hidden, count
        yield layer.q_heads * (layer.head_dim - latent.rope_dim + layer.value_dim), latent.kv_rank, count
        yield hidden, layer.q_heads * layer.value_dim, count


def _mlps(family: Family, text: Fields, tp: int) -> Shapes:
    """So are the gate and the up projection."""
    hidden = _hidden_size(text)
    for name, width, count in _mlp_widths(family, text):
        if width % tp:
            raise CannotTellError(f"{text.describe(name)}, which {tp} GPUs cannot share")
        yield width // tp * (1 if family.mlp in (Mlp.PLAIN, Mlp.GPT2) else 2), hidden, count
        yield hidden, width // tp, count


def _mlp_widths(family: Family, text: Fields) -> Iterator[tuple[str, int, int]]:
    """The field that gives a width, the width, and how many layers have it. Shared experts are one MLP."""
    if family.has_latent:
        count = layer_count(text)
        if dense := min(count, text.optional_integer("first_k_dense_replace", 0, LARGEST) or 0):
            yield "intermediate_size", text.integer("intermediate_size", 1, LARGEST), dense
        if dense < count and (shared := text.optional_integer("n_shared_experts", 0, LARGEST)):
            yield "moe_intermediate_size", shared * text.integer("moe_intermediate_size", 1, LARGEST), count - dense
    elif family.mlp in (Mlp.EXPERTS, Mlp.UNKNOWN):
        raise CannotTellError("their shapes are not known")
    elif family.mlp is Mlp.GPT2:
        yield "n_inner", text.optional_integer("n_inner", 1, LARGEST) or 4 * _hidden_size(text), layer_count(text)
    else:
        yield "intermediate_size", text.integer("intermediate_size", 1, LARGEST), layer_count(text)


def _hidden_size(text: Fields) -> int:
    return text.integer("hidden_size", 1, LARGEST)


def with_reason(part: str, error: InputError) -> str:
    return f"{part} ({reason_of(error)})"
