"""Each 4-bit format's own library, as a function from a matrix to its checkpoint's tensors and to what they mean."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest
import torch


class Packer(NamedTuple):
    pack: Callable  # a float32 matrix, to tensors by name and the library's dequantised matrix
    config: dict
    dtype: str = "float16"  # the widest that vLLM takes for the format


def _imported(name):
    """AutoAWQ and AutoGPTQ as a whole need an old Transformers, so their packages' own modules are not run."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.machinery.PathFinder.find_spec(package, [str(Path(sys.prefix, "packers")), *sys.path])
        if spec is None:
            pytest.skip(f"needs {package}")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def compressed_tensors(preset, **changes):
    """The library defines the scheme, turns ranges into scales, packs and unpacks."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    form = f"{preset[:5].lower()}-pack-quantized" if "FP4" in preset else "pack-quantized"
    compressor, is_nvfp4 = BaseCompressor.get_value_from_registry(form), preset.startswith("NVFP4")

    def pack(matrix):
        groups = matrix.unflatten(1, (-1, arguments.group_size or matrix.shape[1]))
        overall = generate_gparam(*matrix.aminmax()) if is_nvfp4 else None
        scales, zeros = calculate_qparams(*groups.aminmax(dim=2), arguments, overall)
        given = {"weight": matrix, "weight_scale": scales, "weight_zero_point": zeros}
        tensors = compressor.compress(given | ({"weight_global_scale": overall} if is_nvfp4 else {}), scheme)
        if not is_nvfp4:
            return tensors, compressor.decompress(tensors, scheme)["weight"].float()
        codes = unpack_fp4_from_uint8(tensors["weight_packed"], *matrix.shape, dtype=torch.float32)  # not in bfloat16
        meant = quantization.dequantize(codes, tensors["weight_scale"].float(), args=arguments, global_scale=overall)
        return tensors | ({"input_global_scale": torch.ones(1)} if scheme.input_activations else {}), meant

    groups = {"group": scheme.model_dump(mode="json") | {"format": form}}
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}
    return Packer(pack, config, "float32")


def modelopt(algorithm="NVFP4"):
    """Where it is not installed, compressed-tensors' NVFP4 under its names."""

    def pack(matrix):
        if importlib.util.find_spec("modelopt"):
            from modelopt.torch.quantization.qtensor import NVFP4QTensor

            packed, scales, overall = NVFP4QTensor.quantize(matrix, 16)
            codes, meant = packed._quantized_data, modelopt_meaning(packed._quantized_data, scales, overall)
        else:
            tensors, meant = compressed_tensors("NVFP4A16").pack(matrix)
            codes, scales = tensors["weight_packed"], tensors["weight_scale"]
            overall = 1 / tensors["weight_global_scale"][0]
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}
        return tensors | ({"input_scale": torch.tensor(0.01)} if algorithm == "NVFP4" else {}), meant

    return Packer(pack, {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16})


def modelopt_meaning(codes, scales, overall):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
    return packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})


def awq(group):
    def pack(matrix):
        layer, scales, zeros = _on_a_grid(matrix, group, is_symmetric=False)
        packed = _imported("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(
            layer, 4, matrix.shape[1] // scales.shape[1], scales=scales.T, zeros=zeros.T
        )
        dequantize = _imported("awq.utils.packing_utils").dequantize_gemm
        meant = dequantize(packed.qweight, packed.qzeros, packed.scales.float(), 4, packed.group_size).T
        return packed.state_dict(), meant

    return Packer(pack, {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"})


def gptq(group):
    def pack(matrix):
        (n, k), (layer, scales, zeros) = matrix.shape, _on_a_grid(matrix, group, is_symmetric=True)
        packed = _imported("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(4, group, k, n, bias=False)
        packed.pack(layer, scales, zeros, None)
        return packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(k)).T

    return Packer(pack, {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": True, "desc_act": False})


def _on_a_grid(matrix, group, is_symmetric):
    """A layer whose weights the packers need not clamp, with its float16 scales and zero points."""
    quantizer = _imported("auto_gptq.quantization.quantizer").Quantizer()
    quantizer.configure(4, perchannel=True, sym=is_symmetric)
    groups = matrix.reshape(-1, group if group > 0 else matrix.shape[1])
    quantizer.find_params(groups, weight=True)
    quantizer.scale = quantizer.scale.half().float()
    layer = torch.nn.Linear(*reversed(matrix.shape), bias=False)
    layer.weight.data = quantizer.quantize(groups).view_as(matrix)
    return layer, quantizer.scale.view(len(matrix), -1), quantizer.zero.view(len(matrix), -1)


def gpt_oss(matrices):
    """``[experts, k, n]``. Transformers packs only on a GPU, so compressed-tensors does that. Transformers unpacks."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, _ = compressed_tensors("MXFP4A16").pack(matrices.mT.flatten(0, 1))
    scales = tensors["weight_scale"].unflatten(0, (len(matrices), -1))
    blocks = tensors["weight_packed"].view(*scales.shape, 16)
    return {"blocks": blocks, "scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
