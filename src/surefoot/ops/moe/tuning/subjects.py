"""What is tuned for a spec: the tile for each band of token counts, on the backend that serves it."""

import torch

from surefoot.devices import Gpu
from surefoot.ops.linear.backends.tuned import BANDS, Winners
from surefoot.ops.linear.tuning.bands import BandSubject, stored_winners
from surefoot.ops.moe.backends import BACKENDS
from surefoot.ops.moe.backends.kernel_backend import KernelBackend
from surefoot.ops.moe.backends.plans import Load, Plan
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.ops.moe.tuning.probe import Probe, probe_for
from surefoot.tuning.subject import Subject

WITH_PLANS: dict[str, type[KernelBackend]] = {each.name: each for each in BACKENDS if issubclass(each, KernelBackend)}


class TileSubject(BandSubject[ExpertsSpec]):
    @property
    def kind(self) -> type[KernelBackend]:
        return WITH_PLANS[self.backend]

    @property
    def title(self) -> str:
        return f"{self.backend} experts"

    @property
    def bucket(self) -> str:
        spec, projection = self.spec, self.spec.projections[0]
        shape = f"{spec.top_k} of {spec.experts}, {projection.n} x {projection.k} and {spec.hidden} x {spec.width}"
        return f"{shape}, {projection.describe_format()}, {self.band.describe()}"

    def plans(self) -> list[Plan]:
        spec = self.spec
        return self.kind.plans(spec, self.gpu, Load(self.band.most, spec.top_k, spec.experts, spec.experts))

    def probe(self, device: torch.device) -> Probe:
        return probe_for(self.spec, device)


def subjects_for(spec: ExpertsSpec, gpu: Gpu, backend: str) -> list[Subject]:
    """The bands in which that backend has a choice."""
    subjects = (TileSubject(spec, gpu, backend, band) for band in BANDS if backend in WITH_PLANS)
    return [each for each in subjects if len(each.candidates()) > 1]


def winners_for(spec: ExpertsSpec, gpu: Gpu, backend: str) -> Winners:
    return stored_winners(TileSubject(spec, gpu, backend, band) for band in BANDS)
