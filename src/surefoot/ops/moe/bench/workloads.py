"""The shapes, formats and routings of the cases."""

import json
from importlib import resources
from typing import Any, NamedTuple

import torch

from surefoot.ops.linear.spec import E4M3
from surefoot.ops.moe.backends.plans import Load
from surefoot.ops.moe.spec import ExpertsSpec

_FORMATS: dict[str, dict[str, Any]] = {
    "bf16": {"weight_dtype": torch.bfloat16},
    "block": {"weight_dtype": E4M3, "block_scales": True, "fp8_inputs": True},
    "nvfp4": {"weight_dtype": torch.uint8, "packing": "nvfp4"},
    "mxfp4": {"weight_dtype": torch.uint8, "packing": "mxfp4"},
}


class ExpertsWorkload(NamedTuple):
    name: str
    group: str
    spec: ExpertsSpec
    tokens: int
    favourites: int = 0  # experts that nearly every token chooses

    @property
    def bytes_moved(self) -> int:
        """The weights of the experts that are likely to be chosen, x and the result."""
        spec, few = self.spec, self.favourites
        chosen = few + Load(self.tokens, spec.top_k - few, spec.experts - few, spec.experts - few).likely_experts
        return round(chosen * self._weights * spec.projections[0].bytes_per_weight) + 4 * self.tokens * spec.hidden

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.spec.top_k * self._weights

    @property
    def _weights(self) -> int:
        return 3 * self.spec.hidden * self.spec.width


def on_gpu() -> list[ExpertsWorkload]:
    listed = json.loads(resources.files(__package__).joinpath("workloads.json").read_text("utf-8"))
    return [
        _workload(name, format, shape, listed["shapes"][shape], tokens, cases.get("favourites", 0))
        for name, cases in listed["sets"].items()
        for format in _FORMATS
        for shape in cases.get(format, ())
        for tokens in cases["tokens"]
    ]


def on_cpu() -> list[ExpertsWorkload]:
    return [_workload("cpu-moe", format, "small", [8, 2, 256, 128], 16) for format in _FORMATS]


def _workload(
    name: str, format: str, shape: str, sizes: list[int], tokens: int, favourites: int = 0
) -> ExpertsWorkload:
    experts, top_k, hidden, width = sizes
    spec = ExpertsSpec(experts=experts, top_k=top_k, hidden=hidden, width=width, **_FORMATS[format])
    return ExpertsWorkload(f"{name}-{format}-{shape}-{tokens}", f"{name}-{format}", spec, tokens, favourites)
