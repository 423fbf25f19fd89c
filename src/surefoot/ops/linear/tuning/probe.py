"""The scratch tensors on which a spec's plans are checked and timed."""

import functools
from dataclasses import replace

import torch

from surefoot.devices import gpu_of
from surefoot.ops.linear.backends.base import Layer, LinearBackend
from surefoot.ops.linear.backends.torch_backend import TorchBackend
from surefoot.ops.linear.backends.tuned import BANDS
from surefoot.ops.linear.backends.variants import rounds_inputs
from surefoot.ops.linear.backends.workspace import lay_out
from surefoot.ops.linear.kernels.arguments import MXFP4, NVFP4, SCALE_BLOCK
from surefoot.ops.linear.packing import Packing
from surefoot.ops.linear.spec import E4M3, LinearSpec
from surefoot.ops.linear.tuning.bands import Call
from surefoot.ops.linear.weight import Stored, Weight
from surefoot.runtime.variant import ceil_div

_MOST_LAYERS, _WEIGHT_BYTES = 8, 1 << 30
_CODES_DEVIATION = 4  # roughly, of random 4-bit codes' values
_MOST_TOKENS = BANDS[-1].most


class Probe:
    """Each layer has a weight of its own, so that none is read from the L2."""

    tolerance = 1e-2  # two roundings to bfloat16

    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        gpu, size = gpu_of(device), round(spec.n * spec.k * spec.bytes_per_weight)
        self.layers = max(1, min(_MOST_LAYERS, _WEIGHT_BYTES // size)) if gpu.is_real else 1
        workspace = torch.empty(lay_out(spec, _MOST_TOKENS).size, dtype=torch.uint8, device=device)
        self._layers = [Layer(random_weight(spec, device), None, None, workspace) for _ in range(self.layers)]
        self._x = torch.randn(_MOST_TOKENS, spec.k, dtype=spec.dtype, device=device)
        self.expected = self._x.new_empty(_MOST_TOKENS, spec.n)
        plain = replace(spec, fp8_inputs=rounds_inputs(spec, gpu), batch_invariant=False)
        TorchBackend(plain, _MOST_TOKENS, device).bind(self._layers[0])(self._x, self.expected)

    def bind(self, backend: LinearBackend, tokens: int) -> Call:
        multiplies = [backend.bind(layer) for layer in self._layers]
        x, out = self._x[:tokens], torch.full_like(self.expected[:tokens], torch.nan)

        def call(layer: int) -> torch.Tensor:
            multiplies[layer](x, out)
            return out

        return call


@functools.lru_cache(maxsize=1)
def probe_for(spec: LinearSpec, device: torch.device) -> Probe:
    probe_for.cache_clear()  # frees the last spec's first
    return Probe(spec, device)


def random_weight(spec: LinearSpec, device: torch.device, *experts: int) -> Stored:
    """It keeps the size of x."""
    if spec.packed:
        return _random_four_bit(spec.packed, (*experts, spec.n), spec.k, device)._stored.regrouped(spec.packed)
    values = torch.empty(*experts, spec.n, spec.k, dtype=spec.weight_dtype, device=device)
    for matrix in values.view(-1, spec.n, spec.k):
        matrix.copy_(torch.randn_like(matrix, dtype=spec.dtype) * (1 if spec.is_fp8 else spec.k**-0.5))
    if not spec.is_fp8:
        return Stored(values)
    shape = (ceil_div(spec.n, SCALE_BLOCK), ceil_div(spec.k, SCALE_BLOCK)) if spec.block_scales else (spec.n,)
    scales = (0.5 + torch.rand(*experts, *shape, device=device)) * spec.k**-0.5
    return Stored(values, block_scales=scales) if spec.block_scales else Stored(values, scales)


def _random_four_bit(packing: Packing, rows: tuple[int, ...], k: int, device: torch.device) -> Weight:
    codes = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=device)
    scales = 0.5 + torch.rand(*rows, 1 if k % packing.group else k // packing.group, device=device)
    unit = k**-0.5 / _CODES_DEVIATION
    if packing.decoder == NVFP4:
        return Weight.nvfp4(codes, scales.to(E4M3), unit)
    if packing.decoder == MXFP4:
        return Weight.mxfp4(codes, (scales * unit).to(torch.float8_e8m0fnu))
    zeros = torch.randint_like(scales, 7, 9, dtype=torch.uint8)
    return Weight.int4(codes, scales * unit if packing.has_wide_scales else (scales * unit).bfloat16(), zeros)
