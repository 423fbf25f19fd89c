"""A short numerical check of the small operators, against float64 on the CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from surefoot.ops.accuracy import relative_error
from surefoot.ops.attention.api.cache import KVCache
from surefoot.ops.elementwise.api.activation import Add, GatedActivation
from surefoot.ops.elementwise.api.engine import Elementwise
from surefoot.ops.elementwise.api.norm import RMSNorm
from surefoot.ops.elementwise.api.rope import Rope
from surefoot.ops.elementwise.backends.variants import VECTOR
from surefoot.ops.elementwise.kernels.arguments import ADD, GELU, GELU_TANH, PAIRWISE, SILU
from surefoot.ops.elementwise.spec import INTERLEAVED_ROPE, NORM, ElementwiseSpec

_TOKENS, _EPS = 3, 1e-6
_PAIRWISE_WIDTH = 2056  # its last slice is partial
_FLOAT32_ERROR = 1e-5
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    SILU: functional.silu,
    GELU: functional.gelu,
    GELU_TANH: functools.partial(functional.gelu, approximate="tanh"),
}

#: What a call gave, and what it should have.
Results = Iterator[tuple[Tensor, Tensor]]


class Samples:
    """An operator for each of the specs, with random weights."""

    def __init__(self, specs: Sequence[ElementwiseSpec], device: torch.device) -> None:
        self.operators = {spec: _build(spec, device) for spec in specs}
        self._first = self.operators[specs[0]]
        self.backend = self._first.backend

    def explain(self) -> str:
        return self._first._choice.explain(())


def check_samples(samples: Samples) -> str | None:
    for spec, operator in samples.operators.items():
        for found, expected in _results(spec, operator):
            tolerance = torch.finfo(found.dtype).eps / 2 + _FLOAT32_ERROR  # one rounding
            if not (error := relative_error(found, expected)) < tolerance:
                return f"the relative error of {spec.describe()} is {error:.2g}, and rounding explains {tolerance:.2g}"
    return None


def _build(spec: ElementwiseSpec, device: torch.device) -> Elementwise:
    if spec.operation == NORM:
        return RMSNorm(_random(spec, 0, spec.width).to(device), eps=_EPS)
    if spec.operation == ADD:
        return Add(spec.dtype, device)
    if spec.operation in PAIRWISE:
        return GatedActivation(spec.operation, dtype=spec.dtype, device=device)
    interleaved = spec.operation == INTERLEAVED_ROPE
    return Rope(spec.width, interleaved=interleaved, dtype=spec.dtype, kv_dtype=spec.kv_dtype, device=device)


def _random(spec: ElementwiseSpec, seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(spec.dtype)


def _results(spec: ElementwiseSpec, operator: Elementwise) -> Results:
    if isinstance(operator, Rope):
        yield from _rope_results(spec, operator)
        return
    pair = _random(spec, 1, 2, _TOKENS, spec.width or _PAIRWISE_WIDTH)
    (first, second), inputs = pair.double(), pair.to(operator.device)
    if isinstance(operator, RMSNorm):
        out, sums = operator.with_residual(*inputs)
        yield sums, first + second
        yield out, functional.rms_norm(sums.cpu().double(), [spec.width], operator.weight.cpu().double(), _EPS)
    elif isinstance(operator, GatedActivation):
        yield operator(*inputs), _ACTIVATIONS[spec.operation](first) * second
    elif isinstance(operator, Add):
        yield operator(*inputs), first + second


def _rope_results(spec: ElementwiseSpec, rope: Rope) -> Results:
    pairs = spec.width // (2 * VECTOR) * VECTOR or spec.width // 2  # as many as the kernel takes
    heads, angles = _random(spec, 1, 3, _TOKENS, 2, spec.width), _random(spec, 2, _TOKENS, pairs)
    cos, sin, order = angles.cos(), angles.sin(), torch.arange(_TOKENS).roll(1)
    (q, k, v), places = heads.to(rope.device, copy=True), order.to(rope.device)
    cache = KVCache(*torch.zeros(2, 1, _TOKENS, 2, spec.width).to(rope.device, spec.cache_dtype))
    rope(q, k, cos.to(rope.device), sin.to(rope.device), places, v=v, cache=cache, slots=places)

    first = torch.arange(pairs) * (2 if spec.operation == INTERLEAVED_ROPE else 1)
    second = first + (1 if spec.operation == INTERLEAVED_ROPE else pairs)
    expected, turns = heads[:2].double(), torch.complex(cos.double(), sin.double())[order, None]
    turned = torch.complex(expected[..., first], expected[..., second]) * turns
    expected[..., first], expected[..., second] = turned.real, turned.imag
    yield from zip((q, k), expected, strict=True)
    for stored, new in ((cache.k, k), (cache.v, v)):
        yield stored[0], new.cpu().double()[order.argsort()]
