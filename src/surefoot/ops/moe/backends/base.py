"""What a backend is given, and what it must do."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from surefoot.ops.linear.weight import Stored
from surefoot.ops.moe.kernels.arguments import Activation, Rule
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime.backends import Backend


class Projection(NamedTuple):
    """One of the two products, for every expert."""

    weight: Stored
    bias: Tensor | None = None
    input_scale: Tensor | None = None


class Layer(NamedTuple):
    """One layer's tensors. They have been checked against the spec."""

    first: Projection
    second: Projection
    activation: Activation
    interleaved: bool = False
    expert_map: Tensor | None = None
    workspace: Tensor | None = None  # without one, each call allocates its own


class TopK(NamedTuple):
    ids: Tensor
    weights: Tensor


class RouterLogits(NamedTuple):
    """A routing that is still to be done."""

    logits: Tensor
    bias: Tensor | None
    padding: Tensor | None
    rule: Rule


class Mix(Protocol):
    """One layer's call, on checked arguments with at least one token."""

    def __call__(self, x: Tensor, routing: TopK | RouterLogits, out: Tensor) -> None: ...

    def describe(self) -> list[str]: ...


class ExpertsBackend(Backend[ExpertsSpec], ABC):
    """Serves every layer of one spec."""

    def __init__(self, spec: ExpertsSpec, max_tokens: int, device: torch.device) -> None:
        self.spec, self.max_tokens, self.device = spec, max_tokens, device

    @staticmethod
    @abstractmethod
    def route(scored: RouterLogits, out: TopK) -> None: ...

    @abstractmethod
    def bind(self, layer: Layer) -> Mix: ...
