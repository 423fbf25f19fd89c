"""What is tuned for a spec: the plan for each band of token counts, on the backend that serves it."""

from dataclasses import dataclass

import torch

from surefoot.devices import Gpu
from surefoot.errors import SurefootError
from surefoot.ops.linear.backends import BACKENDS
from surefoot.ops.linear.backends.kernel_backend import KernelBackend
from surefoot.ops.linear.backends.tuned import BANDS, Band, Winners, name_of
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.tuning.probe import probe_for
from surefoot.runtime.backends import Measured
from surefoot.tuning import timing
from surefoot.tuning.subject import Candidate, Subject, Trial, stored

DEFAULT = "default"
_MOST_OTHERS = 6  # plans to try beside the default
WITH_PLANS: dict[str, type[KernelBackend]] = {each.name: each for each in BACKENDS if issubclass(each, KernelBackend)}


@dataclass(frozen=True)
class PlanSubject:
    """Timed in graphs, at both ends of the band. The candidates are those of its upper end."""

    spec: LinearSpec
    gpu: Gpu
    backend: str
    band: Band

    @property
    def title(self) -> str:
        return f"{self.backend} linear"

    @property
    def bucket(self) -> str:
        return f"{self.spec.n} x {self.spec.k}, {self.spec.describe_format()}, {self.band.describe()}"

    def candidates(self) -> list[Candidate]:
        spec, gpu, backend = self.spec, self.gpu, WITH_PLANS[self.backend]
        plans = backend.plans(spec, gpu, self.band.most, spec.has_aligned_results)
        _, *others = {name_of(plan): plan for plan in plans}.items()
        return [
            Candidate(DEFAULT, tuple(backend.variants(spec, gpu))),
            *(Candidate(name, (backend.gemm_variant(spec, plan.tile, gpu),)) for name, plan in others[:_MOST_OTHERS]),
        ]

    def try_out(self, default: str, candidate: str, device: torch.device) -> Trial:
        spec, band, trial = self.spec, self.band, Trial([], [])
        winners = ({band: Measured(name, "on trial")} for name in (default, candidate))
        backends = [WITH_PLANS[self.backend](spec, band.most, device, each) for each in winners]
        probe = probe_for(spec, device)
        for tokens in band:
            calls = [probe.bind(backend, tokens) for backend in backends]
            results = [probe.checked(call) for call in calls]
            if spec.batch_invariant and not torch.equal(*results):
                raise SurefootError("other bits than the default's, which batch invariance forbids")
            for times, time in zip(trial, timing.race(calls, probe.layers, device, self.gpu.is_real), strict=True):
                times.append(time)
        return trial


def subjects_for(spec: LinearSpec, gpu: Gpu, backend: str) -> list[Subject]:
    """The bands in which that backend has a choice."""
    if backend not in WITH_PLANS:
        return []
    bands = (band for band in BANDS if not WITH_PLANS[backend].may_use_cublas(spec, gpu, band.most))
    subjects = (PlanSubject(spec, gpu, backend, band) for band in bands)
    return [each for each in subjects if len(each.candidates()) > 1]


def winners_for(spec: LinearSpec, gpu: Gpu, backend: str) -> Winners:
    """Only where the default lost."""
    found = {band: stored(PlanSubject(spec, gpu, backend, band)) for band in BANDS}
    return {band: each for band, each in found.items() if each and each.winner != DEFAULT}
