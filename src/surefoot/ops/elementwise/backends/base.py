"""What a backend is given, and what it must do."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot.ops.attention.backends.tensors import Scaled
from surefoot.ops.elementwise.spec import ElementwiseSpec
from surefoot.ops.linear.backends.base import QuantizedInput
from surefoot.runtime.backends import Backend


class NormParams(NamedTuple):
    """A norm's. Without a weight there is no norm."""

    weight: Tensor | None = None
    offset: float = 0.0
    eps: float = 0.0


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    positions: Tensor | None


class CacheWrite(NamedTuple):
    v: Tensor
    slots: Tensor
    k_cache: Scaled
    v_cache: Scaled


class ElementwiseBackend(Backend[ElementwiseSpec], ABC):
    """Serves the one of its calls that its spec names. Arguments have been checked, and none is empty."""

    def __init__(self, spec: ElementwiseSpec, device: torch.device) -> None:
        self.spec = spec

    def can_round(self, room: QuantizedInput, x: Tensor, *others: Tensor | None) -> bool:
        """Whether its results for these may go to a linear layer's room, in the place of a tensor."""
        return False

    @abstractmethod
    def norm(
        self, x: Tensor, residual: Tensor | None, params: NormParams, out: Tensor | QuantizedInput, sums: Tensor | None
    ) -> None:
        """``sums`` comes with ``residual``."""

    @abstractmethod
    def pairwise(self, first: Tensor, second: Tensor, out: Tensor | QuantizedInput) -> None: ...

    @abstractmethod
    def rope(
        self, q: Tensor, k: Tensor, params: tuple[NormParams, NormParams], by: Rotation, write: CacheWrite | None
    ) -> None:
        """``params`` are q's and k's."""
