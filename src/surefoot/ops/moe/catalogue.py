"""The specs whose kernels serve all the usual models. No kernel depends on a size, so one shape stands for all."""

from collections.abc import Iterator

from surefoot.ops.linear import catalogue as linear
from surefoot.ops.moe.spec import ExpertsSpec


def catalogue() -> Iterator[ExpertsSpec]:
    for projection in linear.catalogue():
        format = {name: value for name, value in vars(projection).items() if name not in ("n", "k")}
        yield ExpertsSpec(experts=128, top_k=8, hidden=2048, width=768, **format)
