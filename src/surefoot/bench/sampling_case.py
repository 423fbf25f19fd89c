"""The tensors of a sampling case, and the check of its draws against float64."""

import math

import torch
from torch import Tensor

from surefoot.bench.attention_case import Layer
from surefoot.bench.workloads import SamplingWorkload

_TOP_P_SLACK = 1e-4  # rivals sum in float32


class SamplingCase:
    """Zipf-like logits, a fresh set for each of the calls in a graph. Every parameter is a per-row tensor."""

    def __init__(self, workload: SamplingWorkload, device: str = "cuda", layers: int = 8) -> None:
        self.workload, self.layers = workload, layers
        shape = (layers, workload.rows, workload.vocab)
        ranks = torch.rand(shape, device=device).argsort(-1) + 1
        slopes = torch.empty(layers, workload.rows, 1, device=device).uniform_(1.1, 2.5)
        self._pristine = -slopes * ranks.log() + 0.3 * torch.randn(shape, device=device)
        self.logits = self._pristine.clone().unbind()

        def column(value: float, dtype: torch.dtype) -> Tensor:
            return torch.full((workload.rows,), value, dtype=dtype, device=device)

        self.temperature = column(workload.temperature, torch.float32)
        self.top_k = None if workload.top_k is None else column(workload.top_k, torch.int32)
        self.top_p = None if workload.top_p is None else column(workload.top_p, torch.float32)
        self.seeds = torch.arange(workload.rows, device=device) + 1
        self.positions = [column(layer, torch.int64) for layer in range(layers)]

    def reset(self) -> None:
        """Several rivals overwrite their logits."""
        for logits, pristine in zip(self.logits, self._pristine, strict=True):
            logits.copy_(pristine)

    def check(self, run: Layer) -> tuple[float, bool]:
        """How far the draws' mean quantile is from a half; and whether that is chance and all were kept tokens."""
        self.reset()
        quantiles, allowed = zip(*(self._judge(layer, run(layer).long()) for layer in range(self.layers)), strict=True)
        error = abs(float(torch.cat(quantiles).mean()) - 0.5)
        return error, all(allowed) and error < 5 / math.sqrt(12 * self.layers * self.workload.rows)

    def _judge(self, layer: int, tokens: Tensor) -> tuple[Tensor, bool]:
        workload = self.workload
        ranked, order = self._pristine[layer].sort(dim=-1, descending=True, stable=True)
        weights = (ranked[:, : workload.top_k].double() / workload.temperature).softmax(-1)
        ahead = weights.cumsum(-1) - weights
        drawn = order[:, : workload.top_k] == tokens.view(-1, 1)
        top_p = workload.top_p or math.inf
        quantiles = ((ahead + weights / 2) * drawn).sum(-1) / (weights * (ahead < top_p)).sum(-1)
        return quantiles, bool((drawn & (ahead < top_p + _TOP_P_SLACK)).any(-1).all())
