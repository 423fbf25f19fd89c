"""The parts of a model that vLLM runs on kernels of its own, as far as the config shows. Nothing here is an error."""

from surefoot.deploy.experts import COUNTS
from surefoot.deploy.families import Family, Mlp
from surefoot.deploy.fields import Fields
from surefoot.deploy.module_names import Part
from surefoot.deploy.weight_format import Formats, Unserved
from surefoot.ops.model import Architecture, Weights


def architecture_of(family: Family, text: Fields, whole: Fields, formats: Formats) -> Architecture:
    """``text`` is the text model's part of the config ``whole``."""
    counts = [text.values.get(name) for name in COUNTS] if family.mlp is Mlp.UNKNOWN else []
    has_experts = family.mlp is Mlp.EXPERTS or any(isinstance(each, int | float) and each > 1 for each in counts)
    has_mamba = "mamba" in family.other_layers
    return Architecture(
        model_type=whole.text("model_type"),
        linear=_kinds(formats, Part.ATTENTION, Part.MLPS, Part.HEAD),
        experts=_kinds(formats, Part.EXPERTS) if has_experts else frozenset(),
        has_mamba=has_mamba,
        has_gdn="linear_attention" in family.other_layers and not has_mamba,
    )


def _kinds(formats: Formats, *parts: Part) -> frozenset[Weights]:
    return frozenset(Weights.OTHER if isinstance(each, Unserved) else Weights.of(each) for each in formats.of(*parts))
