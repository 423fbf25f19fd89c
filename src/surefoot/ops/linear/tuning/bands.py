"""Tuning of a plan for each band of token counts, which experts share with linear layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch

from surefoot.devices import Gpu
from surefoot.errors import SurefootError
from surefoot.ops.accuracy import require_close
from surefoot.ops.linear.backends.tuned import Band, Winners
from surefoot.runtime.backends import Measured
from surefoot.tuning import timing
from surefoot.tuning.subject import Candidate, Trial, stored

DEFAULT = "default"
_MOST_OTHERS = 6  # plans to try beside the default

Spec = TypeVar("Spec", bound=Any)
#: Runs the layer of that index, and returns the result.
Call = Callable[[int], torch.Tensor]


class Probe(Protocol):
    """Scratch tensors for several layers, and what the first must give."""

    layers: int
    expected: torch.Tensor
    tolerance: float

    def bind(self, backend: Any, tokens: int) -> Call: ...


@dataclass(frozen=True)
class BandSubject(ABC, Generic[Spec]):
    """Timed in graphs, at both ends of the band. The candidates are those of its upper end."""

    spec: Spec
    gpu: Gpu
    backend: str
    band: Band

    @property
    @abstractmethod
    def kind(self) -> Any:
        """The backend's class."""

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    @abstractmethod
    def bucket(self) -> str: ...

    @abstractmethod
    def plans(self) -> Sequence[Any]: ...

    @abstractmethod
    def probe(self, device: torch.device) -> Probe: ...

    def candidates(self) -> list[Candidate]:
        spec, gpu, kind = self.spec, self.gpu, self.kind
        _, *others = {plan.name: plan for plan in self.plans()}.items()
        return [
            Candidate(DEFAULT, tuple(kind.variants(spec, gpu))),
            *(Candidate(name, (kind.gemm_variant(spec, plan.tile, gpu),)) for name, plan in others[:_MOST_OTHERS]),
        ]

    def try_out(self, default: str, candidate: str, device: torch.device) -> Trial:
        spec, band, trial = self.spec, self.band, Trial([], [])
        winners = ({band: Measured(name, "on trial")} for name in (default, candidate))
        backends, probe = [self.kind(spec, band.most, device, each) for each in winners], self.probe(device)
        for tokens in band:
            calls = [probe.bind(backend, tokens) for backend in backends]
            results = [_checked(call(0), probe) for call in calls]
            if spec.batch_invariant and not torch.equal(*results):
                raise SurefootError("other bits than the default's, which batch invariance forbids")
            for times, time in zip(trial, timing.race(calls, probe.layers, device, self.gpu.is_real), strict=True):
                times.append(time)
        return trial


def stored_winners(subjects: Iterable[BandSubject[Any]]) -> Winners:
    """Only where the default lost."""
    found = {subject.band: stored(subject) for subject in subjects}
    return {band: each for band, each in found.items() if each and each.winner != DEFAULT}


def _checked(found: torch.Tensor, probe: Probe) -> torch.Tensor:
    require_close(found, probe.expected[: len(found)], probe.tolerance)
    return found
