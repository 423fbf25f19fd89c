"""The tensors of a case, and the check of a result against float64."""

import math

import torch
from torch import Tensor

from surefoot.ops.benchmark import Contender
from surefoot.ops.moe.bench.weights import weights_of
from surefoot.ops.moe.bench.workloads import ExpertsWorkload

_FEW_TOKENS, _CHECKED_TOKENS = 64, 4
_FAVOUR = 4.0  # added to a favourite's logits, whose standard deviation is 1
# Each rounding to bfloat16 gives a relative error of 0.0017, and each to e4m3 gives 0.027.
_TOLERANCE, _FP8_INPUTS_TOLERANCE = 0.01, 0.08


class ExpertsCase:
    """The layers share their weights, of which the L2 holds little, and x. Each has logits of its own."""

    def __init__(self, workload: ExpertsWorkload, device: str) -> None:
        spec, tokens = self.spec, _ = workload.spec, workload.tokens
        self.layers, self.weights = 16 if tokens < _FEW_TOKENS else 4, weights_of(spec, torch.device(device))
        generator = torch.Generator(device).manual_seed(2)
        self.x = torch.randn(tokens, spec.hidden, dtype=spec.dtype, device=device, generator=generator)
        self.logits = torch.randn(self.layers, tokens, spec.experts, device=device, generator=generator)
        for logits in self.logits:
            logits[:, torch.randperm(spec.experts, device=device, generator=generator)[: workload.favourites]] += (
                _FAVOUR
            )
        self.out = torch.empty_like(self.x)
        self._tokens = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS)).long().tolist()
        self._expected = torch.stack([self._in_float64(token) for token in self._tokens])

    def reset(self) -> None:
        """Nothing to restore: no contender writes to its inputs."""

    def check(self, run: Contender, is_ours: bool = True) -> tuple[float, bool]:
        """The relative error on a sample, with nothing rounded; and whether it is only rounding and all is finite."""
        self.out.fill_(math.nan)
        out = run(0)
        error = float((out[self._tokens].double() - self._expected).norm() / self._expected.norm())
        is_close = error < (_FP8_INPUTS_TOLERANCE if self.spec.fp8_inputs else _TOLERANCE)
        return error, is_close and out.shape == self.out.shape and math.isfinite(out.sum(dtype=torch.float32))

    def _in_float64(self, token: int) -> Tensor:
        best, total = self.logits[0, token].double().topk(self.spec.top_k), torch.zeros_like(self.x[0]).double()
        for expert, share in zip(best.indices.tolist(), best.values.softmax(0), strict=True):
            w_in, w_out = (matrix.double() for matrix in self.weights.matrices(expert))
            gate, up = (w_in @ self.x[token].double()).chunk(2)
            total += share * (w_out @ (gate * gate.sigmoid() * up))
        return total
