"""vLLM's experts on `Experts`.

Each dense or fp8 method prepares its tensors for a kernel class, and puts that between vLLM's dispatch and combine. We
name our class and Triton's layout, which is the checkpoint's own. So every kind of parallelism stays vLLM's.
"""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.platforms import current_platform

from surefoot.integrations.vllm.takeover.linear import BLOCK, E4M3, why_offloaded
from surefoot.ops.linear.exports import K_MULTIPLE, Weight
from surefoot.ops.moe.exports import MAX_EXPERTS, MAX_TOP_K, Experts

_DENSE_METHOD = "UnquantizedFusedMoEMethod"
_FP8_METHODS = "Fp8MoEMethod", "ModelOptFp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod"
_ONLINE_FP8 = "vllm.model_executor.layers.quantization.online.fp8"
_BOUND_TO_KERNELS = "vllm.models.ergo.", "vllm.models.flint.", "vllm.models.muse_spark."
#: By vLLM's names.
_ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_tanh", "swigluoai": "swiglu_oai", "relu2_no_mul": "relu2"}


def take_over(layer: Any, block: Any, vllm_config: Any) -> str | None:
    """Of a ``RoutedExperts``, in the model's own ``block``. Returns why it cannot."""
    if type(block).__module__.startswith(_BOUND_TO_KERNELS):
        return "the model's code depends on vLLM's own kernels"
    config = layer.moe_config
    reason = why_offloaded(vllm_config) or _why_not_its_format(layer)
    if reason := reason or why_not_its_setting(config, config.intermediate_size_per_partition):
        return reason
    method = layer.quant_method
    method.experts_cls = SurefootExperts
    if is_fp8(layer):
        method.fp8_backend = Fp8MoeBackend.TRITON
    else:
        method.unquantized_backend = UnquantizedMoeBackend.TRITON
    return None


def is_fp8(layer: Any) -> bool:
    return hasattr(layer.quant_method, "fp8_backend")


def _why_not_its_format(layer: Any) -> str | None:
    method, kind = layer.quant_method, type(layer.quant_method)
    is_known_fp8 = is_fp8(layer) and (kind.__name__ in _FP8_METHODS or kind.__module__ == _ONLINE_FP8)
    if kind.__name__ != _DENSE_METHOD and not (is_known_fp8 and current_platform.fp8_dtype() == E4M3):
        return f"it has no kernel for this layer's {kind.__name__}"
    block = getattr(method, "moe_block_shape", None) or getattr(method, "weight_block_size", None)
    if block and tuple(block) != BLOCK:
        return f"its scales are for blocks of {block[0]} by {block[1]} on this GPU"
    if any(each.dtype != torch.float32 for name, each in layer.named_parameters() if "scale" in name):
        return "its scales are not float32"
    return None


def why_not_its_setting(config: Any, width: int) -> str | None:
    hidden, activation = config.hidden_dim, config.activation.value
    is_padded = config.intermediate_size_per_partition != config.intermediate_size_per_partition_unpadded
    is_tuned = (config.swiglu_alpha, config.swiglu_beta) != (None, None) and activation != "swigluoai"
    reasons = {
        f"--moe-backend is {config.moe_backend}": config.moe_backend != "auto",
        "it has LoRA adapters": config.is_lora_enabled,
        f"it has no kernel for this {activation} activation": activation not in _ACTIVATIONS or is_tuned,
        "this all-to-all backend has a layout of its own": config.use_batched_activation_format
        or config.use_moonep_kernels,
        f"its sizes, {hidden} and {width}, are not both multiples of {K_MULTIPLE}": (hidden | width) % K_MULTIPLE,
        "vLLM has padded it for a kernel of its own": is_padded,
        f"it chooses {config.experts_per_token} of {config.num_experts} experts": (
            config.num_experts > MAX_EXPERTS or config.experts_per_token > MAX_TOP_K
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class SurefootExperts(modular_kernel.FusedMoEExpertsModular):
    """vLLM builds one once a layer's weights are ready. It never chooses among ours, so it asks it nothing."""

    expects_unquantized_inputs = True
    _known: tuple[object, Experts] | None = None
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = staticmethod(lambda *_: True)
    _supports_activation = _supports_parallel_config = staticmethod(lambda *_: True)

    @staticmethod
    def activation_format() -> Any:
        """Padding has ids of -1."""
        return modular_kernel.FusedMoEActivationFormat.PaddedStandard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, rows: int, hidden: int, *others: Any) -> tuple[tuple[int, ...], ...]:
        """Each call allocates its own workspace, as a linear layer's does."""
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **others: Any,
    ) -> None:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights  # x has them already
        experts = self.bound(w1, w2, expert_map, topk_ids.shape[1], hidden_states.dtype)
        experts(hidden_states, topk_ids.int(), weights.float(), out=output)

    def bound(self, w_in: Tensor, w_out: Tensor, expert_map: Tensor | None, top_k: int, dtype: torch.dtype) -> Experts:
        """Built at the first call, and again if a tensor has moved."""
        bias_in, bias_out = self._biases()
        tensors = w_in, w_out, expert_map, bias_in, bias_out, *self._scales()
        identity = top_k, dtype, *[None if each is None else each.data_ptr() for each in tensors]
        if self._known is None or self._known[0] != identity:
            activation = self.moe_config.activation.value
            experts = Experts(
                *self._weights(w_in, w_out),
                top_k=top_k,
                activation=_ACTIVATIONS[activation],
                limit=self.moe_config.swiglu_limit if activation == "silu" else None,  # as vLLM's kernels do
                interleaved=activation == "swigluoai",
                bias_in=bias_in,
                bias_out=bias_out,
                expert_map=expert_map,
                dtype=dtype,
                max_tokens=None,
                fp8_inputs=self.quant_dtype == E4M3,
                input_scale=self.a1_scale,
                intermediate_scale=self.a2_scale,
                batch_invariant=envs.VLLM_BATCH_INVARIANT,
            )
            self._known = identity, experts
        return self._known[1]

    def stacks(self, layer: Any) -> tuple[Tensor, Tensor]:
        return layer.w13_weight, layer.w2_weight

    def _scales(self) -> tuple[Tensor | None, ...]:
        return self.w1_scale, self.w2_scale

    def _biases(self) -> tuple[Tensor | None, ...]:
        return self.w1_bias, self.w2_bias

    def _weights(self, w_in: Tensor, w_out: Tensor) -> tuple[Weight, ...]:
        return self._weight(w_in, self.w1_scale), self._weight(w_out, self.w2_scale)

    def _weight(self, values: Tensor, scales: Tensor | None) -> Weight:
        return Weight.dense(values) if scales is None else Weight.fp8(values, scales, self.block_shape)
