"""One scheme of quantisation, as each library writes it. An InputError names the field of one that has no kernel."""

from surefoot.deploy.errors import CannotTellError
from surefoot.deploy.fields import Fields
from surefoot.deploy.quantization import is_float
from surefoot.ops.model import Format, FourBitWeights, Fp8Weights

BLOCK = [128, 128]
PER_ROW = Fp8Weights(block_scales=False, fp8_inputs=True)
NVFP4, MXFP4 = FourBitWeights("nvfp4", 16), FourBitWeights("mxfp4", 32)
INT4_GROUP_MULTIPLE = 32
_WHOLE_ROW, _LARGEST_GROUP = -1, 2**31 - 1
_MODELOPT_FP8 = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), PER_ROW),
    **dict.fromkeys(("fp8_pb_wo", "fp8_block_scales"), Fp8Weights(True, True)),  # despite "wo", vLLM rounds the inputs
    "w8a16_fp8": Fp8Weights(False, False),
}


def fp8(quant: Fields) -> Format:
    return Fp8Weights(_has_blocks(quant, "weight_block_size"), fp8_inputs=True)


def modelopt(quant: Fields) -> Format:
    if "quant_algo" in quant.values and quant.get("quant_algo") is None:  # only the cache is quantised
        return None
    algorithm = quant.text("quant_algo").lower()
    if algorithm in ("nvfp4", "w4a16_nvfp4"):
        _require(quant, "group_size", None, NVFP4.group)
        return NVFP4
    if algorithm not in _MODELOPT_FP8:
        raise other_format(quant, "quant_algo")
    return _MODELOPT_FP8[algorithm]


def awq(quant: Fields) -> Format:
    """Its first releases had other names."""
    _require(quant, "w_bit" if "w_bit" in quant.values else "bits", 4)
    return _int4(quant, "q_group_size" if "q_group_size" in quant.values else "group_size")._replace(regroups=True)


def gptq(quant: Fields) -> Format:
    """The order of the columns does not matter where a whole row has one scale."""
    _require(quant, "bits", 4)
    _require(quant, "sym", None, True)
    format = _int4(quant, "group_size")
    if format.group:
        _require(quant, "desc_act", None, False)
    return format._replace(regroups=True)


def compressed_tensors(group: Fields, quant: Fields) -> Format:
    """Of one of the ``config_groups`` of ``quant``."""
    weights, inputs = group.section("weights"), group.section("input_activations")
    if weights is None:
        return None
    if weights.get("num_bits") == 4:
        _require(quant, "transform_config", None, {})
        return _compressed_four_bit(weights, inputs)
    for scheme in filter(None, (weights, inputs)):
        _require_float(scheme, bits=8)
    _require(weights, "strategy", None, "tensor", "channel", "block")
    return Fp8Weights(_has_blocks(weights, "block_structure"), fp8_inputs=inputs is not None)


def other_format(fields: Fields, name: str) -> CannotTellError:
    return CannotTellError(fields.describe(name))


def _compressed_four_bit(weights: Fields, inputs: Fields | None) -> Format:
    """Inputs stay in 16 bits. vLLM's own kernels leave them so too for FP4, on a GPU without its tensor cores."""
    _require(weights, "actorder", None, False, "weight", "static")
    if weights.get("type") == "float":
        _require(weights, "group_size", NVFP4.group, MXFP4.group)
        if inputs:
            _require_float(inputs, bits=4)
        return NVFP4 if weights.get("group_size") == NVFP4.group else MXFP4
    _require(weights, "type", None, "int")
    if inputs:
        raise other_format(inputs, "num_bits")
    _require(weights, "strategy", None, "group", "channel")
    return FourBitWeights("int4", None) if weights.get("strategy") == "channel" else _int4(weights, "group_size")


def _int4(fields: Fields, name: str) -> FourBitWeights:
    group = fields.integer(name, _WHOLE_ROW, _LARGEST_GROUP)
    if group == _WHOLE_ROW:
        return FourBitWeights("int4", None)
    if not group or group % INT4_GROUP_MULTIPLE:
        raise other_format(fields, name)
    return FourBitWeights("int4", group)


def _has_blocks(fields: Fields, name: str) -> bool:
    _require(fields, name, None, BLOCK)
    return fields.get(name) is not None


def _require_float(scheme: Fields, bits: int) -> None:
    if not is_float(scheme, bits):
        raise other_format(scheme, "type" if scheme.get("num_bits") == bits else "num_bits")


def _require(fields: Fields, name: str, *allowed: object) -> None:
    if fields.get(name) not in allowed:
        raise other_format(fields, name)
