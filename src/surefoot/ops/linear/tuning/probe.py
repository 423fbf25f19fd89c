"""The scratch tensors on which a spec's plans are checked and timed."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from surefoot.devices import gpu_of
from surefoot.errors import SurefootError
from surefoot.ops.linear.backends.base import Layer, LinearBackend
from surefoot.ops.linear.backends.torch_backend import TorchBackend
from surefoot.ops.linear.backends.tuned import BANDS
from surefoot.ops.linear.backends.variants import rounds_inputs
from surefoot.ops.linear.backends.workspace import lay_out
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.weight import Stored
from surefoot.runtime.variant import ceil_div

_MOST_LAYERS, _WEIGHT_BYTES = 8, 1 << 30
_MOST_TOKENS = BANDS[-1].most
_TOLERANCE = 1e-2  # two roundings to bfloat16

#: Runs the layer of that index, and returns the result.
Call = Callable[[int], torch.Tensor]


class Probe:
    """Each layer has a weight of its own, so that none is read from the L2."""

    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        gpu, size = gpu_of(device), spec.n * spec.k * spec.weight_dtype.itemsize
        self.layers = max(1, min(_MOST_LAYERS, _WEIGHT_BYTES // size)) if gpu.is_real else 1
        workspace = torch.empty(lay_out(spec, _MOST_TOKENS).size, dtype=torch.uint8, device=device)
        self._layers = [Layer(_random_weight(spec, device), None, None, workspace) for _ in range(self.layers)]
        self._x = torch.randn(_MOST_TOKENS, spec.k, dtype=spec.dtype, device=device)
        self._expected = self._x.new_empty(_MOST_TOKENS, spec.n)
        plain = replace(spec, fp8_inputs=rounds_inputs(spec, gpu), batch_invariant=False)
        TorchBackend(plain, _MOST_TOKENS, device).bind(self._layers[0])(self._x, self._expected)

    def bind(self, backend: LinearBackend, tokens: int) -> Call:
        multiplies = [backend.bind(layer) for layer in self._layers]
        x, out = self._x[:tokens], torch.full_like(self._expected[:tokens], torch.nan)

        def call(layer: int) -> torch.Tensor:
            multiplies[layer](x, out)
            return out

        return call

    def checked(self, call: Call) -> torch.Tensor:
        found = call(0)
        expected = self._expected[: len(found)].float()
        error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error < _TOLERANCE:
            raise SurefootError(f"wrong numbers, with a relative error of {error:.2g}")
        return found


@functools.lru_cache(maxsize=1)
def probe_for(spec: LinearSpec, device: torch.device) -> Probe:
    probe_for.cache_clear()  # frees the last spec's first
    return Probe(spec, device)


def _random_weight(spec: LinearSpec, device: torch.device) -> Stored:
    values = torch.randn(spec.n, spec.k, dtype=spec.dtype, device=device).to(spec.weight_dtype)
    if spec.block_scales:
        blocks = ceil_div(spec.n, SCALE_BLOCK), ceil_div(spec.k, SCALE_BLOCK)
        return Stored(values, block_scales=0.5 + torch.rand(blocks, device=device))
    return Stored(values, 0.5 + torch.rand(spec.n, device=device) if spec.is_fp8 else None)
