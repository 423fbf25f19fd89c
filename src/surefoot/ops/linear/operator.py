"""Linear layers as the commands see them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from surefoot.devices import Gpu
from surefoot.ops.base import Buffer, Operator
from surefoot.ops.benchmark import Suite
from surefoot.ops.limits import Limits
from surefoot.ops.linear.backends import BACKENDS
from surefoot.ops.linear.backends.workspace import lay_out
from surefoot.ops.linear.catalogue import catalogue
from surefoot.ops.linear.kernels.arguments import INT4, PACKED_COLUMNS
from surefoot.ops.linear.packing import int4_packing
from surefoot.ops.linear.self_test import K, N, SampleLayer, check_linear, suitable_k
from surefoot.ops.linear.spec import E4M3, K_MULTIPLE, MAX_SIZE, LinearSpec
from surefoot.ops.linear.tuning.subjects import subjects_for
from surefoot.ops.model import Format, FourBitWeights, LinearLayer, Model
from surefoot.tuning.subject import Subject


class LinearLayers(Operator[LinearSpec, SampleLayer]):
    name = server_name = "linear"
    spec_type = LinearSpec
    backends = BACKENDS
    is_optional = shares_workspace = True

    def specs_for(self, model: Model) -> Mapping[LinearSpec, int]:
        specs: Counter[LinearSpec] = Counter()
        for layer in filter(_fits, model.linear):
            specs[_spec_of(layer, model)] += model.linear[layer]
        return self._with_other_readings(specs, model)

    def left_out(self, model: Model) -> Sequence[str]:
        misfits = ", ".join(dict.fromkeys(f"{each.n:,} x {each.k:,}" for each in model.linear if not _fits(each)))
        groups = " and of a group of scales" * any(each.cuts_a_group for each in model.linear)
        limit = f"k must be a multiple of {K_MULTIPLE}{groups}, and n and k at most {MAX_SIZE:,}"
        return *model.unread_linear, *[f"the layers of {misfits} ({limit})"] * bool(misfits)

    def describe(self, spec: LinearSpec) -> str:
        return spec.describe_format()

    def stand_in(self, spec: LinearSpec) -> LinearSpec:
        return replace(spec, n=N, k=suitable_k(K, spec.packing))

    def catalogue(self, gpu: Gpu) -> Iterable[LinearSpec]:
        return catalogue()

    def memory(self, spec: LinearSpec, limits: Limits, gpu: Gpu) -> Sequence[Buffer]:
        layout = lay_out(spec, limits.max_tokens)
        return (
            Buffer("partial_results", "partial results of split sums", layout.staging),
            Buffer("inputs", "aligned or quantised copies of the input", layout.size - layout.staging),
        )

    def build(self, spec: LinearSpec, limits: Limits, device: torch.device) -> SampleLayer:
        """The limits change no kernel, and no ceiling binds the workspace."""
        return SampleLayer(spec, device)

    def self_test(self, server: SampleLayer) -> str | None:
        return check_linear(server)

    def subjects(self, spec: LinearSpec, gpu: Gpu) -> Sequence[Subject]:
        return subjects_for(spec, gpu, BACKENDS.default_for(spec, gpu))

    def benchmarks(self) -> Sequence[Suite]:
        from surefoot.ops.linear.bench.suites import SUITES

        return SUITES


def spec_fields(format: Format, k: int, model: Model) -> dict[str, Any]:
    """All but the shape, as `Weight` and the layer settle them for rows of ``k``."""
    fields = {"dtype": model.dtype, "weight_dtype": model.dtype, "batch_invariant": model.batch_invariant}
    if not isinstance(format, FourBitWeights):
        return fields if format is None else fields | {"weight_dtype": E4M3, **format._asdict()}
    group = format.group if format.group and format.group < k else PACKED_COLUMNS
    has_wide_scales = model.dtype == torch.float32  # a server loads them in the model's dtype
    packing = int4_packing(group, has_wide_scales).name if format.codes == INT4 else format.codes
    return fields | {"weight_dtype": torch.uint8, "packing": packing}


def _fits(layer: LinearLayer) -> bool:
    return not layer.k % K_MULTIPLE and not layer.cuts_a_group and max(layer.n, layer.k) <= MAX_SIZE


def _spec_of(layer: LinearLayer, model: Model) -> LinearSpec:
    return LinearSpec(n=layer.n, k=layer.k, **spec_fields(layer.format, layer.k, model))


OPERATOR = LinearLayers()
