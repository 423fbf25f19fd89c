"""A model's layers of experts on one GPU, cut by tensor parallelism as in vLLM.

As with linear layers, what a config does not settle is left out with its reason, and is never an error.
"""

from dataclasses import replace

from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.fields import Fields
from surefoot.deploy.layouts import MAX_LAYERS, layer_count
from surefoot.deploy.projections import LARGEST, with_reason
from surefoot.deploy.quantization import QuantFile
from surefoot.deploy.weight_format import BLOCK, weight_format
from surefoot.errors import InputError
from surefoot.ops.model import ExpertsLayer, Fp8Weights, Model, Weights

#: The names that families give each number. The first that a config has counts.
COUNTS = "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
_TOP_KS = "num_experts_per_tok", "moe_k", "top_k_experts"
_WIDTHS = "moe_intermediate_size", "intermediate_size"
_HIDDEN_SIZES = "moe_latent_size", "hidden_size"
_SERVED = Weights.DENSE, Weights.FP8


def with_experts(model: Model, text: Fields, whole: Fields, quant_file: QuantFile, tp: int) -> Model:
    """``text`` is the text model's part of the config ``whole``. The model must have its architecture."""
    if model.architecture.experts is None:
        return model
    try:
        if model.architecture.experts not in _SERVED:
            raise CannotTellError("their format has no kernel under vLLM")
        layer = _layer(text, weight_format(whole, quant_file), tp, gated=model.family != "nemotron_h")
        return replace(model, experts={layer: _count(text)})
    except InputError as error:
        return replace(model, unread_experts=(with_reason("the experts", error),))


def _layer(text: Fields, fp8: Fp8Weights | None, tp: int, gated: bool) -> ExpertsLayer:
    names = [_first_given(text, each) for each in (COUNTS, _TOP_KS, _HIDDEN_SIZES, _WIDTHS)]
    experts, top_k, hidden, width = (text.integer(name, 1, LARGEST) for name in names)
    in_blocks = fp8 is not None and fp8.block_scales and tp > 1
    if width % (tp * (BLOCK[0] if in_blocks else 1)):
        how = " in whole blocks of scales" * in_blocks
        raise CannotTellError(f"{text.describe(names[-1])}, which {tp} GPUs cannot share{how}")
    return ExpertsLayer(experts, top_k, hidden, width // tp, gated, fp8)


def _count(text: Fields) -> int:
    """Only reports use it."""
    pattern, kinds = text.get("hybrid_override_pattern"), text.get("layers_block_type")
    if isinstance(kinds, list) and "moe" in kinds:
        return kinds.count("moe")
    if isinstance(pattern, str) and "E" in pattern:
        return pattern.count("E")
    return max(1, layer_count(text) - (text.optional_integer("first_k_dense_replace", 0, MAX_LAYERS) or 0))


def _first_given(text: Fields, names: tuple[str, ...]) -> str:
    return next((name for name in names if text.get(name) is not None), names[0])
