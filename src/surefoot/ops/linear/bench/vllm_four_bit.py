"""vLLM's kernels for 4-bit weights. Each repacks the case's weights as vLLM's layers do, and chooses its own tile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surefoot.ops.benchmark import CannotServe, Contender
from surefoot.ops.linear.bench.case import LinearCase
from surefoot.ops.linear.bench.four_bit import NVFP4_GLOBAL_SCALE
from surefoot.ops.linear.bench.weights import LayerWeight
from surefoot.ops.linear.bench.workloads import INT4, NVFP4, Matrix

#: A layer's call, given x.
Multiply = Callable[[Tensor], Tensor]

MARLIN_LOCKS = 1024  # it needs four for each SM
_INT4_GROUP = 128


def humming(case: LinearCase) -> Contender | None:
    """It compiles when it first meets a shape."""
    return _contender(case, _humming) if case.format.packed else None


def marlin(case: LinearCase) -> Contender:
    return _contender(case, _marlin_int4 if case.format == INT4 else _marlin_fp4)


def machete(case: LinearCase) -> Contender | None:
    if case.format != INT4:
        return None
    from vllm.model_executor.kernels.linear.mixed_precision.machete import MacheteLinearKernel

    is_served, reason = MacheteLinearKernel.can_implement(_int4_config(case.weights.matrix))
    if not is_served:
        raise CannotServe(reason)
    return _contender(case, _machete)


def module_of(**tensors: Tensor) -> Any:
    """With copies, since vLLM repacks in place."""
    layer: Any = torch.nn.Module()
    layer.params_dtype = torch.bfloat16
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return layer


def _contender(case: LinearCase, load: Callable[[Matrix, LayerWeight], Multiply]) -> Contender:
    weights, x = case.weights, case.x
    layers = weights.prepared(load, lambda: [load(weights.matrix, each) for each in weights.layers])
    return lambda layer: layers[layer](x)


def _loaded_layer(matrix: Matrix, weight: LayerWeight) -> Any:
    tensors = {"weight": weight.values, "weight_scale": weight.scales}
    if matrix.format == NVFP4:
        tensors["weight_global_scale"] = torch.tensor([NVFP4_GLOBAL_SCALE], device=weight.values.device)
    layer = module_of(**tensors)
    layer.input_size_per_partition, layer.output_size_per_partition = matrix.k, matrix.n
    layer.output_partition_sizes, layer.has_bias = [matrix.n], False
    return layer


def _int4_config(matrix: Matrix) -> Any:
    from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearLayerConfig
    from vllm.scalar_type import scalar_types

    shape = matrix.k, matrix.n
    return MPLinearLayerConfig(shape, shape, scalar_types.uint4b8, torch.bfloat16, _INT4_GROUP, zero_points=False)


def _humming(matrix: Matrix, weight: LayerWeight) -> Multiply:
    from vllm.model_executor.kernels.linear.mixed_precision.humming import HummingLinearKernel
    from vllm.model_executor.kernels.linear.mxfp4.humming import HummingMxFp4LinearKernel, MxFp4LinearLayerConfig
    from vllm.model_executor.kernels.linear.nvfp4.humming import HummingNvFp4LinearKernel, NvFp4LinearLayerConfig

    if matrix.format == INT4:
        kernel = HummingLinearKernel(_int4_config(matrix), "weight", "weight_scale")
    elif matrix.format == NVFP4:
        kernel = HummingNvFp4LinearKernel(NvFp4LinearLayerConfig(torch.bfloat16))
    else:
        kernel = HummingMxFp4LinearKernel(MxFp4LinearLayerConfig())
    layer = _loaded_layer(matrix, weight)
    kernel.process_weights_after_loading(layer)
    return partial(kernel.apply_weights, layer)


def _marlin_locks(weight: LayerWeight) -> Tensor:
    """Outside a server Marlin's kernel classes zero new locks for every call, so we call what they call."""
    return torch.zeros(MARLIN_LOCKS, dtype=torch.int32, device=weight.values.device)


def _marlin_fp4(matrix: Matrix, weight: LayerWeight) -> Multiply:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as utils

    layer, locks = _loaded_layer(matrix, weight), _marlin_locks(weight)
    utils.prepare_fp4_layer_for_marlin(layer)
    tensors = layer.weight, layer.weight_scale, getattr(layer, "weight_global_scale", None)
    return lambda x: utils.apply_fp4_marlin_linear(x, *tensors, locks, matrix.n, matrix.k)


def _marlin_int4(matrix: Matrix, weight: LayerWeight) -> Multiply:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils as utils
    from vllm.scalar_type import scalar_types

    (_, n, k), locks = matrix, _marlin_locks(weight)
    padded_n, padded_k = utils.marlin_padded_nk(n, k, _INT4_GROUP)
    codes = utils.marlin_pad_qweight(weight.values.view(torch.int32).T.contiguous(), n, k, padded_n, padded_k)
    scales = utils.marlin_pad_scales(weight.scales.T.contiguous(), n, k, padded_n, padded_k, _INT4_GROUP)
    tensors = (
        ops.gptq_marlin_repack(codes, size_k=padded_k, size_n=padded_n, num_bits=4),
        utils.marlin_permute_scales(scales, size_k=padded_k, size_n=padded_n, group_size=_INT4_GROUP),
        utils.marlin_make_empty(codes.device),  # no zero points
    )
    return lambda x: utils.apply_gptq_marlin_linear(x, *tensors, locks, scalar_types.uint4b8, n, k)


def _machete(matrix: Matrix, weight: LayerWeight) -> Multiply:
    """Its kernel class takes only parameters of a process group, so we call what it calls."""
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    kind, scales = scalar_types.uint4b8, weight.scales.T.contiguous()
    codes = ops.machete_prepack_B(weight.values.view(torch.int32).T, torch.bfloat16, kind, torch.bfloat16)
    return lambda x: ops.machete_mm(x, codes, kind, b_group_scales=scales, b_group_size=_INT4_GROUP)
