"""RMSNorm, alone or after a residual add."""

from typing import Any

import torch
from torch import Tensor

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.elementwise.api import engine
from surefoot.ops.elementwise.backends.base import NormParams
from surefoot.ops.elementwise.spec import NORM, ElementwiseSpec
from surefoot.ops.linear.api.layer import Linear


class RMSNorm(engine.Elementwise):
    """``x / sqrt(mean(x^2) + eps) * weight`` over the last axis, in float32 and rounded once.

    weight:        ``[width]``, of ``dtype`` or float32. It is read in place
    zero_centered: multiplies by ``1 + weight``, as Gemma does
    dtype:         of ``x`` and of the result. By default the weight's
    """

    def __init__(
        self,
        weight: Tensor,
        *,
        eps: float = 1e-6,
        zero_centered: bool = False,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        checks.tensor("weight", weight, ("width",), checks.FLOATS)
        if weight.is_meta or not len(weight):
            raise InputError(f"weight has shape {list(weight.shape)} and is on {weight.device}, so it has no values.")
        spec = ElementwiseSpec(operation=NORM, width=len(weight), dtype=weight.dtype if dtype is None else dtype)
        checks.tensor("weight", weight, ("width",), (spec.dtype, torch.float32))
        offset = float(checks.switch("zero_centered", zero_centered))
        self.weight = weight.detach()
        self._params = NormParams(self.weight, offset, checks.number("eps", eps, 0))
        super().__init__(spec, weight.device, backend)

    def __call__(self, x: Tensor, out: Tensor | None = None, *, round_for: Linear | None = None) -> Any:
        """``x`` is ``[tokens, width]`` or ``[tokens, heads, width]``, and ``out`` may be ``x`` itself.

        With ``round_for`` the result is only for that layer, and already in e4m3 if that saves the layer a launch.
        """
        self._check_x(x)
        return self._normalise(x, None, out, None, round_for)

    def with_residual(
        self,
        x: Tensor,
        residual: Tensor,
        out: Tensor | None = None,
        *,
        residual_out: Tensor | None = None,
        round_for: Linear | None = None,
    ) -> tuple[Any, Tensor]:
        """The norm of ``x + residual``, and that sum, which is rounded first. Either may overwrite an input."""
        self._check_x(x)
        self._check("residual", residual, x.shape)
        if out is not None and out is residual_out:
            raise InputError("out and residual_out are the same tensor, and they get different values.")
        sums = self._result("residual_out", residual_out, x)
        return self._normalise(x, residual, out, sums, round_for), sums

    def _check_x(self, x: Tensor) -> None:
        has_heads = isinstance(x, Tensor) and x.ndim > 2
        self._check("x", x, ("tokens", "heads", self._spec.width) if has_heads else ("tokens", self._spec.width))

    def _normalise(
        self, x: Tensor, residual: Tensor | None, out: Tensor | None, sums: Tensor | None, layer: Linear | None
    ) -> Any:
        if layer is not None and (rounded := self._rounded(layer, out, x, residual, sums, self.weight)):
            engine.ENGINES[self._key].norm(x, residual, self._params, rounded.room, sums)
            return rounded
        out = self._result("out", out, x)
        engine.norm(self._key, x, residual, *self._params, out, sums)
        return out
