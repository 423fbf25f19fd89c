"""Recognises a module by what it computes: its `forward` runs on the CPU, with made-up weights and inputs.

Names prove nothing. One class may clamp, scale or normalise in groups, depending on the model's config.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
# Of a probe's rows. The smallest show where a norm adds its eps, and the largest show a clamp.
_MAGNITUDES = torch.logspace(-4, 4, 9).view(3, 3, 1)
_TOLERANCE = 1e-5  # above float32's rounding, and below the difference between the two GELUs


class Norm(NamedTuple):
    eps: float
    zero_centered: bool


class GatedMLP(NamedTuple):
    """``down(activation(gate) * up)``."""

    inputs: Sequence[nn.Linear]  # gate and up, or one layer whose halves they are
    down: nn.Linear
    activation: str


def is_plain_linear(module: nn.Module) -> bool:
    """A quantised layer has a `forward` of its own, or a weight of its own class."""
    return getattr(module.forward, "__func__", None) is nn.Linear.forward and type(module.weight) is nn.Parameter


def as_norm(module: nn.Module, dtype: torch.dtype) -> Norm | None:
    """If it is an RMSNorm over the last axis, which keeps an input's ``dtype``."""
    weight = getattr(module, "weight", None)
    if type(weight) is not nn.Parameter or weight.ndim != 1 or len(list(module.parameters())) != 1:
        return None
    generator = torch.Generator().manual_seed(0)
    gains, x = torch.randn(len(weight), generator=generator), _probe(len(weight), generator)
    if (narrow := _run(module, x.to(dtype), weight=gains.to(weight.dtype))) is None or narrow.dtype != dtype:
        return None
    found = _run(module, x, weight=gains)
    numbers = [value for value in vars(module).values() if isinstance(value, float) and 0 <= value < 1]
    for eps, zero_centered in product(numbers, (False, True)):
        normalised = functional.rms_norm(x, weight.shape, eps=eps)
        if _is_close(found, normalised * (gains + zero_centered), normalised):
            return Norm(eps, zero_centered)
    return None


def as_gated_mlp(module: nn.Module) -> GatedMLP | None:
    """If it has no weights but those of two or three linear layers, and some order of them fits the formula."""
    layers: dict[str, Any] = {name: child for name, child in module.named_children() if is_plain_linear(child)}
    weights = {id(weight) for layer in layers.values() for weight in layer.parameters()}
    if len(layers) not in (2, 3) or any(id(weight) not in weights for weight in module.parameters()):
        return None
    for names in permutations(layers):
        *inputs, down = (layers[name] for name in names)
        shape = down.in_features * 2 // len(inputs), down.out_features
        if all(each.weight.shape == shape for each in inputs) and (activation := _activation_of(module, names, down)):
            return GatedMLP(inputs, down, activation)
    return None


class _Canned:
    """Stands for a linear layer. It keeps what it is given, and has its result ready."""

    def __init__(self, result: Tensor) -> None:
        self.result = result
        self.given: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        self.given = x.clone()
        return self.result.clone()


def _activation_of(module: nn.Module, names: Sequence[str], down: nn.Linear) -> str | None:
    generator = torch.Generator().manual_seed(0)
    x, y, gate, up = (_probe(width, generator) for width in [down.out_features] * 2 + [down.in_features] * 2)
    inputs = [_Canned(each) for each in ((gate, up) if len(names) == 3 else (torch.cat([gate, up], -1),))]
    last = _Canned(y)
    found = _run(module, x, **dict(zip(names, (*inputs, last), strict=True)))
    if not _is_close(found, y, y) or not all(_is_close(each.given, x, x) for each in inputs):
        return None
    matches = (name for name, apply in _ACTIVATIONS.items() if _is_close(last.given, apply(gate) * up, gate * up))
    return next(matches, None)


def _probe(width: int, generator: torch.Generator) -> Tensor:
    """Its rows' means are not zero, or a LayerNorm would pass for an RMSNorm."""
    return (torch.randn(3, 3, width, generator=generator) + 0.5) * _MAGNITUDES


def _run(module: nn.Module, x: Tensor, **attributes: object) -> Tensor | None:
    """On a shallow copy with those attributes, so the module does not change."""
    with suppress(Exception):  # a module that is something else may raise anything
        stand_in = copy.copy(module)
        vars(stand_in).update(attributes)
        if isinstance(result := type(module).forward(stand_in, x.clone()), Tensor):
            return result
    return None


def _is_close(found: Tensor | None, wanted: Tensor, scale: Tensor) -> bool:
    if found is None or (found.shape, found.device) != (wanted.shape, wanted.device):
        return False
    return bool(((found - wanted).abs() <= _TOLERANCE * scale.abs()).all())
