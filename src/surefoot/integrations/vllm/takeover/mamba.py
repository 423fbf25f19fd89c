"""Mamba layers stay vLLM's. This keeps them quick where torch.compile is off."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.model_executor.layers.mamba.ops.layernorm_gated import rms_norm_gated

from surefoot.integrations.vllm.takeover.small import computes_as


def shorten_norm(norm: Any) -> None:
    """vLLM's kernel takes groups, but with several its module runs ten of PyTorch's, for the compiler to fuse."""

    def in_one_launch(x: Tensor, gate: Tensor) -> Any:
        options = {"eps": norm.variance_epsilon, "group_size": norm.group_size, "norm_before_gate": False}
        return rms_norm_gated(x, norm.weight.data, None, gate, **options)

    if computes_as(norm, Mixer2RMSNormGated) and norm.use_rms_norm and not norm.n_groups % norm.tp_size:
        norm._forward_method = in_one_launch
