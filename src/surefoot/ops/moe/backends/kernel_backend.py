"""What the two backends with kernels share: a plan for each number of tokens, and its two chains of kernels."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from surefoot.devices import Gpu, gpu_of
from surefoot.ops.linear.backends.tuned import Winners, fastest
from surefoot.ops.linear.backends.variants import quantize_grid, quantize_variant, quantize_width, rounds_inputs
from surefoot.ops.linear.kernels.arguments import QUANTIZE_WIDTHS
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.moe.backends.base import ExpertsBackend, Layer, Mix, RouterLogits, TopK
from surefoot.ops.moe.backends.kernel_call import Kernels, Launch, route_alone
from surefoot.ops.moe.backends.plans import Load, Plan, Tile
from surefoot.ops.moe.backends.variants import (
    PLAN_WIDTHS,
    ROUTE_WIDTHS,
    combine_variant,
    logits_variant,
    plan_variant,
    route_variant,
)
from surefoot.ops.moe.backends.workspace import lay_out, planners_for
from surefoot.ops.moe.kernels.arguments import COMBINE_COLUMNS, ROUNDED_COLUMNS, Schedule
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.runtime import loader
from surefoot.runtime.chain import Chain, Step
from surefoot.runtime.variant import Variant, ceil_div, fast_divisor


class KernelBackend(ExpertsBackend):
    @classmethod
    @abstractmethod
    def tiles(cls, spec: ExpertsSpec, gpu: Gpu) -> Sequence[Tile]:
        """They depend on none of the sizes."""

    @classmethod
    @abstractmethod
    def gemm_variant(cls, spec: ExpertsSpec, tile: Any, gpu: Gpu) -> Variant: ...

    @classmethod
    @abstractmethod
    def plans(cls, spec: ExpertsSpec, gpu: Gpu, load: Load) -> list[Plan]:
        """Tuning's candidates, with the default first."""

    @classmethod
    def variants(cls, spec: ExpertsSpec, gpu: Gpu) -> list[Variant]:
        projection, rounded = spec.projections[0], _rounded_type(spec, gpu)
        phases = (True, True, rounded), (True, False, None), (False, True, None)
        variants = [
            logits_variant(spec.dtype, gpu),
            *(route_variant(width, each, gpu) for each in (None, rounded) for width in ROUTE_WIDTHS),
            *(plan_variant(width, *phase, gpu) for width in PLAN_WIDTHS for phase in phases),
            *(quantize_variant(projection, gpu, width) for width in QUANTIZE_WIDTHS if rounded),
            *(cls.gemm_variant(spec, tile, gpu) for tile in cls.tiles(spec, gpu)),
            combine_variant(spec.dtype, gpu),
        ]
        return list(dict.fromkeys(variants))

    def __init__(
        self, spec: ExpertsSpec, max_tokens: int, device: torch.device, winners: Winners | None = None
    ) -> None:
        super().__init__(spec, max_tokens, device)
        self.gpu, self.winners = gpu_of(device), winners or {}
        loader.load(device, self.variants(spec, self.gpu))
        self.launch_for = functools.cache(self._planned_launch)

    @staticmethod
    def route(scored: RouterLogits, out: TopK) -> None:
        route_alone(scored, out)

    def bind(self, layer: Layer) -> Mix:
        return Kernels(self, layer)

    def launch_of(self, plan: Plan, load: Load, routes: bool) -> Launch:
        (first, second), spec, gpu = self.spec.projections, self.spec, self.gpu
        gemm, schedules = self.gemm_variant(spec, plan.tile, gpu), []
        for projection, divisor in ((first, spec.top_k), (second, 1)):
            rows, order = plan.rows(load, projection.n), (plan.most_tiles(load), plan.band(load))
            row_tiles, is_second = ceil_div(projection.n, rows), projection is second
            schedules.append(Schedule(rows, row_tiles, *order, is_second, *fast_divisor(divisor)[1:]))
        items = (each.most_tiles * each.row_tiles for each in schedules)
        up, down = (Step(gemm, min(count, plan.programs or count)) for count in items)
        combine = Step(combine_variant(spec.dtype, gpu), load.tokens * ceil_div(spec.hidden, COMBINE_COLUMNS))
        chains = (
            Chain(self.device, *self._preparations(plan, load, routes), up),
            Chain(self.device, *self._rounding(second, load.slots), down, combine),
        )
        return Launch(plan, load, chains, (schedules[0], schedules[1]), lay_out(spec, load.tokens))

    def _preparations(self, plan: Plan, load: Load, routes: bool) -> list[Step]:
        """With few tokens a launch takes longer than its work, so the last of them also rounds x."""
        gpu, projection, planners = self.gpu, self.spec.projections[0], planners_for(load.slots)
        rounded = _rounded_type(self.spec, gpu)
        slices = quantize_grid(projection, load.tokens, ROUNDED_COLUMNS)[0] if rounded else 0
        if routes and plan.is_lone(load):
            return [Step(route_variant(load.choices, rounded, gpu), load.tokens + slices)]
        routing = [Step(route_variant(load.choices, None, gpu), load.tokens)] * routes
        if planners == 1:
            return [*routing, Step(plan_variant(load.experts, True, True, rounded, gpu), 1 + slices)]
        count, place = (
            Step(plan_variant(load.experts, first, not first, None, gpu), planners) for first in (True, False)
        )
        return [*routing, count, place, *self._rounding(projection, load.tokens)]

    def _rounding(self, projection: LinearSpec, rows: int) -> list[Step]:
        width = quantize_width(projection)
        step = Step(quantize_variant(projection, self.gpu, width), quantize_grid(projection, rows, width)[0])
        return [step] * rounds_inputs(projection, self.gpu)

    def _planned_launch(self, tokens: int, choices: int, routes: bool) -> Launch:
        load = Load(tokens, self.spec.top_k, self.spec.experts, choices)
        return self.launch_of(fastest(self.plans(self.spec, self.gpu, load), tokens, self.winners), load, routes)


def _rounded_type(spec: ExpertsSpec, gpu: Gpu) -> torch.dtype | None:
    return spec.dtype if rounds_inputs(spec.projections[0], gpu) else None
