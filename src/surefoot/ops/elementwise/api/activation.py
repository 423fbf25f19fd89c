"""The activation of a gated MLP."""

from typing import Any

import torch
from torch import Tensor

from surefoot import checks
from surefoot.devices import DeviceLike, resolve
from surefoot.ops.elementwise.api import engine
from surefoot.ops.elementwise.kernels.arguments import ADD
from surefoot.ops.elementwise.spec import ACTIVATIONS, ElementwiseSpec
from surefoot.ops.linear.api.layer import Linear


class GatedActivation(engine.Elementwise):
    """``activation(gate) * up``, in float32 and rounded once. ``activation`` is "silu", "gelu" or "gelu_tanh"."""

    def __init__(
        self,
        activation: str = "silu",
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: DeviceLike = "cuda",
        backend: str = "auto",
    ) -> None:
        checks.one_of("activation", activation, ACTIVATIONS)
        super().__init__(ElementwiseSpec(operation=activation, dtype=dtype), resolve(device), backend)

    def __call__(self, gate: Tensor, up: Tensor, out: Tensor | None = None, *, round_for: Linear | None = None) -> Any:
        """Each is ``[tokens, width]``, such as the halves of one product. ``round_for`` is as for `RMSNorm`."""
        self._check("gate", gate, ("tokens", "width"))
        self._check("up", up, gate.shape)
        if round_for is not None and (rounded := self._rounded(round_for, out, gate, up)):
            engine.ENGINES[self._key].pairwise(gate, up, rounded.room)
            return rounded
        out = self._result("out", out, gate)
        engine.pairwise(self._key, gate, up, out)
        return out


class Add(engine.Elementwise):
    """For a model that needs a residual sum with no norm after it. PyTorch's would break the chain of PDL."""

    def __init__(self, dtype: torch.dtype, device: DeviceLike) -> None:
        super().__init__(ElementwiseSpec(operation=ADD, dtype=dtype), resolve(device), "auto")

    def __call__(self, x: Tensor, residual: Tensor, out: Tensor | None = None) -> Tensor:
        self._check("x", x, ("tokens", "width"))
        self._check("residual", residual, x.shape)
        out = self._result("out", out, x)
        engine.pairwise(self._key, x, residual, out)
        return out
