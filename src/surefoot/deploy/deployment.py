"""What a server asks of the operators on a kind of GPU, and every kernel that it can need there."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from surefoot.devices import Gpu
from surefoot.errors import InputError
from surefoot.ops import operator_of, operators
from surefoot.ops.base import Operator
from surefoot.ops.model import Model
from surefoot.runtime.backends import why_only_fallbacks
from surefoot.runtime.variant import Variant

MOST_SPECS = 1024
_RECORDED = "a recorded run"


@dataclass(frozen=True)
class Deployment:
    """A bundle records these, so that a later release can tell what it lacks and rebuild it without the models."""

    family: str
    specs: tuple[Hashable, ...]  # of any operators
    gpu: Gpu
    is_catalogue: bool = False  # then the specs are this release's, and are not recorded
    towers: tuple[Hashable, ...] = field(default=(), compare=False)  # those of the specs that only images need

    def __post_init__(self) -> None:
        if len(self.specs) > MOST_SPECS and not self.is_catalogue:
            raise InputError(f"There are {len(self.specs):,} specs in {self.family}; the limit is {MOST_SPECS:,}.")
        for operator, spec in self:
            if reason := why_only_fallbacks(operator.backends.fits(spec, self.gpu)):
                raise InputError(f"There are no kernels for this model on {self.gpu.name}: {reason}.")

    @classmethod
    def of(cls, model: Model, gpu: Gpu) -> "Deployment":
        return cls(model.family, tuple(layers_of(model)), gpu, towers=towers_of(model))

    @classmethod
    def recorded(cls, specs: Iterable[Hashable], gpu: Gpu) -> "Deployment":
        return cls(_RECORDED, tuple(specs), gpu)

    @classmethod
    def catalogue(cls, gpu: Gpu) -> "Deployment":
        """All the usual models."""
        return cls("all", tuple(spec for operator in operators() for spec in operator.catalogue(gpu)), gpu, True)

    def on(self, gpu: Gpu) -> "Deployment":
        return self.catalogue(gpu) if self.is_catalogue else replace(self, gpu=gpu)

    def required(self) -> "Deployment":
        """Without a vision tower and the optional operators, unless a real run is known to call them."""
        specs = (spec for operator, spec in self if self.family == _RECORDED or not operator.is_optional)
        return replace(self, specs=tuple(spec for spec in specs if spec not in self.towers))

    def __iter__(self) -> Iterator[tuple[Operator[Any, Any], Any]]:
        return ((operator_of(spec), spec) for spec in self.specs)

    def variants(self) -> list[Variant]:
        """What a bundle holds for it. To stay small, a catalogue has only each spec's fastest backend."""
        if self.is_catalogue:
            return list(dict.fromkeys(each for op, spec in self for each in op.default_variants(spec, self.gpu)))
        return list(dict.fromkeys(variant for operator, spec in self for variant in operator.variants(spec, self.gpu)))

    def needed(self) -> list[Variant]:
        """What serving can load, under the settings that name backends."""
        return list(
            dict.fromkeys(
                variant
                for operator, spec in self
                for variant in operator.default_variants(spec, self.gpu, operator.backends.named_by_setting())
            )
        )

    def describe(self) -> str:
        if self.is_catalogue:
            return f"all the usual models on {self.gpu.name}"
        specs = "; ".join(operator_of(spec).describe(spec) for spec in stand_ins(self.specs))
        return f"{self.family} on {self.gpu.name}: {specs}"


def stand_ins(specs: Iterable[Hashable]) -> list[Hashable]:
    return list(dict.fromkeys(operator_of(spec).stand_in(spec) for spec in specs))


def towers_of(model: Model) -> tuple[Hashable, ...]:
    """The specs of its vision tower: one for each dtype in which it may be run."""
    for_text = layers_of(model.without_tower())
    return tuple(spec for spec in layers_of(model) if spec not in for_text)


def layers_of(model: Model) -> dict[Hashable, int]:
    """Every operator's specs for the model, each with its number of layers."""
    return {spec: count for operator in operators() for spec, count in operator.specs_for(model).items()}
