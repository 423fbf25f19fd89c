"""How each library is called, from float32 logits and bfloat16 x to the bfloat16 sum."""

import torch
from torch import Tensor

from surefoot.ops.benchmark import Contender
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.moe.api.layer import Experts
from surefoot.ops.moe.api.routing import route
from surefoot.ops.moe.bench.case import ExpertsCase


def surefoot(case: ExpertsCase) -> Contender:
    experts = _experts(case)
    return lambda layer: experts.from_logits(case.x, case.logits[layer], out=case.out)


def surefoot_two_calls(case: ExpertsCase) -> Contender:
    experts = _experts(case)
    return lambda layer: experts(case.x, *route(case.logits[layer], top_k=case.spec.top_k), out=case.out)


def vllm_triton(case: ExpertsCase) -> Contender | None:
    """With its tuned file for the shape and the GPU, if it ships one."""
    if case.spec.packing:
        return None
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    (w_in, w_out), config, format = (projection._stored for projection in case.weights.ours), VllmConfig(), None
    if case.spec.block_scales:
        format = fp8_w8a8_moe_quant_config(w_in.block_scales, w_out.block_scales, block_shape=[SCALE_BLOCK] * 2)

    def run(layer: int) -> Tensor:
        with set_current_vllm_config(config):
            weights, ids, _ = fused_topk(case.x, case.logits[layer], case.spec.top_k, True)
            out: Tensor = fused_experts(case.x, w_in.values, w_out.values, weights, ids, quant_config=format)
        return out

    return run


def pytorch(case: ExpertsCase) -> Contender:
    """A loop over the experts, on weights that were widened beforehand. It waits for the device."""
    matrices = [[each.bfloat16() for each in case.weights.matrices(expert)] for expert in range(case.spec.experts)]

    def run(layer: int) -> Tensor:
        best, out = case.logits[layer].topk(case.spec.top_k), case.out.zero_()
        shares = best.values.softmax(1).bfloat16()
        for expert, (w_in, w_out) in enumerate(matrices):
            tokens, choices = torch.where(best.indices == expert)
            gate, up = (case.x[tokens] @ w_in.T).chunk(2, 1)
            out.index_add_(0, tokens, (torch.nn.functional.silu(gate) * up) @ w_out.T * shares[tokens, choices, None])
        return out

    return run


def _experts(case: ExpertsCase) -> Experts:
    spec = case.spec
    return Experts(*case.weights.ours, top_k=spec.top_k, max_tokens=len(case.x), fp8_inputs=spec.fp8_inputs)
