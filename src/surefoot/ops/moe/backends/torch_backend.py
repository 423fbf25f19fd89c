"""Routing and experts in PyTorch, for any device. They allocate, and the experts wait for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from surefoot.devices import Gpu
from surefoot.ops.linear.backends import base as linear
from surefoot.ops.linear.backends.torch_backend import TorchBackend as LinearTwin
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.moe.backends.base import ExpertsBackend, Layer, Mix, Projection, RouterLogits, TopK
from surefoot.ops.moe.kernels.arguments import RELU2
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import fallback_fit


class TorchBackend(ExpertsBackend):
    name = "torch"

    @classmethod
    def fit(cls, spec: ExpertsSpec, gpu: Gpu) -> Fit:
        return fallback_fit(gpu)

    @staticmethod
    @torch.inference_mode()  # outside it, PyTorch refuses to write to results that were made in it
    def route(scored: RouterLogits, out: TopK) -> None:
        (logits, bias, padding, rule), top_k = scored, out.ids.shape[1]
        logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        scores = logits.softmax(1) if rule.is_softmax else _sigmoid(logits)
        keys = _ordered(logits if bias is None else scores + bias)
        ids = _best_first(keys)
        if rule.top_groups * rule.group_size < keys.shape[1]:
            counted = 1 if bias is None else min(2, rule.group_size)
            standing = _ordered(keys.unflatten(1, (-1, rule.group_size)).topk(counted).values.sum(2))
            is_kept = _best_first(standing).argsort(1) < rule.top_groups
            ids = ids.gather(1, _best_first(is_kept.gather(1, ids // rule.group_size).float()))
        weights = scores.gather(1, ids[:, :top_k])
        if rule.renormalizes:
            total = weights.sum(1, keepdim=True)
            weights /= total.masked_fill(total == 0, 1)
        out.ids.copy_(ids[:, :top_k])
        out.weights.copy_(weights * rule.scale)
        if padding is not None:
            out.ids.masked_fill_(padding[:, None], -1)
            out.weights.masked_fill_(padding[:, None], 0)

    def bind(self, layer: Layer) -> Mix:
        return _Twin(self.spec, layer)


@dataclass(frozen=True)
class _Twin:
    spec: ExpertsSpec
    layer: Layer

    @torch.inference_mode()
    def __call__(self, x: Tensor, routing: TopK | RouterLogits, out: Tensor) -> None:
        spec, layer, shape = self.spec, self.layer, (len(x), self.spec.top_k)
        if isinstance(routing, RouterLogits):
            chosen = TopK(x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32))
            TorchBackend.route(routing, chosen)
            routing = chosen
        ids, (first, second) = self._local(routing.ids), spec.projections
        results = x.new_zeros(*shape, spec.hidden)
        for expert in ids[ids >= 0].unique().tolist():
            tokens, choices = torch.where(ids == expert)
            activated = self._activated(_product(first, layer.first, expert, x[tokens])).to(x.dtype)
            results[tokens, choices] = _product(second, layer.second, expert, activated).to(x.dtype)
        weights, total = routing.weights.masked_fill(ids < 0, 0), torch.zeros_like(x, dtype=torch.float32)
        for choice in range(spec.top_k):
            total += weights[:, choice, None] * results[:, choice]
        out.copy_(total)

    def describe(self) -> list[str]:
        return ["float32 products with the dequantised weights, one expert at a time"]

    def _local(self, ids: Tensor) -> Tensor:
        if (places := self.layer.expert_map) is not None:
            ids = places[ids.clamp(0, len(places) - 1)].masked_fill((ids < 0) | (ids >= len(places)), -1)
        return ids.masked_fill((ids < 0) | (ids >= self.spec.experts), -1)

    def _activated(self, sums: Tensor) -> Tensor:
        kind, slope, cubic, limit, offset = self.layer.activation
        if kind == RELU2:
            return sums.relu().square()
        gate, up = sums.unflatten(1, (-1, 2)).unbind(2) if self.layer.interleaved else sums.chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        activated: Tensor = gate * _sigmoid(gate * (cubic * gate * gate + slope)) * (up + offset)
        return activated


def _product(spec: LinearSpec, projection: Projection, expert: int, x: Tensor) -> Tensor:
    """In float32."""
    bias = None if projection.bias is None else projection.bias[expert]
    layer = linear.Layer(projection.weight.of_expert(expert), bias, projection.input_scale, None)
    sums = x.new_empty(len(x), spec.n, dtype=torch.float32)
    LinearTwin(spec, len(x), x.device).bind(layer)(x, sums)
    return sums


def _sigmoid(x: Tensor) -> Tensor:
    """PyTorch's own depends, on a CPU, on an element's place in the tensor."""
    return (1 + torch.exp(-x)).reciprocal()


def _ordered(values: Tensor) -> Tensor:
    return values.masked_fill(values.isnan(), -torch.inf)


def _best_first(keys: Tensor) -> Tensor:
    return keys.argsort(dim=1, descending=True, stable=True)
