"""Attention as the commands see it."""

import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch

from surefoot import checks
from surefoot.devices import Gpu
from surefoot.errors import InputError
from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.attention.backends import BACKENDS
from surefoot.ops.attention.backends.tiles import head_blocks
from surefoot.ops.attention.backends.workspace import ceiling_of, lay_out, workspace_bytes
from surefoot.ops.attention.catalogue import catalogue
from surefoot.ops.attention.self_test import REQUESTS, check_attention
from surefoot.ops.attention.spec import (
    MAX_HEAD_DIM,
    MAX_QK_DIM,
    AttentionSpec,
    are_head_sizes,
    describe_heads,
    head_sizes,
)
from surefoot.ops.attention.tuning.subjects import subjects_for
from surefoot.ops.base import Buffer, Operator
from surefoot.ops.benchmark import Suite
from surefoot.ops.limits import Limits
from surefoot.ops.model import AttentionLayer, Model
from surefoot.tuning.subject import Subject


class Attention(Operator[AttentionSpec, PagedAttention]):
    name = server_name = "attention"
    spec_type = AttentionSpec
    backends = BACKENDS

    def specs_for(self, model: Model) -> Mapping[AttentionSpec, int]:
        specs: Counter[AttentionSpec] = Counter()
        for layer, count in model.attention.items():
            specs[_spec_of(layer, model, page_size=model.page_size, kv_dtype=model.kv_dtype)] += count
        for (layer, count), causal in product(model.prefill.items(), (True, False)):
            specs[_spec_of(layer, model, page_size=None, causal=causal)] += count
        if model.tower:
            specs[_spec_of(model.tower, model, page_size=None, causal=False)] += 1
        return self._with_other_readings(specs, model)

    def describe(self, spec: AttentionSpec) -> str:
        facts = {
            describe_heads(spec): True,
            checks.dtype_name(spec.dtype): True,
            f"{checks.dtype_name(spec.kv_dtype)} cache": spec.cache_dtype != spec.dtype,
            f"pages of {spec.page_size}" if spec.page_size else "dense": True,
            "not causal": not spec.causal,
            f"window {spec.window}": spec.window,
            f"softcap {spec.softcap}": spec.softcap,
            "sinks": spec.sinks,
            "ALiBi": spec.alibi,
            "batch-invariant": spec.batch_invariant,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)

    def record(self, spec: AttentionSpec) -> dict[str, Any]:
        return super().record(replace(spec, kv_dtype=spec.cache_dtype, **head_sizes(spec.head_dim, spec.value_dim)))

    def stand_in(self, spec: AttentionSpec) -> AttentionSpec:
        """The mask is a run-time argument, and the self-test's is causal."""
        return replace(spec, causal=True)

    def forms(self, spec: AttentionSpec) -> Sequence[AttentionSpec]:
        """Also dense K/V, as under Transformers. That decompresses a latent, so it never passes one."""
        if spec.kv_heads == 1 and head_blocks(spec).is_latent:
            return (spec,)
        return spec, replace(spec, page_size=None), replace(spec, page_size=None, kv_dtype=None)

    def catalogue(self, gpu: Gpu) -> Iterable[AttentionSpec]:
        return catalogue()

    def memory(self, spec: AttentionSpec, limits: Limits, gpu: Gpu) -> Sequence[Buffer]:
        regions = lay_out(spec, limits, gpu, ceiling_of(limits)).regions()
        partial = regions.pop("partial_out") + regions.pop("partial_sums")
        return (
            Buffer("partial_results", "partial results of split tiles", partial),
            Buffer("plan", "the plan", sum(regions.values())),
        )

    def build(self, spec: AttentionSpec, limits: Limits, device: torch.device) -> PagedAttention:
        """Within the server's limits, or the self-test's if those are larger. The ceiling binds only the server's."""
        workspace_bytes(spec, limits, device=device)
        news, totals = zip(*REQUESTS, strict=True)
        least = {"max_requests": len(news), "max_tokens": sum(news), "max_context": max(totals)}
        roomy = Limits(**{name: max(value, getattr(limits, name)) for name, value in least.items()})
        if roomy != limits:
            roomy = replace(roomy, max_workspace_bytes=sys.maxsize)
        return PagedAttention(spec, roomy, device=device)

    def self_test(self, server: PagedAttention) -> str | None:
        return check_attention(server)

    def subjects(self, spec: AttentionSpec, gpu: Gpu) -> Sequence[Subject]:
        return subjects_for(spec, gpu)

    def benchmarks(self) -> Sequence[Suite]:
        from surefoot.ops.attention.bench.suites import SUITES

        return SUITES


def _spec_of(layer: AttentionLayer, model: Model, **options: Any) -> AttentionSpec:
    head_dim, v_dim = layer.head_dim, layer.value_dim
    if not are_head_sizes(head_dim, v_dim):
        sizes, most = f"head_dim is {head_dim}", f"{MAX_HEAD_DIM}"
        if v_dim != head_dim:
            sizes, most = f"heads have {head_dim} columns in K and {v_dim} in V", f"{MAX_QK_DIM} and {MAX_HEAD_DIM}"
        raise InputError(
            f"its {sizes}, and the kernels take multiples of 8 up to {most}. Serve it with another attention backend."
        )
    shape = layer._asdict() | head_sizes(head_dim, v_dim)
    return AttentionSpec(**shape, **options, dtype=model.dtype, batch_invariant=model.batch_invariant)


OPERATOR = Attention()
