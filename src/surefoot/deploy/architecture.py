"""The parts of a model that vLLM runs on kernels of its own, as far as the config shows. Nothing here is an error."""

from surefoot.deploy.experts import COUNTS
from surefoot.deploy.families import Family, Mlp
from surefoot.deploy.fields import Fields
from surefoot.deploy.quantization import QuantFile
from surefoot.deploy.weight_format import has_float4, weight_format
from surefoot.errors import InputError
from surefoot.ops.model import Architecture, Weights


def architecture_of(family: Family, text: Fields, whole: Fields, quant_file: QuantFile) -> Architecture:
    """``text`` is the text model's part of the config ``whole``."""
    counts = [text.values.get(name) for name in COUNTS] if family.mlp is Mlp.UNKNOWN else []
    has_experts = family.mlp is Mlp.EXPERTS or any(isinstance(each, int | float) and each > 1 for each in counts)
    float4 = Weights.FLOAT4 if has_float4(whole, quant_file) else None
    try:
        fp8 = weight_format(whole, quant_file)
    except InputError:
        linear = float4 or Weights.OTHER
    else:
        linear = Weights.DENSE if fp8 is None else Weights.FP8 if fp8.fp8_inputs else Weights.FP8_WEIGHTS_ONLY
    has_mamba = "mamba" in family.other_layers
    return Architecture(
        model_type=whole.text("model_type"),
        linear=linear,
        experts=(float4 or linear) if has_experts else None,
        has_mamba=has_mamba,
        has_gdn="linear_attention" in family.other_layers and not has_mamba,
    )
