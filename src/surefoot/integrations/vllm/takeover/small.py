"""vLLM's norms, gated activations and MLA's RoPE on ours. Each of its custom operators calls one replaceable method."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers import activation, layernorm, rotary_embedding

from surefoot.integrations.vllm.takeover import linear
from surefoot.ops.elementwise.exports import GatedActivation, RMSNorm, Rope

_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_ROPES = rotary_embedding.RotaryEmbedding, rotary_embedding.DeepseekScalingRotaryEmbedding


class Norm:
    def __init__(self, module: Any) -> None:
        self._module, self._theirs = module, module._forward_method
        self._norm: RMSNorm | None = None
        #: The linear layer that alone reads the result, if it wants that in fp8.
        self.feeds: Any = None

    def bound(self, dtype: torch.dtype) -> RMSNorm:
        """Built at the first call, and again if the weight has moved."""
        norm, weight = self._norm, self._module.weight
        if norm is None or norm.weight.data_ptr() != weight.data_ptr() or norm.dtype != dtype:
            is_gemma, eps = computes_as(self._module, layernorm.GemmaRMSNorm), self._module.variance_epsilon
            norm = self._norm = RMSNorm(weight, eps=eps, zero_centered=is_gemma, dtype=dtype)
        return norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Any:
        has_other_types = self._module.weight.dtype not in (x.dtype, torch.float32)
        if has_other_types or (residual is not None and (residual.dtype, residual.shape) != (x.dtype, x.shape)):
            return self._theirs(x, residual)
        norm = self.bound(x.dtype)
        if x.ndim != 2:
            if residual is None:
                return norm(_by_heads(x)).view(x.shape)
            return tuple(each.view(x.shape) for each in norm.with_residual(_by_heads(x), _by_heads(residual)))
        layer = None if self.feeds is None else linear.linear_of(self.feeds, x.dtype)
        return norm(x, round_for=layer) if residual is None else norm.with_residual(x, residual, round_for=layer)


class Activation:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, x: Tensor, feeds: Any = None) -> Any:
        ours = _activation(self._name, x.dtype, x.device)
        if x.ndim != 2:
            return ours(*x.reshape(-1, x.shape[-1]).chunk(2, 1)).unflatten(0, x.shape[:-1])
        return ours(*x.chunk(2, 1), round_for=None if feeds is None else linear.linear_of(feeds, x.dtype))


class Rotation:
    """MLA rotates a slice of each head, so its RoPE is not among `blocks`. It works in place, as vLLM's own may."""

    def __init__(self, module: Any) -> None:
        self._module, self._theirs = module, module._forward_method
        # FlashInfer would have the table in float32.
        module.cos_sin_cache, module.use_flashinfer = module.cos_sin_cache.to(module.dtype), False

    def __call__(self, positions: Tensor, q: Tensor, k: Tensor | None = None, *others: Any, **options: Any) -> Any:
        module = self._module
        if k is None or q.ndim != 3 or others or options:  # vLLM shares the module among all layers that are alike
            return self._theirs(positions, q, k, *others, **options)
        cos, sin = module.cos_sin_cache.chunk(2, 1)
        _rope(module.head_size, not module.is_neox_style, q.dtype, q.device)(q, k, cos, sin, positions)
        return q, k


def kind_of(module: Any) -> str | None:
    """For the log. None for the operators that are neither."""
    name = type(module).__name__
    return "norms" if "Norm" in name else "activations" if type(module).__module__ == activation.__name__ else None


def take_over(module: Any) -> str | None:
    """Returns why it cannot."""
    if ours(module):
        return None
    is_plain = getattr(module, "has_weight", True) and getattr(module, "variance_size_override", None) is None
    if is_plain and (computes_as(module, layernorm.RMSNorm) or computes_as(module, layernorm.GemmaRMSNorm)):
        module._forward_method = Norm(module)
    elif computes_as(module, activation.SiluAndMul):
        module._forward_method = Activation("silu")
    elif computes_as(module, activation.GeluAndMul):
        module._forward_method = Activation(_GELUS[module.approximate])
    elif any(computes_as(module, kind) for kind in _ROPES):
        module._forward_method = Rotation(module)
    else:
        return f"it has no kernel for this {type(module).__name__}"
    return None


def ours(module: Any) -> Any:
    """The module's `Norm`, `Activation` or `Rotation`, or None."""
    method = getattr(module, "_forward_method", None)
    return method if isinstance(method, (Norm, Activation, Rotation)) else None


def computes_as(module: Any, kind: Any) -> bool:
    """A subclass may have a formula of its own."""
    methods = "forward_native", "forward_cuda"
    return isinstance(module, kind) and all(getattr(type(module), name) is getattr(kind, name) for name in methods)


def _by_heads(x: Tensor) -> Tensor:
    return x.reshape(-1, *x.shape[-2:]) if x.ndim > 2 else x[None]


@functools.cache
def _activation(name: str, dtype: torch.dtype, device: torch.device) -> GatedActivation:
    return GatedActivation(name, dtype=dtype, device=device)


@functools.cache
def _rope(head_dim: int, interleaved: bool, dtype: torch.dtype, device: torch.device) -> Rope:
    return Rope(head_dim, interleaved=interleaved, dtype=dtype, device=device)
