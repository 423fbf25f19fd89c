"""What an operator gives `surefoot bench`: workloads, the tensors of each, and how each library is called."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

OURS = "surefoot"

#: One library's call, given the number of a layer: one of a case's sets of inputs.
Contender = Callable[[int], Tensor]


class CannotServe(Exception):
    """Raised in place of a contender by a library that takes such cases, but not this one. It says why."""


class Effort(NamedTuple):
    """How closely a workload is measured."""

    repeats: int = 15  # unless the user says
    host_time: bool = True


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def group(self) -> str: ...

    @property
    def bytes_moved(self) -> int: ...

    @property
    def flops(self) -> int: ...


class Case(Protocol):
    """A workload's tensors."""

    layers: int

    def reset(self) -> None:
        """Restores what a contender may have overwritten."""

    def check(self, run: Contender, is_ours: bool = True) -> tuple[float, bool]:
        """The error against float64, and whether it is acceptable. Surefoot may be held to more than a rival."""


class Suite(NamedTuple):
    workloads: Sequence[Workload]
    case: Callable[[Any], Case]  # given a workload
    contenders: Mapping[str, Callable[[Any], Contender | None]]  # given a case; None if the library does not cover it
    plan: Callable[[Any], Callable[[], None]] | None = None  # given a case: Surefoot's work once a step, timed apart
    wall_time: bool = False  # is also taken, outside a graph
    on_cpu: bool = False
    on_request: bool = False  # it runs only when a pattern begins with the first word of its group's name
    effort: Callable[[Any], Effort] = lambda _: Effort()  # given a workload
    summary_row: Callable[[Any], str] | None = None  # given a workload: the label of those that it is averaged with
    cliff: float | None = None  # a time relative to the fastest rival's, above which the summary names a case
