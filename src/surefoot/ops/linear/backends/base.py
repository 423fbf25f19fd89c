"""What a backend is given, and what it must do."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch

from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.weight import Stored
from surefoot.runtime.backends import Backend


class Layer(NamedTuple):
    """One layer's tensors. They have been checked against the spec."""

    weight: Stored
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None
    workspace: torch.Tensor | None  # without one, each call allocates its own


class QuantizedInput(NamedTuple):
    """Where a layer wants its x in e4m3, from a kernel that rounds its own results."""

    workspace: torch.Tensor
    quantized: tuple[int, int, int, int]  # `Quantized`


class Multiply(Protocol):
    """One layer's call, on checked arguments."""

    def __call__(self, x: torch.Tensor, out: torch.Tensor) -> None: ...

    def describe(self) -> list[str]: ...


class TakesRounded(ABC):
    """A `Multiply` whose x another kernel may round for it."""

    @abstractmethod
    def quantized_input(self, tokens: int) -> QuantizedInput | None:
        """None if it does not round x."""

    @abstractmethod
    def from_rounded(self, room: QuantizedInput, out: torch.Tensor) -> None: ...


class LinearBackend(Backend[LinearSpec], ABC):
    """Serves every layer of one spec."""

    def __init__(self, spec: LinearSpec, max_tokens: int, device: torch.device) -> None:
        self.spec, self.max_tokens, self.device = spec, max_tokens, device

    @abstractmethod
    def bind(self, layer: Layer) -> Multiply: ...


def is_aligned(matrices: torch.Tensor) -> bool:
    """Whether TMA and 16-byte loads can read the rows of one, or of a stack."""
    strides = row_stride(matrices) | (matrices.stride(1) if matrices.dim() > 2 else 0)
    return matrices.stride(-1) == 1 and not (matrices.data_ptr() | strides * matrices.itemsize) & 15


def row_stride(matrix: torch.Tensor) -> int:
    """A single row's may be anything, so it is given a harmless one."""
    return matrix.stride(0) if len(matrix) > 1 else 0
