"""A kernel variant: all that is needed to compile a kernel, stated without importing it or Triton.

Every kernel parameter is a flat named tuple, and the last holds the compile-time constants. One tuple class serves
three times: filled with `Type`s it declares a parameter, filled with numbers and addresses it launches it, and inside
the kernel it holds Triton values.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Grid = tuple[int, int]
Parameters = tuple[tuple[str, Any], ...]  # each one's name in the kernel, and its named tuple of `Type`s

_ELEMENTS = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8_e4m3fn": "fp8e4nv",
    "float8_e5m2": "fp8e5",
    "uint8": "u8",
    "int32": "i32",
    "int64": "i64",
}


class Type(NamedTuple):
    """An argument's Triton type, and a promise about its value that the caller must have checked."""

    name: str
    multiple_of: int = 1  # of bytes for a pointer. Without it Triton emits no wide or asynchronous loads.
    map_rank: int = 0  # of a tensor map


I32, I64, F32 = Type("i32"), Type("i64"), Type("fp32")


def pointer(dtype: object, alignment: int = 1) -> Type:
    """A pointer to elements of a torch dtype."""
    return Type("*" + _ELEMENTS[str(dtype).removeprefix("torch.")], alignment)


def address_of(tensor: "Tensor | None") -> int:
    """The value of a `pointer` to an optional tensor."""
    return 0 if tensor is None else tensor.data_ptr()


def stride(multiple_of: int = 1) -> Type:
    """A stride in elements. Always 64 bits wide, so that any offset computed from it is."""
    return Type("i64", multiple_of)


def tensor_map(dtype: object, box: tuple[int, ...], swizzle: int) -> Type:
    """A TMA descriptor, for Gluon. Its value is the 128 bytes from `encode_tensor_map`."""
    element = _ELEMENTS[str(dtype).removeprefix("torch.")]
    bits = 8 if element.startswith("fp8") else int(element[-2:])
    return Type(f"tensordesc<{element}{list(box)},NVMMASharedLayout({swizzle}, {bits}, rank={len(box)})>", 1, len(box))


def parameters(**named: Any) -> Parameters:
    """In the kernel's order, and by its names for them."""
    return tuple(named.items())


@dataclass(frozen=True)
class Variant:
    module: str
    function: str
    parameters: Parameters
    constants: Any  # a named tuple of numbers, switches and strings, with a field PDL
    warps: int = 4
    stages: int = 1
    registers: int | None = None  # the most for each thread
    strict: bool = False  # rounds as written, where the compiler would fuse products into sums as it saw fit
    #: An SM changes its split of L1 and shared memory only when idle. With this, a small kernel asks for all shared,
    #: so that a large one can start beside it. It does not change the binary.
    max_carveout: bool = False

    @property
    def types(self) -> list[Type]:
        return [argument for _, parameter in self.parameters for argument in parameter]

    def describe(self) -> str:
        elements = dict.fromkeys(kind.name[1:] for kind in self.types if kind.name.startswith("*"))
        constants = ", ".join(f"{name}={value}" for name, value in self.constants._asdict().items())
        return f"{self.function}[{', '.join(elements)}]({constants})"

    def digest(self) -> str:
        """Identifies the declaration, whatever the kernel's source says today."""
        fields = [parameter._asdict() for _, parameter in self.parameters]
        options = [self.warps, self.stages, self.registers, self.strict]
        declaration = [self.module, self.function, fields, self.constants._asdict(), *options]
        return hashlib.sha256(json.dumps(declaration).encode()).hexdigest()[:16]


class SharedArguments(NamedTuple):
    types: list[Type]  # of the values that a launch is given
    picks: list[list[int]]  # for each kernel, the places of its arguments among those


def share_arguments(chain: Sequence[Variant]) -> SharedArguments:
    """Kernels that are launched together share each parameter that they have the same name for.

    So the values are those of the first kernel's parameters, and then those that each later kernel adds.
    """
    shared = SharedArguments([], [])
    places: dict[tuple[str, Any], range] = {}
    for variant in chain:
        for name, fields in variant.parameters:
            if (name, fields) not in places:
                places[name, fields] = range(len(shared.types), len(shared.types) + len(fields))
                shared.types.extend(fields)
        shared.picks.append([place for parameter in variant.parameters for place in places[parameter]])
    return shared


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def fast_divisor(divisor: int) -> tuple[int, int, int]:
    """It, and the multiplier and shift with which `fast_div` divides by it. The multiplier is wrapped into an int32."""
    shift = (divisor - 1).bit_length()
    return divisor, ceil_div(1 << 31 + shift, divisor) - (1 << 32), shift


def next_power_of_2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
