"""Runs a loaded model's linear layers, RMSNorms and gated activations on Surefoot's operators.

Only a module's `forward` is replaced. It keeps its class and its parameters, which the operators read in place.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.errors import BundleError, warn
from surefoot.integrations.transformers import probing
from surefoot.ops.elementwise.exports import GatedActivation, RMSNorm
from surefoot.ops.linear.exports import K_MULTIPLE, Linear, Weight
from surefoot.runtime.finder import check_start_up

_KINDS = {"linear": Linear, "norm": RMSNorm, "activation": GatedActivation}


@dataclass(frozen=True)
class _Forward:
    """A call that is unlike the probe's, such as a norm's with a gate or in float32, goes to ``stock``."""

    operator: Linear | RMSNorm | GatedActivation
    on_rows: Callable[[Tensor], Tensor]  # takes [tokens, width]
    width: int
    stock: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 and not options else None
        if not isinstance(x, Tensor) or x.dtype != self.operator.dtype or x.shape[-1] != self.width:
            return self.stock(*arguments, **options)
        rows = self.on_rows(x.reshape(-1, self.width))
        return rows.view(*x.shape[:-1], rows.shape[1])


def swap_layers(model: Any, *, batch_invariant: bool = False) -> None:
    """For a model in eval mode that stays on its device. If any kernel is missing, no layer changes."""
    dtype, on_gpu = model.dtype, model.device.type != "cpu"
    if on_gpu and dtype == torch.float32:  # cuBLAS is faster, and bundles have the other kernels only in 16 bits
        return
    check_start_up()  # a bundle that cannot be opened is still an error
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Surefoot falls back to the torch backend")  # such a layer is not used
            forwards = {module: _forward_for(module, dtype, batch_invariant) for module in model.modules()}
    except BundleError as error:
        lost = ", and are not batch-invariant" * batch_invariant
        warn(f"The model's linear layers, norms and activations stay Transformers'{lost}. {error}")
        return
    for module, forward in forwards.items():
        if forward and not (on_gpu and forward.operator.backend == "torch"):  # the twins are slower than the stock
            module.forward = forward


def layer_backends(model: nn.Module) -> dict[str, str]:
    """By kind of layer, for the kinds that `swap_layers` has replaced."""
    operators = [module.forward.operator for module in model.modules() if isinstance(module.forward, _Forward)]
    names = {kind: {each.backend for each in operators if isinstance(each, cls)} for kind, cls in _KINDS.items()}
    return {kind: "+".join(sorted(backends)) for kind, backends in names.items() if backends}


def _forward_for(module: Any, dtype: torch.dtype, batch_invariant: bool) -> _Forward | None:
    if "forward" in vars(module):  # another library has wrapped it, as Accelerate does to offload weights
        return None
    if probing.is_plain_linear(module) and _is_served(module, dtype):
        weight = Weight.dense(module.weight)
        linear = Linear(weight, bias=module.bias, dtype=dtype, max_tokens=None, batch_invariant=batch_invariant)
        return _Forward(linear, linear, weight.shape[1], module.forward)
    if (found := probing.as_norm(module, dtype)) and module.weight.dtype in (dtype, torch.float32):
        norm = RMSNorm(module.weight, eps=found.eps, zero_centered=found.zero_centered, dtype=dtype)
        return _Forward(norm, norm, len(module.weight), module.forward)
    if (mlp := probing.as_gated_mlp(module)) and all(_is_served(each, dtype) for each in (*mlp.inputs, mlp.down)):
        activation = GatedActivation(mlp.activation, dtype=dtype, device=mlp.down.weight.device)

        def on_rows(x: Tensor) -> Any:
            results = [layer(x) for layer in mlp.inputs]
            gate, up = results if len(results) == 2 else results[0].chunk(2, -1)
            return mlp.down(activation(gate, up))

        return _Forward(activation, on_rows, mlp.down.out_features, module.forward)
    return None


def _is_served(layer: nn.Linear, dtype: torch.dtype) -> bool:
    has_values = all(each.dtype == dtype and each.numel() and not each.is_meta for each in layer.parameters())
    return has_values and not layer.weight.shape[1] % K_MULTIPLE
