"""vLLM's routers on `route`, and the router's product on kernels that need no compiling."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from surefoot.ops.moe.exports import few_logits, route

_ROUTERS = "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter"
_LOCAL_DISPATCH = "MoEPrepareAndFinalizeNoDPEPModular"
_GPT_OSS = "vllm.model_executor.models.gpt_oss"  # whose block calls the gate itself, for the runner alone
#: A gate's kernels that the CuTe DSL or Triton would compile.
_COMPILED_PRODUCTS = "allow_ll_bf16_gemm", "allow_ll_fp32w_gemm", "allow_bf16x3_router_gemm"


class Routing:
    """Of one layer whose experts are ours."""

    def __init__(self, runner: Any) -> None:
        self._router, self._layer = router, layer = runner.router, runner.routed_experts
        self._select, self._forward = router.select_experts, layer.forward_modular
        router._compute_routing = self._compute
        is_plain = type(runner)._apply_quant_method is MoERunner._apply_quant_method
        if is_plain and type(layer).forward_modular is RoutedExperts.forward_modular:  # which only pass the ids on
            router.select_experts, layer.forward_modular = self._select_or_defer, self._mix

    def _options(self, logits: Tensor) -> dict[str, Any]:
        router = self._router
        return {
            "scoring": router.scoring_func,
            "renormalize": bool(router.renormalize),
            "bias": getattr(router, "e_score_correction_bias", None),
            "groups": _groups(router),
            "top_groups": router.topk_group if _groups(router) > 1 else 1,
            "scale": getattr(router, "routed_scaling_factor", 1.0),
            "padding": get_moe_padding_mask(len(logits)),
        }

    def _compute(self, hidden_states: Tensor, logits: Tensor, *others: Any, **options: Any) -> tuple[Tensor, Tensor]:
        ids, weights = route(logits, top_k=self._router.top_k, **self._options(logits))
        return weights, ids

    def _select_or_defer(self, hidden_states: Tensor, router_logits: Tensor, *others: Any, **options: Any) -> Any:
        """If nothing else wants the ids, the logits take the weights' place, and the experts route."""
        router, layer = self._router, self._layer
        is_local = type(layer.quant_method.moe_kernel.prepare_finalize).__name__ == _LOCAL_DISPATCH
        is_watched = router.eplb_state or router.capture_fn or router._routing_replay_out is not None
        if is_local and not is_watched and not layer.apply_router_weight_on_input:
            return router_logits, None
        return self._select(hidden_states, router_logits, *others, **options)

    def _mix(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor | None, *others: Any, **options: Any) -> Any:
        if topk_ids is not None:
            return self._forward(x, topk_weights, topk_ids, *others, **options)
        layer, ours = self._layer, self._layer.quant_method.moe_kernel.fused_experts
        experts = ours.bound(*ours.stacks(layer), layer.expert_map, self._router.top_k, x.dtype)
        return experts.from_logits(x, topk_weights, **self._options(topk_weights))


def take_over(runner: Any) -> str | None:
    """Returns why it cannot."""
    router = runner.router
    extras = "custom_routing_function", "_hash_indices_table", "bias_vl"
    is_plain = all(getattr(router, name, None) is None for name in extras)
    if type(router).__name__ not in _ROUTERS or not is_plain or getattr(router, "num_fused_shared_experts", None):
        return f"it has no kernel for this {type(router).__name__}"
    if router.scoring_func not in ("softmax", "sigmoid"):
        return f"it has no kernel for {router.scoring_func} scores"
    groups = _groups(router)
    if groups > 1 and (router.global_num_experts % groups or router.global_num_experts == groups):
        return f"vLLM ignores its {groups} groups"
    Routing(runner)
    return None


def keep_prebuilt(gate: Any) -> str | None:
    """Of any linear layer. Returns why its product does not reach ours."""
    for name in _COMPILED_PRODUCTS:
        if getattr(gate, name, False):
            setattr(gate, name, False)
    if getattr(gate, "allow_cublas_router_gemm", False) or getattr(gate, "allow_fp32_router_gemm", False):
        return "its results are float32"
    return None


def shorten_gate(runner: Any, block: Any) -> None:
    """With a few tokens its logits are ours, and float32. So they must be already, or go only to the runner."""
    own = block.router if type(block).__module__ == _GPT_OSS else runner.gate
    gate: Any = own or getattr(block, "gate", None)
    if type(gate) is not GateLinear or gate.skip_bias_add or envs.VLLM_BATCH_INVARIANT:
        return
    forward = gate.forward

    def forward_or_few(x: Tensor) -> Any:
        logits = None if torch.compiler.is_compiling() or x.ndim != 2 else few_logits(x, gate.weight, gate.bias)
        return forward(x) if logits is None else (logits, None) if gate.return_bias else logits

    if gate.out_dtype == torch.float32 or (gate is own and runner.moe_config.dp_size == 1):
        gate.forward = forward_or_few


def _groups(router: Any) -> int:
    return (getattr(router, "use_grouped_topk", True) and getattr(router, "num_expert_group", None)) or 1
