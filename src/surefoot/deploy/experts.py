"""A model's layers of experts on one GPU, cut by tensor parallelism as in vLLM.

As with linear layers, what a config does not settle is left out with its reason, and is never an error.
"""

import math
from dataclasses import replace

from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.fields import Fields
from surefoot.deploy.layouts import MAX_LAYERS, layer_count
from surefoot.deploy.module_names import Part
from surefoot.deploy.projections import LARGEST, with_reason
from surefoot.deploy.schemes import BLOCK, INT4_GROUP_MULTIPLE, MXFP4
from surefoot.deploy.weight_format import Formats
from surefoot.errors import InputError
from surefoot.ops.model import ExpertsLayer, Format, FourBitWeights, Fp8Weights, Model, Weights
from surefoot.runtime.variant import round_up

#: The names that families give each number. The first that a config has counts.
COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_TOP_KS = "num_experts_per_tok", "moe_k", "top_k_experts"
_WIDTHS = "moe_intermediate_size", "intermediate_size"
_HIDDEN_SIZES = "moe_latent_size", "hidden_size"


def with_experts(model: Model, text: Fields, formats: Formats, tp: int) -> Model:
    """``text`` is the text model's config. The model must have its architecture. Each format counts every layer."""
    if not model.architecture.experts:
        return model
    try:
        count = _count(text)
    except InputError as error:
        return replace(model, unread_experts=(with_reason("the experts", error),))
    served = dict.fromkeys([*formats.served(Part.EXPERTS), *[None] * (formats.quantised_experts < count)])
    name = "some experts" if len(formats.of(Part.EXPERTS)) > 1 else "the experts"
    layers, unread = {}, [f"{name} ({reason})" for reason in filter(None, [formats.why_unserved(Part.EXPERTS)])]
    for format in served:
        try:
            layers[_layer(text, format, tp, model.family)] = count
        except InputError as error:
            unread.append(with_reason(name, error))
    return replace(model, experts=layers, unread_experts=tuple(dict.fromkeys(unread)))


def _layer(text: Fields, format: Format, tp: int, family: str) -> ExpertsLayer:
    if Weights.of(format) is Weights.FP8_WEIGHTS_ONLY:
        raise CannotTellError("their format has no kernel under vLLM")
    names = [text.first_given(each) for each in (COUNTS, _TOP_KS, _HIDDEN_SIZES, _WIDTHS)]
    experts, top_k, hidden, whole_width = (text.integer(name, 1, LARGEST) for name in names)
    in_blocks = isinstance(format, Fp8Weights) and format.block_scales and tp > 1
    if whole_width % (tp * (BLOCK[0] if in_blocks else 1)):
        how = " in whole blocks of scales" * in_blocks
        raise CannotTellError(f"{text.describe(names[-1])}, which {tp} GPUs cannot share{how}")
    width = whole_width // tp
    if isinstance(format, FourBitWeights) and format.group:
        if format == MXFP4 and family == "gpt_oss":  # its loader cuts between groups, and pads the last GPU's share
            width = round_up(width, format.group)
        format = _in_whole_groups(format, format.group, hidden, width)
    return ExpertsLayer(experts, top_k, hidden, width, family != "nemotron_h", format)


def _in_whole_groups(format: FourBitWeights, group: int, *sizes: int) -> FourBitWeights:
    if format.regroups and not (common := math.gcd(group, *sizes)) % INT4_GROUP_MULTIPLE:
        return format._replace(group=common)
    for size in sizes:
        if not format.suits(size):
            raise CannotTellError(f"a GPU's rows of {size:,} end inside a group of {group}")
    return format


def _count(text: Fields) -> int:
    """Only reports use it."""
    pattern, kinds = text.get("hybrid_override_pattern"), text.get("layers_block_type")
    if isinstance(kinds, list) and "moe" in kinds:
        return kinds.count("moe")
    if isinstance(pattern, str) and "E" in pattern:
        return pattern.count("E")
    return max(1, layer_count(text) - (text.optional_integer("first_k_dense_replace", 0, MAX_LAYERS) or 0))
