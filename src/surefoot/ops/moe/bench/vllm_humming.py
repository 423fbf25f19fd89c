"""Humming's experts, which vLLM gives 4-bit weights to on an H100, loaded and called as its layers do."""

from typing import Any

import torch
from torch import Tensor

from surefoot.ops.benchmark import Contender
from surefoot.ops.linear.bench.four_bit import NVFP4_GLOBAL_SCALE
from surefoot.ops.linear.bench.vllm_four_bit import module_of
from surefoot.ops.linear.kernels.arguments import MXFP4, NVFP4
from surefoot.ops.moe.bench.case import ExpertsCase

_SCHEMAS = {NVFP4: {"quant_method": "modelopt", "quant_algo": "nvfp4"}, MXFP4: {"quant_method": "mxfp4"}}


def contender(case: ExpertsCase) -> Contender | None:
    """It compiles when it first meets a shape. On one GPU, vLLM's steps around `apply` launch nothing."""
    if case.spec.packing not in _SCHEMAS:
        return None
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.forward_context import create_forward_context, override_forward_context
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    spec, x, config = case.spec, case.x, VllmConfig()
    with set_current_vllm_config(config):
        loaded, experts = case.weights.prepared(contender, lambda: _loaded(case))
    activation, context = loaded.moe_config.activation, create_forward_context(None, config)
    sizes = len(x), spec.width, spec.hidden, spec.top_k, spec.experts, spec.experts
    first, second, _ = experts.workspace_shapes(*sizes, None, activation)
    constants = {
        "activation": activation,
        "global_num_experts": spec.experts,
        "workspace13": x.new_empty(first),
        "workspace2": x.new_empty(second),
        "apply_router_weight_on_input": False,
        **dict.fromkeys(("expert_map", "a1q_scale", "a2_scale", "expert_tokens_meta")),
    }

    def run(layer: int) -> Tensor:
        with override_forward_context(context):
            weights, ids, _ = fused_topk(x, case.logits[layer], spec.top_k, True)
            experts.apply(case.out, x, loaded.w13_weight, loaded.w2_weight, weights, ids, **constants)
        return case.out

    return run


def _loaded(case: ExpertsCase) -> tuple[Any, Any]:
    """The layer with its repacked weights, and the kernel that vLLM chooses without expert parallelism."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
    from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
    from vllm.model_executor.layers.quantization.utils import humming

    spec, device = case.spec, case.x.device
    tensors: dict[str, Tensor] = {}
    for projection, (codes, scales) in zip(("w13", "w2"), case.weights.checkpoint, strict=True):
        tensors |= {f"{projection}_weight": codes, f"{projection}_weight_scale": scales}
        if spec.packing == NVFP4:
            tensors[f"{projection}_weight_scale_2"] = torch.full((spec.experts,), NVFP4_GLOBAL_SCALE, device=device)
    layer = module_of(**tensors)
    layer.layer_name = "experts"
    layer.moe_config = FusedMoEConfig(
        num_experts=spec.experts,
        num_local_experts=spec.experts,
        num_logical_experts=spec.experts,
        experts_per_token=spec.top_k,
        hidden_dim=spec.hidden,
        intermediate_size=spec.width,
        activation=MoEActivation.SILU,
        routing_method=RoutingMethodType.Renormalize,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=spec.dtype,
        device=device,
    )
    humming.convert_to_humming_moe_kernel_format(layer, quant_config=dict(_SCHEMAS[str(spec.packing)]))
    return layer, HummingIndexedExperts(layer.moe_config, humming.get_humming_moe_quant_config(layer))
