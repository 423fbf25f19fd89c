"""What a backend is given, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

import torch

from surefoot.attention.batch import Batch
from surefoot.attention.layouts import Scaled


@dataclass(slots=True)
class Call:
    """One layer's arguments. Their shapes, types and devices have been checked against the spec."""

    q: torch.Tensor
    k: Scaled
    v: Scaled
    out: torch.Tensor
    lse: torch.Tensor | None
    scale: float
    sinks: torch.Tensor | None
    slopes: torch.Tensor | None


class Backend(Protocol):
    """Serves one spec within one set of limits. All that changes between steps is in the workspace."""

    def plan(self, workspace: torch.Tensor, batch: Batch) -> None: ...

    def attend(self, workspace: torch.Tensor, batch: Batch, call: Call) -> None: ...

    def describe(self) -> list[str]: ...
