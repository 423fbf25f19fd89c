"""A kernel variant: all that is needed to compile a kernel, stated without importing it or Triton.

Every kernel parameter is a flat named tuple, and the last holds the compile-time constants. One tuple class serves
three times: filled with `Type`s it declares a parameter, filled with numbers and addresses it launches it, and inside
the kernel it holds Triton values.
"""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

Grid = tuple[int, int]

_ELEMENTS = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "int32": "i32",
    "int64": "i64",
}
_OWN_MODULE = re.compile(r"surefoot(\.\w{1,40}){1,8}", re.ASCII)
_OWN_IMPORT = re.compile(r"^from (surefoot[\w.]*) import", re.MULTILINE)


class Type(NamedTuple):
    """An argument's Triton type, and a promise about its value that the caller must have checked."""

    name: str
    multiple_of: int = 1  # of bytes for a pointer. Without it Triton emits no wide or asynchronous loads.
    map_rank: int = 0  # of a tensor map


I32, I64, F32 = Type("i32"), Type("i64"), Type("fp32")


def pointer(dtype: object, alignment: int = 1) -> Type:
    """A pointer to elements of a torch dtype."""
    return Type("*" + _ELEMENTS[str(dtype).removeprefix("torch.")], alignment)


def stride(multiple_of: int = 1) -> Type:
    """A stride in elements. Always 64 bits wide, so that any offset computed from it is."""
    return Type("i64", multiple_of)


def tensor_map(dtype: object, box: tuple[int, ...], swizzle: int) -> Type:
    """A TMA descriptor, for Gluon. Its value is the 128 bytes from `encode_tensor_map`."""
    element = _ELEMENTS[str(dtype).removeprefix("torch.")]
    bits = 8 if element.startswith("fp8") else int(element[-2:])
    return Type(f"tensordesc<{element}{list(box)},NVMMASharedLayout({swizzle}, {bits}, rank={len(box)})>", 1, len(box))


class Kernel(Protocol):
    """A loaded variant. It runs on the current stream of the device it was loaded for.

    Only the order of the values counts, so a caller in a hurry may join several parameters into one tuple.
    """

    def __call__(self, grid: Grid, *arguments: tuple[Any, ...]) -> None: ...


class Pair(Protocol):
    """Two kernels in turn, for little more host time than one. The first's parameters begin the second's."""

    def __call__(self, first_grid: Grid, second_grid: Grid, values: Sequence[Any]) -> None: ...


@dataclass(frozen=True)
class Variant:
    module: str
    function: str
    parameters: tuple[Any, ...]  # named tuples of `Type`
    constants: Any  # a named tuple of numbers and switches, with a field PDL
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most for each thread
    strict: bool = False  # rounds as written, where the compiler would fuse products into sums as it saw fit

    @property
    def types(self) -> list[Type]:
        return [argument for parameter in self.parameters for argument in parameter]

    def describe(self) -> str:
        elements = dict.fromkeys(kind.name[1:] for kind in self.types if kind.name.startswith("*"))
        constants = ", ".join(f"{name}={value}" for name, value in self.constants._asdict().items())
        return f"{self.function}[{', '.join(elements)}]({constants})"

    def digest(self) -> str:
        """Identifies the declaration, whatever the kernel's source says today."""
        options = [self.warps, self.stages, self.registers, self.strict]
        declaration = [self.module, self.function, self.parameters, self.constants._asdict(), *options]
        return hashlib.sha256(json.dumps(declaration).encode()).hexdigest()[:16]


@functools.cache
def source_hash(module: str) -> str | None:
    """Identifies the text of a kernel's module and of every Surefoot module that it draws on.

    None if Surefoot has no such module. The name may come from a manifest, so nothing is imported.
    """
    path = Path(__file__).parents[2] / f"{module.replace('.', '/')}.py"
    if not _OWN_MODULE.fullmatch(module) or not path.is_file():
        return None
    text = path.read_text(encoding="utf-8")
    imported = [str(source_hash(name)) for name in _OWN_IMPORT.findall(text)]
    return hashlib.sha256("".join([text, *imported]).encode()).hexdigest()[:16]


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
