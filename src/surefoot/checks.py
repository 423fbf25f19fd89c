"""Argument checks that all public calls share. They look at shapes and types, never at a tensor's values."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy
import torch

from surefoot.errors import InputError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
REALS = (*FLOATS, torch.float64, *INTEGERS)
LARGEST = 3.4e38  # of the numbers that float32 can hold


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def a_type(value: object) -> str:
    """What kind of thing it is, for a message: "a list", "an int", "a numpy.random.Generator"."""
    return "None" if value is None else _a(type(value), qualified=not isinstance(value, torch.Tensor))


def tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Require a tensor. In ``shape``, a string names a dimension that may have any size."""
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} is {a_type(value)}; it must be a torch.Tensor.")
    if (found := value.shape) != shape and not _fits(found, shape):
        raise InputError(f"{name} has shape {list(value.shape)}; it must be [{', '.join(map(str, shape))}].")
    if value.dtype not in dtypes:
        raise InputError(f"{name} is {dtype_name(value.dtype)}; convert it to {_either(dtypes)}.")
    if device is not None and value.device != device:
        raise InputError(f"{name} is on {value.device}; move it to {device}.")


def unit_stride(name: str, value: torch.Tensor) -> None:
    if value.stride(-1) != 1 and value.shape[-1] > 1 and value.numel():
        raise InputError(f"{name} has strides {list(value.stride())}; the last must be 1. Use .contiguous().")


def separate_rows(name: str, matrix: torch.Tensor) -> None:
    """For one that is written to."""
    if not matrix.is_contiguous():
        unit_stride(name, matrix)
        if len(matrix) > 1 and matrix.stride(0) < matrix.shape[1]:
            raise InputError(f"{name} has strides {list(matrix.stride())}, so its rows overlap. Use .contiguous().")


def layer_input(x: torch.Tensor, width: int, wanted: torch.dtype, device: torch.device, max_tokens: int) -> None:
    if isinstance(x, torch.Tensor) and x.dtype != wanted and x.dtype in FLOATS:
        found = dtype_name(x.dtype)
        raise InputError(
            f"x is {found}; convert it to {dtype_name(wanted)}, or build the layer with dtype=torch.{found}."
        )
    tensor("x", x, ("tokens", width), (wanted,), device)
    if len(x) > max_tokens:
        raise InputError(f"x has {len(x)} tokens, and max_tokens is {max_tokens}. Split x or raise the limit.")


def dtype(name: str, value: object, allowed: Sequence[torch.dtype]) -> None:
    if value not in allowed:
        found = dtype_name(value) if isinstance(value, torch.dtype) else repr(value)
        raise InputError(f"{name} is {found}; it must be the torch dtype {_either(allowed)}.")


def integer(name: str, value: object, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)) or not least <= int(value) <= most:
        raise InputError(f"{name} is {_shown(value)}; it must be an integer from {least:,} to {most:,}.")
    return int(value)


def integer_field(owner: object, name: str, least: int, most: int) -> None:
    """For a frozen dataclass. It also turns a NumPy integer into a plain one."""
    object.__setattr__(owner, name, integer(name, getattr(owner, name), least, most))


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    """Require a number in a range, and one that float32 can hold."""
    if type(value) is float and least <= value <= most and -LARGEST <= value <= LARGEST:
        return value
    plain: Any = value.item() if isinstance(value, numpy.generic) else value  # NumPy would round the bounds to its type
    is_real = not isinstance(plain, bool) and isinstance(plain, (int, float, numbers.Real))
    if not is_real or not least <= plain <= most or abs(plain) == math.inf:
        bounds = f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
        raise InputError(f"{name} is {_shown(value)}; it must be a finite number{bounds if least > -math.inf else ''}.")
    if abs(plain) > LARGEST:
        raise InputError(f"{name} is {value!r}; it must fit in float32, whose range ends at {LARGEST:g}.")
    return float(plain)


def instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InputError(f"{name} is {a_type(value)}; it must be {_a(kind)}.")


def switch(name: str, value: object) -> bool:
    """It also turns NumPy's bool into a plain one."""
    if value is True or value is False:
        return value
    if not isinstance(value, numpy.bool_):
        raise InputError(f"{name} is {a_type(value)}; it must be True or False.")
    return bool(value)


def _shown(value: object) -> str:
    """A container goes by its type: "tensor(3); it must be an integer" would not say what is wrong."""
    return a_type(value) if isinstance(value, (torch.Tensor, numpy.ndarray, list, tuple)) else repr(value)


def _a(kind: type, qualified: bool = True) -> str:
    """Other libraries' types have their module's public name, since NumPy and PyTorch both have a Generator."""
    modules = [part for part in kind.__module__.split(".") if not part.startswith("_")]
    is_foreign = qualified and modules[:1] not in (["builtins"], ["surefoot"])
    name = ".".join([*modules, kind.__name__]) if is_foreign else kind.__name__
    return f"{'an' if name[0].lower() in 'aeio' else 'a'} {name}"


def one_of(name: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} is {value!r}; it must be one of {', '.join(allowed)}.")


def _fits(found: Sequence[int], shape: Sequence[int | str]) -> bool:
    """A plain loop: this runs at every step, and a generator would take longer than all the other checks."""
    if len(found) != len(shape):
        return False
    for axis, wanted in enumerate(shape):  # noqa: SIM110
        if type(wanted) is not str and found[axis] != wanted:
            return False
    return True


def _either(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(map(dtype_name, dict.fromkeys(dtypes)))
