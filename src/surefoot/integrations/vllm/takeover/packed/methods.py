"""What each of vLLM's 4-bit methods loads. They are known by their exact names, since a subclass may do more."""

import math
from typing import Any

from vllm.model_executor.layers.quantization.utils.quant_utils import kNvfp4Static

from surefoot.integrations.vllm.takeover.packed import layouts
from surefoot.integrations.vllm.takeover.packed.layouts import Layout
from surefoot.ops.linear.exports import PACKINGS

#: The quantisation configs that may choose one.
CONFIGS = (
    *("auto_awq", "auto_gptq", "moe_wna16", "compressed-tensors"),
    *("modelopt_fp4", "modelopt_mixed", "mxfp4", "gpt_oss_mxfp4"),
)
FP4_GROUPS = {layouts.NVFP4: PACKINGS["nvfp4"].group, layouts.MXFP4: PACKINGS["mxfp4"].group}
_FIXED = {
    **dict.fromkeys(("CompressedTensorsW4A4Fp4", "CompressedTensorsW4A4Nvfp4MoEMethod"), layouts.COMPRESSED_NVFP4),
    **dict.fromkeys(("GptOssMxfp4MoEMethod", "Mxfp4MoEMethod"), layouts.PLAIN_MXFP4),
    **dict.fromkeys(
        ("CompressedTensorsW4A4Mxfp4", "CompressedTensorsW4A4Mxfp4MoEMethod", "PackedMxfp4MoEMethod"),
        layouts.COMPRESSED_MXFP4,
    ),
}


def describe(method: Any, layer: Any) -> tuple[Layout, int | None] | None:
    """With the columns that share a scale, which is None for a whole row. None for any other method."""
    if type(method).__name__ == "CompressedTensorsLinearMethod":
        method = layer.scheme
    config: Any = getattr(method, "quant_config", None)
    match type(method).__name__:
        case name if name in _FIXED:
            return _FIXED[name], FP4_GROUPS[_FIXED[name].format]
        case "ModelOptLinearMethod" if method.spec.weight == kNvfp4Static:
            return layouts.MODELOPT_NVFP4, method.ctx.group_size
        case "ModelOptNvFp4FusedMoE":
            return layouts.MODELOPT_NVFP4, config.group_size
        case "CompressedTensorsWNA16" | "CompressedTensorsWNA16MoEMethod" if method.num_bits == 4:
            return _int4(layouts.COMPRESSED_INT4, method.group_size, not method.symmetric)
        case "AutoAWQLinearMethod" | "AutoAWQMarlinLinearMethod" | "AutoAWQMoEMethod":
            return _int4(layouts.AWQ, config.group_size, config.zero_point)
        case "AutoGPTQLinearMethod" | "AutoGPTQMoEMethod" if config.weight_bits == 4:
            return _int4(layouts.GPTQ, config.group_size, has_zeros=False)
        case "MoeWNA16Method" if config.weight_bits == 4 and config.group_size > 0:
            sizes = layer.hidden_size, layer.moe_config.intermediate_size_per_partition
            return _int4(layouts.REGROUPED, math.gcd(config.group_size, *sizes), config.has_zp)
    return None


def _int4(layout: Layout, group: int, has_zeros: bool) -> tuple[Layout, int | None]:
    return layout if has_zeros else layout._replace(names=layout.names[:2]), group if group > 0 else None
