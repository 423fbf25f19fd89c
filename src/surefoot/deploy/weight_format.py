"""The format of a checkpoint's projections, as vLLM reads it from the config.

The lists of modules that a checkpoint keeps in 16 bits are not read. The LM head has those modules' kernels, and an fp8
layer's workspace is no smaller than theirs.
"""

from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.fields import Fields
from surefoot.deploy.quantization import QuantFile, declared_elsewhere, is_float, method_of
from surefoot.errors import InputError
from surefoot.ops.model import Fp8Weights

BLOCK = [128, 128]
_PER_ROW = Fp8Weights(block_scales=False, fp8_inputs=True)
# Despite its name, vLLM rounds the inputs of the last.
_MODELOPT = {"fp8": _PER_ROW, "fp8_per_channel_per_token": _PER_ROW, "fp8_pb_wo": Fp8Weights(True, True)}


def weight_format(config: Fields, quant_file: QuantFile) -> Fp8Weights | None:
    """None is the model's dtype. An InputError names the field that gives any other format."""
    quant = config.section("quantization_config") or declared_elsewhere(config)
    if quant is None:
        file, values = quant_file()
        return None if values is None else _modelopt(Fields(values, f"{file}: "))
    match method_of(quant):
        case "fp8":
            return Fp8Weights(_has_blocks(quant, "weight_block_size"), fp8_inputs=True)
        case "fbgemm_fp8":
            return _PER_ROW
        case "compressed-tensors":
            return _compressed_tensors(quant)
        case "mxfp4":  # only the experts are
            return None
        case method if not method or method.startswith("modelopt"):
            return _modelopt(quant)
    raise _other_format(quant, "quant_method")


def has_float4(config: Fields, quant_file: QuantFile) -> bool:
    """Whether all that is quantised is NVFP4 or MXFP4. False if the config does not show that."""
    try:
        quant = config.section("quantization_config") or declared_elsewhere(config) or Fields(quant_file()[1] or {})
        if method_of(quant) == "compressed-tensors":
            groups = quant.section("config_groups") or Fields({})
            weights = [group.section("weights") for group in map(groups.section, groups.values) if group]
            return bool(weights) and all(each and is_float(each, bits=4) for each in weights)
        algorithm = (quant.section("quantization") or quant).get("quant_algo")
        return method_of(quant) == "mxfp4" or str(algorithm).lower() in ("nvfp4", "w4a16_nvfp4")
    except InputError:
        return False


def _modelopt(quant: Fields) -> Fp8Weights | None:
    quant = quant.section("quantization") or quant
    if "quant_algo" in quant.values and quant.get("quant_algo") is None:  # only the cache is quantised
        return None
    if found := _MODELOPT.get(quant.text("quant_algo").lower()):
        return found
    raise _other_format(quant, "quant_algo")


def _compressed_tensors(quant: Fields) -> Fp8Weights | None:
    groups = quant.section("config_groups") or Fields({})
    formats = {_of_group(group) for group in map(groups.section, groups.values) if group}
    if len(formats) > 1:
        raise CannotTellError(f"{quant.label('config_groups')} has several formats")
    return next(iter(formats), None)


def _of_group(group: Fields) -> Fp8Weights | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights is None:
        return None
    for scheme in filter(None, (weights, inputs)):
        if not is_float(scheme, bits=8):
            raise _other_format(scheme, "type" if scheme.get("num_bits") == 8 else "num_bits")
    if weights.get("strategy") not in (None, "tensor", "channel", "block"):
        raise _other_format(weights, "strategy")
    return Fp8Weights(_has_blocks(weights, "block_structure"), fp8_inputs=inputs is not None)


def _has_blocks(fields: Fields, name: str) -> bool:
    if fields.get(name) not in (None, BLOCK):
        raise _other_format(fields, name)
    return fields.get(name) is not None


def _other_format(fields: Fields, name: str) -> CannotTellError:
    return CannotTellError(fields.describe(name))
