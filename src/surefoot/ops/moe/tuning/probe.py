"""The scratch tensors on which a spec's plans are checked and timed."""

import functools
from dataclasses import replace

import torch

from surefoot.devices import gpu_of
from surefoot.ops.linear.backends.tuned import BANDS
from surefoot.ops.linear.backends.variants import rounds_inputs
from surefoot.ops.linear.tuning.bands import Call
from surefoot.ops.linear.tuning.probe import random_weight
from surefoot.ops.moe.backends.base import ExpertsBackend, Layer, Projection, TopK
from surefoot.ops.moe.backends.torch_backend import TorchBackend
from surefoot.ops.moe.backends.workspace import lay_out
from surefoot.ops.moe.spec import ACTIVATIONS, ExpertsSpec

_LAYERS, _MOST_TOKENS = 8, BANDS[-1].most


class Probe:
    """The layers share their weights. Each has a routing of its own, in which all experts are equally likely."""

    def __init__(self, spec: ExpertsSpec, device: torch.device) -> None:
        gpu = gpu_of(device)
        self.layers, rounds = _LAYERS if gpu.is_real else 1, rounds_inputs(spec.projections[0], gpu)
        self.tolerance = 4e-2 if rounds else 1e-2  # a last bit of an activation can change its code in e4m3
        first, second = (Projection(random_weight(projection, device, spec.experts)) for projection in spec.projections)
        workspace = torch.empty(lay_out(spec, _MOST_TOKENS).size, dtype=torch.uint8, device=device)
        self._layer = Layer(first, second, ACTIVATIONS["silu" if spec.gated else "relu2"], workspace=workspace)
        self._x = torch.randn(_MOST_TOKENS, spec.hidden, dtype=spec.dtype, device=device)
        scores = torch.rand(self.layers, _MOST_TOKENS, max(spec.experts, spec.top_k), device=device).topk(spec.top_k)
        self._ids, self._weights, self.expected = scores.indices.int(), scores.values, torch.empty_like(self._x)
        twin = TorchBackend(replace(spec, fp8_inputs=rounds, batch_invariant=False), _MOST_TOKENS, device)
        twin.bind(self._layer)(self._x, TopK(self._ids[0], self._weights[0]), self.expected)

    def bind(self, backend: ExpertsBackend, tokens: int) -> Call:
        mix, x, out = backend.bind(self._layer), self._x[:tokens], torch.full_like(self._x[:tokens], torch.nan)

        def call(layer: int) -> torch.Tensor:
            mix(x, TopK(self._ids[layer, :tokens], self._weights[layer, :tokens]), out)
            return out

        return call


@functools.lru_cache(maxsize=1)
def probe_for(spec: ExpertsSpec, device: torch.device) -> Probe:
    probe_for.cache_clear()  # frees the last spec's first
    return Probe(spec, device)
