"""Which backend serves a call, and why the others do not."""

import functools
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from surefoot.devices import Gpu, gpu_of
from surefoot.errors import InputError, SettingsError, printable, warn
from surefoot.settings import Setting


class Choice(NamedTuple):
    name: str
    losers: dict[str, str]  # each other backend, with the reason it was passed over
    is_measured: bool = False

    def explain(self, details: Iterable[str]) -> str:
        lost = (f"not {name}: {reason}" for name, reason in self.losers.items())
        return printable("\n".join([f"backend: {self.name}", *(f"  {line}" for line in details), *lost]))


class Measured(NamedTuple):
    """The backend or tile that tuning found fastest."""

    winner: str
    evidence: str


def choose(
    asked: str,
    setting: Setting[str],
    obstacles: Mapping[str, str | None],
    device: torch.device,
    measured: Measured | None = None,
) -> Choice:
    """Pick from ``obstacles``, which lists the backends fastest first, each with what stops it or None."""
    if asked != "auto" and asked not in list(obstacles):
        raise InputError(f"backend is {asked!r}; it must be one of auto, {', '.join(obstacles)}.")
    name = setting.get() if asked == "auto" else asked
    if name == "auto":
        return _fastest(obstacles, device, measured)
    request = f"{setting.name}={name}" if asked == "auto" else f"backend={name!r}"
    if obstacles[name]:
        error = SettingsError if asked == "auto" else InputError
        raise error(f"{request} cannot serve this: {obstacles[name]}. Use 'auto' to get a backend that can.")
    return Choice(name, {other: why or f"{request} was asked for" for other, why in obstacles.items() if other != name})


def _fastest(obstacles: Mapping[str, str | None], device: torch.device, measured: Measured | None) -> Choice:
    if device.type == "cpu" and not obstacles["triton"]:
        obstacles = {**obstacles, "triton": "on the CPU it is interpreted, which is only for tests"}
    if measured and not obstacles[measured.winner]:
        reason = f"{measured.winner} was timed faster or level: {measured.evidence}"
        return Choice(
            measured.winner, {name: why or reason for name, why in obstacles.items() if name != measured.winner}, True
        )
    name = next(name for name, obstacle in obstacles.items() if not obstacle)
    if name == "torch" and device.type == "cuda":
        warn(f"Surefoot falls back to PyTorch, which is slower: {obstacles['triton']}.")
    return Choice(name, {other: why or f"{name} is faster" for other, why in obstacles.items() if other != name})


def triton_obstacle(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """Why Triton kernels cannot compute with these types on this device, or None if they can."""
    if device.type == "cpu":
        return _interpreter_obstacle(dtypes)
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    return portable_obstacle(gpu_of(device), *dtypes)


def portable_obstacle(gpu: Gpu, *dtypes: torch.dtype) -> str | None:
    if 0 < gpu.capability < 80:
        return f"{gpu.name} is {gpu.arch}, and the kernels need sm80 or newer"
    if 0 < gpu.capability < 89 and torch.float8_e4m3fn in dtypes:
        return f"{gpu.name} has no float8_e4m3fn, which needs sm89 or newer (float8_e5m2 works)"
    return None


def _interpreter_obstacle(dtypes: tuple[torch.dtype, ...]) -> str | None:
    if os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on", "yes", "y"):
        return "it needs a GPU, or TRITON_INTERPRET=1 for CPU tensors"
    if torch.bfloat16 in dtypes:
        return "Triton's interpreter computes bfloat16 wrongly"
    return _installation_obstacle()


@functools.cache
def _installation_obstacle() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if _release("triton") < (3, 7) and _release("numpy") >= (2, 4):
        return "Triton 3.6's interpreter needs NumPy below 2.4"
    return None


def _release(package: str) -> tuple[int, ...]:
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))
