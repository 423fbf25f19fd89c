"""The small operators as the commands see them.

A config does not say which norms, activation and style of RoPE a model's code uses. The kernels are few and small, so a
spec's forms are all those of its kind.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from surefoot import checks
from surefoot.devices import Gpu
from surefoot.ops.base import Buffer, Operator
from surefoot.ops.elementwise.backends import BACKENDS
from surefoot.ops.elementwise.backends.variants import NORM_WIDTHS, unsupported_reason
from surefoot.ops.elementwise.catalogue import catalogue
from surefoot.ops.elementwise.kernels.arguments import PAIRWISE, SILU
from surefoot.ops.elementwise.self_test import Samples, check_samples
from surefoot.ops.elementwise.spec import INTERLEAVED_ROPE, NORM, ROPE, ElementwiseSpec
from surefoot.ops.limits import Limits
from surefoot.ops.model import Model


class SmallOperators(Operator[ElementwiseSpec, Samples]):
    name = server_name = "elementwise"
    spec_type = ElementwiseSpec
    backends = BACKENDS
    is_optional = True

    def specs_for(self, model: Model) -> Mapping[ElementwiseSpec, int]:
        specs: Counter[ElementwiseSpec] = Counter()
        for layer, count in model.attention.items():
            specs[ElementwiseSpec(operation=NORM, dtype=model.dtype, width=NORM_WIDTHS[0])] += count
            specs[ElementwiseSpec(operation=SILU, dtype=model.dtype)] += count
            width, kv_dtype = (model.latent.rope_dim, None) if model.latent else (layer.head_dim, model.kv_dtype)
            rope = ElementwiseSpec(operation=ROPE, dtype=model.dtype, width=width, kv_dtype=kv_dtype)
            if not unsupported_reason(rope):
                specs[rope] += count
        return self._with_other_readings(specs, model)

    def forms(self, spec: ElementwiseSpec) -> Sequence[ElementwiseSpec]:
        if spec.operation == NORM:
            return [replace(spec, width=width) for width in NORM_WIDTHS]
        if spec.operation in PAIRWISE:
            return [replace(spec, operation=operation) for operation in PAIRWISE]
        caches = dict.fromkeys((spec.kv_dtype, None))  # a RoPE may leave the cache to attention
        return [replace(spec, operation=style, kv_dtype=each) for each in caches for style in (ROPE, INTERLEAVED_ROPE)]

    def stand_in(self, spec: ElementwiseSpec) -> ElementwiseSpec:
        return self.forms(spec)[0]

    def describe(self, spec: ElementwiseSpec) -> str:
        """With its forms."""
        dtype = checks.dtype_name(spec.dtype)
        if spec.operation == NORM:
            return f"{dtype} norms"
        if spec.operation in PAIRWISE:
            return f"{dtype} activations"
        cache = f" with a {checks.dtype_name(spec.kv_dtype)} cache" if spec.kv_dtype else ""
        return f"{dtype} RoPE on heads of {spec.width}{cache}"

    def catalogue(self, gpu: Gpu) -> Iterable[ElementwiseSpec]:
        return catalogue()

    def memory(self, spec: ElementwiseSpec, limits: Limits, gpu: Gpu) -> Sequence[Buffer]:
        return ()

    def build(self, spec: ElementwiseSpec, limits: Limits, device: torch.device) -> Samples:
        return Samples(self.forms(spec), device)

    def self_test(self, server: Samples) -> str | None:
        return check_samples(server)


OPERATOR = SmallOperators()
