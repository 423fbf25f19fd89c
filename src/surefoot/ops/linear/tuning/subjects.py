"""What is tuned for a spec: the plan for each band of token counts, on the backend that serves it."""

import torch

from surefoot.devices import Gpu
from surefoot.ops.linear.backends import BACKENDS
from surefoot.ops.linear.backends.kernel_backend import KernelBackend
from surefoot.ops.linear.backends.plans import Plan
from surefoot.ops.linear.backends.tuned import BANDS, Winners
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.tuning.bands import BandSubject, stored_winners
from surefoot.ops.linear.tuning.probe import Probe, probe_for
from surefoot.tuning.subject import Subject

WITH_PLANS: dict[str, type[KernelBackend]] = {each.name: each for each in BACKENDS if issubclass(each, KernelBackend)}


class PlanSubject(BandSubject[LinearSpec]):
    @property
    def kind(self) -> type[KernelBackend]:
        return WITH_PLANS[self.backend]

    @property
    def title(self) -> str:
        return f"{self.backend} linear"

    @property
    def bucket(self) -> str:
        return f"{self.spec.n} x {self.spec.k}, {self.spec.describe_format()}, {self.band.describe()}"

    def plans(self) -> list[Plan]:
        return self.kind.plans(self.spec, self.gpu, self.band.most, self.spec.has_aligned_results)

    def probe(self, device: torch.device) -> Probe:
        return probe_for(self.spec, device)


def subjects_for(spec: LinearSpec, gpu: Gpu, backend: str) -> list[Subject]:
    """The bands in which that backend has a choice."""
    if backend not in WITH_PLANS:
        return []
    bands = (band for band in BANDS if not WITH_PLANS[backend].may_use_cublas(spec, gpu, band.most))
    subjects = (PlanSubject(spec, gpu, backend, band) for band in bands)
    return [each for each in subjects if len(each.candidates()) > 1]


def winners_for(spec: LinearSpec, gpu: Gpu, backend: str) -> Winners:
    return stored_winners(PlanSubject(spec, gpu, backend, band) for band in BANDS)
