"""Experts as the commands see them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from surefoot.devices import Gpu
from surefoot.errors import InputError
from surefoot.ops.base import Buffer, Operator
from surefoot.ops.benchmark import Suite
from surefoot.ops.limits import Limits
from surefoot.ops.linear.operator import spec_fields
from surefoot.ops.model import ExpertsLayer, Model
from surefoot.ops.moe.backends import BACKENDS
from surefoot.ops.moe.backends.workspace import lay_out
from surefoot.ops.moe.catalogue import catalogue
from surefoot.ops.moe.self_test import SampleLayer, check_experts, small
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.ops.moe.tuning.subjects import subjects_for
from surefoot.tuning.subject import Subject


class MixtureOfExperts(Operator[ExpertsSpec, SampleLayer]):
    name = "moe"
    server_name = "experts"
    spec_type = ExpertsSpec
    backends = BACKENDS
    is_optional = shares_workspace = True

    def specs_for(self, model: Model) -> Mapping[ExpertsSpec, int]:
        found = ((_spec_of(layer, model), count) for layer, count in model.experts.items())
        specs = Counter({spec: count for spec, count in found if isinstance(spec, ExpertsSpec)})
        return self._with_other_readings(specs, model)

    def left_out(self, model: Model) -> Sequence[str]:
        reasons = (_spec_of(layer, model) for layer in model.experts)
        return *model.unread_experts, *dict.fromkeys(f"the experts ({r})" for r in reasons if isinstance(r, str))

    def describe(self, spec: ExpertsSpec) -> str:
        return spec.projections[0].describe_format()

    def stand_in(self, spec: ExpertsSpec) -> ExpertsSpec:
        return small(spec)

    def catalogue(self, gpu: Gpu) -> Iterable[ExpertsSpec]:
        return catalogue()

    def memory(self, spec: ExpertsSpec, limits: Limits, gpu: Gpu) -> Sequence[Buffer]:
        layout = lay_out(spec, limits.max_tokens)
        return (
            Buffer("routing", "each token's experts, and each expert's tokens", layout.x_scales),
            Buffer("activations", "activations, and quantised inputs", layout.results - layout.x_scales),
            Buffer("results", "the result of each of a token's experts", layout.size - layout.results),
        )

    def build(self, spec: ExpertsSpec, limits: Limits, device: torch.device) -> SampleLayer:
        """The limits change no kernel, and no ceiling binds the workspace."""
        return SampleLayer(spec, device)

    def self_test(self, server: SampleLayer) -> str | None:
        return check_experts(server)

    def subjects(self, spec: ExpertsSpec, gpu: Gpu) -> Sequence[Subject]:
        return subjects_for(spec, gpu, BACKENDS.default_for(spec, gpu))

    def benchmarks(self) -> Sequence[Suite]:
        from surefoot.ops.moe.bench.suites import SUITES

        return SUITES


def _spec_of(layer: ExpertsLayer, model: Model) -> ExpertsSpec | str:
    """Or why there is none."""
    fields: dict[str, Any] = layer._asdict()
    format = spec_fields(fields.pop("format"), layer.hidden, model)
    try:
        return ExpertsSpec(**fields, **format)
    except InputError as error:
        return str(error).partition(". ")[0].rstrip(".")


OPERATOR = MixtureOfExperts()
