"""A short numerical check of routing and experts, against float64 on the CPU."""

from dataclasses import replace

import torch

from surefoot.ops.accuracy import relative_error
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.linear.self_test import suitable_k
from surefoot.ops.linear.tuning.probe import random_weight
from surefoot.ops.linear.weight import Weight
from surefoot.ops.moe.api.engine import choose_backend
from surefoot.ops.moe.api.layer import Experts
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.tuning.search import within_a_call

_TOKENS = 1, 12, 80, 300  # for tiles of several capacities, and for more than one planner
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}  # of three roundings
_FP8_TOLERANCE = 0.12  # x and the activations are each rounded to three bits


def small(spec: ExpertsSpec) -> ExpertsSpec:
    """The last tile and the last block of scales are partial."""
    hidden, width = (suitable_k(k, spec.packing) for k in (SCALE_BLOCK + 16, 80))
    return replace(spec, experts=6, top_k=2, hidden=hidden, width=width, gated=True)


class SampleLayer:
    """A layer of the spec, with random weights."""

    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            stored = [random_weight(projection, torch.device("cpu"), spec.experts) for projection in spec.projections]
        self.spec, self.matrices = spec, [each.dequantize().double() for each in stored]
        on_device = [each.map(lambda tensor: tensor.to(device)) for each in stored]
        with within_a_call():  # no model has this shape, so it is not worth tuning
            self.experts = Experts(
                *map(Weight, on_device),
                top_k=spec.top_k,
                activation="silu" if spec.gated else "relu2",
                dtype=spec.dtype,
                max_tokens=max(_TOKENS),
                fp8_inputs=spec.fp8_inputs,
                batch_invariant=spec.batch_invariant,
            )
            self._choice = choose_backend("auto", spec, on_device[0].values, on_device[1].values)
        self.backend = self.experts.backend

    def explain(self) -> str:
        """Without the plans, which would be others for a model's own shapes."""
        return self._choice.explain(())


def check_experts(layer: SampleLayer) -> str | None:
    spec, random, device = layer.spec, torch.Generator().manual_seed(1), layer.experts.device
    tolerance = _FP8_TOLERANCE if spec.fp8_inputs else _TOLERANCES[spec.dtype]
    for tokens in _TOKENS:
        x = torch.randn(tokens, spec.hidden, generator=random).to(spec.dtype)
        logits = torch.randn(tokens, spec.experts, generator=random)
        expected = _expected(x.double(), logits.double(), layer)
        found = layer.experts.from_logits(x.to(device), logits.to(device))
        if not (error := relative_error(found, expected)) < tolerance:
            return f"the relative error at {tokens} tokens is {error:.2g}, and rounding explains {tolerance:g}"
    return None


def _expected(x: torch.Tensor, logits: torch.Tensor, layer: SampleLayer) -> torch.Tensor:
    """Every expert takes every token, and most have a share of 0."""
    (w_in, w_out), best = layer.matrices, logits.topk(layer.spec.top_k)
    sums, width = x @ w_in.mT, layer.spec.width
    activated = (
        torch.nn.functional.silu(sums[..., :width]) * sums[..., width:] if layer.spec.gated else sums.relu() ** 2
    )
    shares = torch.zeros_like(logits).scatter(1, best.indices, best.values.softmax(1))
    return torch.einsum("te,eth->th", shares, activated @ w_out.mT)
