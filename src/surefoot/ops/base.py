"""What an operator provides, so that bundles, `doctor`, `workspace`, tuning and the benchmark need not know it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch

from surefoot import checks
from surefoot.devices import Gpu
from surefoot.ops.benchmark import Suite
from surefoot.ops.limits import Limits
from surefoot.ops.model import Model
from surefoot.runtime.backends import Backends
from surefoot.runtime.variant import Variant
from surefoot.tuning.subject import Subject

_DTYPES = {checks.dtype_name(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Server(Protocol):
    """The object that a server builds for a spec, such as a `PagedAttention`."""

    backend: str

    def explain(self) -> str: ...


class Buffer(NamedTuple):
    """A part of a server's GPU memory."""

    key: str  # in JSON
    purpose: str
    bytes: int


Spec = TypeVar("Spec")
Served = TypeVar("Served", bound=Server)


class Operator(ABC, Generic[Spec, Served]):
    """``<name>/operator.py`` holds one, as ``OPERATOR``.

    A *spec* is a frozen dataclass of numbers, switches, names and torch dtypes, which it checks. With the GPU, it
    decides the kernels.
    """

    name: ClassVar[str]  # its folder's, and its key in a bundle's manifest
    server_name: ClassVar[str]  # what `surefoot workspace` calls its memory
    spec_type: ClassVar[type]
    backends: ClassVar[Backends[Any]]
    #: ``--attention-backend CUSTOM`` does not call it, so a model can be served without its kernels, memory or tuning.
    is_optional: ClassVar[bool] = False
    #: Its specs use one workspace between them, as large as the largest needs.
    shares_workspace: ClassVar[bool] = False

    @abstractmethod
    def specs_for(self, model: Model) -> Mapping[Spec, int]:
        """Those that the model needs, each with its number of layers. An InputError if it cannot be served."""

    def _with_other_readings(self, specs: Counter[Spec], model: Model) -> Counter[Spec]:
        """Adds the specs of the other ways in which the model may be run."""
        for other in model.also:
            specs |= Counter(self.specs_for(other))
        return specs

    @abstractmethod
    def describe(self, spec: Spec) -> str: ...

    @abstractmethod
    def memory(self, spec: Spec, limits: Limits, gpu: Gpu) -> Sequence[Buffer]:
        """All that its server takes."""

    @abstractmethod
    def build(self, spec: Spec, limits: Limits, device: torch.device) -> Served:
        """As a server would, and large enough for `self_test`."""

    @abstractmethod
    def self_test(self, server: Served) -> str | None:
        """A short check of every call against float64. Returns what went wrong."""

    def record(self, spec: Spec) -> dict[str, Any]:
        """As JSON, with dtypes by name."""
        fields = vars(spec).items()
        return {name: checks.dtype_name(value) if isinstance(value, torch.dtype) else value for name, value in fields}

    def from_record(self, record: Mapping[str, Any]) -> Spec:
        """A spec checks its own fields, so junk is an InputError or a TypeError."""
        fields = {
            name: _DTYPES.get(value, value) if isinstance(value, str) else value for name, value in record.items()
        }
        spec: Spec = self.spec_type(**fields)
        return spec

    def left_out(self, model: Model) -> Sequence[str]:
        """The parts of the model that `specs_for` passes over, each as a phrase with the reason."""
        return ()

    def stand_in(self, spec: Spec) -> Spec:
        """A spec with the same kernels, which reports name and `doctor` tries in the place of all that share it."""
        return spec

    def forms(self, spec: Spec) -> Sequence[Spec]:
        """The spec, and the others that a model which has it may turn out to call with."""
        return (spec,)

    def variants(self, spec: Spec, gpu: Gpu) -> list[Variant]:
        """What a model's bundle holds: every form on every backend that can serve, so that no setting finds a gap."""
        served = ((form, backend) for form in self.forms(spec) for backend in self.backends.supporting(form, gpu))
        return list(dict.fromkeys(variant for form, backend in served for variant in backend.variants(form, gpu)))

    def default_variants(self, spec: Spec, gpu: Gpu, backend: str = "auto") -> list[Variant]:
        """Every form's, on just one backend: the one of that name if it can serve, else the fastest."""
        variants: list[Variant] = []
        for form in self.forms(spec):
            able = self.backends.supporting(form, gpu)
            variants += next((each for each in able if each.name == backend), able[0]).variants(form, gpu)
        return list(dict.fromkeys(variants))

    def catalogue(self, gpu: Gpu) -> Iterable[Spec]:
        """Specs whose kernels, between them, serve all the usual models. `bundle build --all` builds these."""
        return ()

    def subjects(self, spec: Spec, gpu: Gpu) -> Sequence[Subject]:
        """What there is to tune, in the order of tuning."""
        return ()

    def benchmarks(self) -> Sequence[Suite]:
        return ()
