"""A short numerical check of a linear layer, against float64 on the CPU."""

import torch

from surefoot.ops.accuracy import relative_error
from surefoot.ops.linear.api.engine import choose_backend
from surefoot.ops.linear.api.layer import Linear
from surefoot.ops.linear.kernels.arguments import E4M3_MAX, SCALE_BLOCK
from surefoot.ops.linear.packing import PACKINGS
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.tuning.probe import random_weight
from surefoot.ops.linear.weight import Weight
from surefoot.runtime.variant import round_up
from surefoot.tuning.search import within_a_call

#: The last tile and the last block of scales are partial, and k is long enough to be split.
N, K = 136, 1040
_TOKENS = 1, 12, 40, 300  # for tiles of several heights
_TOLERANCES = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 1e-5}  # a rounding or two of the result
_FP8_TOLERANCE = 2e-3  # the tensor cores add products of e4m3 with fewer bits than float32 has


def suitable_k(k: int, packing: str | None) -> int:
    """A 4-bit weight has whole groups."""
    return round_up(k, PACKINGS[packing].group) if packing else k


class SampleLayer:
    """A layer of the spec, with random weights and a bias."""

    def __init__(self, spec: LinearSpec, device: torch.device) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            stored, self.bias = random_weight(spec, torch.device("cpu")), torch.randn(spec.n).to(spec.dtype)
        self.spec, self.matrix = spec, stored.dequantize().double()
        stored = stored.map(lambda tensor: tensor.to(device))
        with within_a_call():  # no model has this shape, so it is not worth tuning
            self.linear = Linear(
                Weight(stored),
                bias=self.bias.to(device),
                dtype=spec.dtype,
                max_tokens=max(_TOKENS),
                fp8_inputs=spec.fp8_inputs,
                batch_invariant=spec.batch_invariant,
            )
            self.backend, self._choice = self.linear.backend, choose_backend("auto", spec, stored.values)

    def explain(self) -> str:
        """Without the plans, which would be others for a model's own shapes."""
        return self._choice.explain(())


def check_linear(layer: SampleLayer) -> str | None:
    spec, random = layer.spec, torch.Generator().manual_seed(1)
    tolerance = _TOLERANCES[spec.dtype] + _FP8_TOLERANCE * spec.fp8_inputs
    for tokens in _TOKENS:
        x = _exact_in_fp8(tokens, spec.k, random) if spec.fp8_inputs else torch.randn(tokens, spec.k, generator=random)
        x = x.to(spec.dtype)
        expected = x.double() @ layer.matrix.T + layer.bias.double()
        found = layer.linear(x.to(layer.linear.device))
        if not (error := relative_error(found, expected)) < tolerance:
            return f"the relative error at {tokens} tokens is {error:.2g}, and rounding explains {tolerance:g}"
    return None


def _exact_in_fp8(tokens: int, k: int, random: torch.Generator) -> torch.Tensor:
    """Rows that quantising leaves as they are: each block's largest value makes its scale a power of two."""
    codes = (32 * torch.randn(tokens, k, generator=random)).to(torch.float8_e4m3fn).float()
    codes[:, ::SCALE_BLOCK] = E4M3_MAX
    return codes / 2.0 ** torch.randint(4, 8, (tokens, 1), generator=random)
