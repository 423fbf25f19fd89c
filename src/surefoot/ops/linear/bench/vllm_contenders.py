"""vLLM's kernels for fp8 weights, with the scale layouts, padding and limits of its own layers."""

from functools import partial

import torch
from torch import Tensor

from surefoot.ops.benchmark import CannotServe, Contender
from surefoot.ops.linear.bench import vllm_four_bit
from surefoot.ops.linear.bench.case import LinearCase
from surefoot.ops.linear.bench.scaled_mm import ALIGNMENT, Quantizer, require_multiples
from surefoot.ops.linear.bench.weights import LayerWeight
from surefoot.ops.linear.bench.workloads import BLOCK, EXACT, Format
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK

_DEEPGEMM_ROWS = 64  # vLLM gives it only an n that is a multiple of this


def quantizer(format: Format, tma_aligned: bool = False) -> Quantizer:
    """One kernel. Its scales are float32, like ours, and not rounded to powers of two."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    if not format.block_scales:
        return partial(ops.scaled_fp8_quant, use_per_token_if_dynamic=True)
    layout = {"column_major_scales": True, "tma_aligned_scales": tma_aligned}
    return partial(per_token_group_quant_fp8, group_size=SCALE_BLOCK, use_ue8m0=False, **layout)


def cutlass(case: LinearCase) -> Contender | None:
    if not case.format.fp8_inputs:
        return None
    from vllm import _custom_ops as ops

    x, n, layers = case.x, case.n, case.weights.layers
    if case.format.block_scales:
        require_multiples(case, n=ALIGNMENT, k=SCALE_BLOCK)
        operands = [(codes.T, scales.T) for codes, scales in layers]
    else:
        padded = case.weights.prepared(cutlass, lambda: [_padded(each) for each in layers])
        operands = [(codes.T, scales[:, None]) for codes, scales in padded]
    quantize = quantizer(case.format)

    def run(layer: int) -> Tensor:
        (codes, scales), (weight, weight_scales) = quantize(x), operands[layer]
        out: Tensor = ops.cutlass_scaled_mm(codes, weight, scales, weight_scales, x.dtype)
        return out[:, :n].contiguous() if n % ALIGNMENT else out

    return run


def deepgemm(case: LinearCase) -> Contender | None:
    """It calls nvcc the first time that it meets a shape and a tile."""
    if case.format != BLOCK:
        return None
    from vllm.utils.deep_gemm import fp8_gemm_nt, is_deep_gemm_supported

    if not is_deep_gemm_supported():
        raise CannotServe("vLLM does not use DeepGEMM on this host")
    require_multiples(case, n=_DEEPGEMM_ROWS, k=SCALE_BLOCK)
    x, out, quantize = case.x, case.out, quantizer(case.format, tma_aligned=True)
    operands = [tuple(each) for each in case.weights.layers]

    def run(layer: int) -> Tensor:
        fp8_gemm_nt(quantize(x), operands[layer], out, is_deep_gemm_e8m0_used=False)
        return out

    return run


def marlin(case: LinearCase) -> Contender | None:
    """For x that is not rounded. It keeps a repacked copy of each weight."""
    if case.format.packed:
        return vllm_four_bit.marlin(case)
    if case.format != EXACT:
        return None
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp8 import apply_fp8_marlin_linear

    x, n, k = case.x, case.n, case.k
    repacked = case.weights.prepared(marlin, lambda: [_repacked(each) for each in case.weights.layers])
    locks = torch.zeros(vllm_four_bit.MARLIN_LOCKS, dtype=torch.int32, device=x.device)
    return lambda layer: apply_fp8_marlin_linear(x, *repacked[layer], locks, n, k, None)


def _padded(weight: LayerWeight) -> LayerWeight:
    codes, scales = weight
    if not (rows := -len(codes) % ALIGNMENT):
        return weight
    pad = torch.nn.functional.pad
    return LayerWeight(pad(codes.view(torch.uint8), (0, 0, 0, rows)).view(codes.dtype), pad(scales, (0, rows), value=1))


def _repacked(weight: LayerWeight) -> LayerWeight:
    from vllm.model_executor.layers.quantization.utils.marlin_utils_fp8 import prepare_fp8_layer_for_marlin

    layer = vllm_four_bit.module_of(weight=weight.values, weight_scale=weight.scales)
    layer.output_size_per_partition, layer.input_size_per_partition = weight.values.shape
    layer.weight_block_size, layer.orig_dtype = [SCALE_BLOCK, SCALE_BLOCK], torch.bfloat16
    prepare_fp8_layer_for_marlin(layer, size_k_first=False)
    return LayerWeight(layer.weight.data, layer.weight_scale.data)
