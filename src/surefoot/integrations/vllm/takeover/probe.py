"""Finds out what a module's forward pass does with its children, by running it on stand-ins for them.

Names and classes prove little: models that look alike differ by a scale, a clamp or the order of two steps. So each
child becomes a cheap function of its own, on large float64 values on the CPU, and the module must give the numbers
that a formula gives with the same children.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

TOKENS = 3
_AMPLITUDE = 1000  # beyond any clamp


def noise(name: str, *shape: int) -> Tensor:
    """The same for the same name."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")


def mixing(name: str, width: int) -> Callable[..., Tensor]:
    """A stand-in that gives rows of this width, which depend on every element of its inputs' rows."""

    def mix(*inputs: Tensor) -> Tensor:
        sums = sum(x @ noise(f"{name} {place}", x.shape[-1], 1) for place, x in enumerate(inputs))
        return _AMPLITUDE * (torch.asinh(torch.as_tensor(sums)) * noise(name, width) + noise(f"{name} bias", width))

    return mix


def linear(name: str, layer: Any) -> Callable[[Tensor], Any]:
    mix = mixing(name, layer.output_size_per_partition)
    return lambda x: (mix(x), None) if layer.return_bias else mix(x)


def norm(name: str, module: Any) -> Callable[..., Any]:
    def normalise(x: Tensor, residual: Tensor | None = None) -> Any:
        sums = x if residual is None else x + residual
        normed = nn.functional.rms_norm(sums, module.weight.shape) * noise(name, *module.weight.shape)
        return normed if residual is None else (normed, sums)

    return normalise


def agree(
    module: nn.Module,
    stand_ins: Mapping[nn.Module, Callable[..., Any]],
    theirs: Callable[[], Tensor],
    formula: Callable[[], Tensor],
) -> bool:
    """Not if the module has tensors of its own, whose values are yet to be loaded. Sinks only pass through it."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    if any(name != "sinks" for name, _ in own):
        return False
    try:
        with standing_in(module, stand_ins):
            found, expected = theirs(), formula()
        return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-9, atol=1e-9 * _AMPLITUDE)
    except Exception:  # a model's own code may fail in any way on these
        return False


@contextmanager
def standing_in(module: nn.Module, stand_ins: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """A descendant that has no stand-in and no children must not be called, unless it does nothing in inference."""
    leaves = {each: _refuse for each in module.modules() if not any(each.children())}
    idle = {each: _unchanged for each in leaves if isinstance(each, (nn.Dropout, nn.Identity))}
    forwards = leaves | idle | dict(stand_ins)
    before = {each: vars(each).get("forward") for each in forwards}
    try:
        for each, forward in forwards.items():
            vars(each)["forward"] = forward
        with torch.device("cpu"), torch.no_grad():
            yield
    finally:
        for each, own in before.items():
            del each.forward
            if own is not None:
                vars(each)["forward"] = own


def _refuse(*arguments: Any, **options: Any) -> Any:
    raise NotImplementedError


def _unchanged(x: Any) -> Any:
    return x
