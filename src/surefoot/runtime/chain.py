"""Kernels that are launched together, and are given their parameters by name."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from surefoot.runtime.loader import Launcher, load
from surefoot.runtime.variant import Variant


class Step(NamedTuple):
    variant: Variant
    programs: int


class Chain:
    """For a chain whose kernels vary from call to call, and with them the order of a `Launcher`'s values."""

    def __init__(self, device: torch.device, *steps: Step) -> None:
        self._launcher, self._names = _loaded(device, *(step.variant for step in steps))
        self._grids = tuple((step.programs, 1) for step in steps)

    def __call__(self, parameters: Mapping[str, Sequence[Any]]) -> None:
        self._launcher(self._grids, [value for name in self._names for value in parameters[name]])


@functools.cache
def _loaded(device: torch.device, *variants: Variant) -> tuple[Launcher, list[str]]:
    declared = dict.fromkeys(parameter for variant in variants for parameter in variant.parameters)
    return load(device, variants)[0], [name for name, _ in declared]
