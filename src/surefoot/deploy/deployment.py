"""A model on a kind of GPU, and every kernel that it can need there."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from surefoot import checks
from surefoot.attention.candidates import backends_for, default_tiles, variants_of
from surefoot.attention.spec import FP8, AttentionSpec
from surefoot.attention.variants import merge_variant
from surefoot.deploy.model import Model
from surefoot.devices import GPUS, Gpu
from surefoot.errors import BundleError, InputError
from surefoot.runtime.backends import portable_obstacle
from surefoot.runtime.store import Store
from surefoot.runtime.variant import Variant
from surefoot.sampling.backends import vocab_obstacle
from surefoot.sampling.variants import sampling_variants

_DTYPES = {checks.dtype_name(dtype): dtype for dtype in (*checks.FLOATS, *FP8)}
_MOST_SPECS = 64


@dataclass(frozen=True)
class Deployment:
    """A bundle records these, so that a later release can tell what it lacks and rebuild it without the models."""

    family: str
    specs: tuple[AttentionSpec, ...]
    vocab: int
    gpu: Gpu

    def __post_init__(self) -> None:
        dtypes = (dtype for spec in self.specs for dtype in (spec.dtype, spec.cache_dtype))
        if obstacle := portable_obstacle(self.gpu, *dtypes) or vocab_obstacle(self.vocab):
            raise InputError(f"There are no kernels for this model on {self.gpu.name}: {obstacle}.")

    @classmethod
    def of(cls, model: Model, gpu: Gpu) -> "Deployment":
        return cls(model.family, tuple(model.layers), model.vocab, gpu)

    def variants(self) -> list[Variant]:
        """For every backend that can serve, so that no setting finds a gap; and for dense K/V, as in Transformers."""
        found: list[Variant] = []
        for paged in self.specs:
            for spec in forms_of(paged):
                for backend in backends_for(spec, self.gpu):
                    found += variants_of(spec, default_tiles(backend, spec, self.gpu), self.gpu)
            found.append(merge_variant(paged.head_dim, paged.dtype, self.gpu))
            for dtype in (torch.float32, paged.dtype):
                found += sampling_variants(self.vocab, dtype, self.gpu)
        return list(dict.fromkeys(found))

    def describe(self) -> str:
        return f"{self.family} on {self.gpu.name}: {'; '.join(map(describe_spec, self.specs))}; {self.vocab:,} tokens"

    def record(self) -> dict[str, Any]:
        specs = [record_spec(spec) for spec in self.specs]
        return {"family": self.family, "specs": specs, "vocab": self.vocab, "target": self.gpu.name}


def forms_of(paged: AttentionSpec) -> tuple[AttentionSpec, ...]:
    return paged, replace(paged, page_size=None), replace(paged, page_size=None, kv_dtype=None)


def deployments_in(store: Store) -> list[Deployment]:
    try:
        return [_from_record(**record) for record in store.deployments]
    except (InputError, KeyError, TypeError) as error:
        raise BundleError(
            f"{store.folder} was built for a model or a GPU that this release cannot read ({error!s:.200}). "
            "Its manifest is damaged, or from a later release."
        ) from None


def describe_spec(spec: AttentionSpec) -> str:
    facts = {
        f"{spec.q_heads}/{spec.kv_heads} heads of {spec.head_dim}": True,
        checks.dtype_name(spec.dtype): True,
        f"{checks.dtype_name(spec.kv_dtype)} cache": spec.cache_dtype != spec.dtype,
        f"pages of {spec.page_size}": spec.page_size,
        f"window {spec.window}": spec.window,
        f"softcap {spec.softcap}": spec.softcap,
        "sinks": spec.sinks,
        "batch-invariant": spec.batch_invariant,
    }
    return ", ".join(fact for fact, holds in facts.items() if holds)


def record_spec(spec: AttentionSpec) -> dict[str, Any]:
    return asdict(spec) | {"dtype": checks.dtype_name(spec.dtype), "kv_dtype": checks.dtype_name(spec.cache_dtype)}


def _from_record(family: str, specs: list[Any], vocab: int, target: str) -> Deployment:
    checks.instance("family", family, str)
    checks.integer("the count of specs", len(specs), 1, _MOST_SPECS)
    typed = (spec | {name: _DTYPES[spec[name]] for name in ("dtype", "kv_dtype")} for spec in specs)
    if not GPUS[target].capability:
        raise KeyError(target)
    vocab = checks.integer("vocab", vocab, 1, 2**31 - 1)
    return Deployment(family, tuple(AttentionSpec(**spec) for spec in typed), vocab, GPUS[target])
