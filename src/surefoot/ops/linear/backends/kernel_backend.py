"""What the two backends with kernels share: a plan for each number of tokens, and its chain of kernels."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch

from surefoot.devices import Gpu, gpu_of
from surefoot.ops.linear.backends import cublas
from surefoot.ops.linear.backends.base import Layer, LinearBackend, Multiply
from surefoot.ops.linear.backends.kernel_call import Kernels, Launch
from surefoot.ops.linear.backends.plans import Plan, Tile
from surefoot.ops.linear.backends.tuned import Winners, fastest
from surefoot.ops.linear.backends.variants import (
    COMBINE_SHAPES,
    combine_shape,
    combine_variant,
    quantize_grid,
    quantize_variant,
    quantize_width,
    rounds_inputs,
)
from surefoot.ops.linear.backends.workspace import lay_out
from surefoot.ops.linear.kernels.arguments import QUANTIZE_WIDTHS, Sizes
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.loader import Launcher, load
from surefoot.runtime.variant import Variant, ceil_div


class KernelBackend(LinearBackend):
    @classmethod
    @abstractmethod
    def tiles(cls, spec: LinearSpec, gpu: Gpu) -> Sequence[Tile]:
        """They depend on neither n nor k."""

    @classmethod
    @abstractmethod
    def gemm_variant(cls, spec: LinearSpec, tile: Any, gpu: Gpu) -> Variant: ...

    @classmethod
    @abstractmethod
    def plans(cls, spec: LinearSpec, gpu: Gpu, tokens: int, aligned: bool = True) -> list[Plan]:
        """Tuning's candidates, fastest first by estimate. ``aligned``: whether the result's rows are, to 16 bytes."""

    @classmethod
    def may_use_cublas(cls, spec: LinearSpec, gpu: Gpu, tokens: int) -> bool:
        """It does if the tensors suit it too."""
        return gpu.is_real and cublas.serves(spec) and tokens > cublas.FASTER_ABOVE

    @classmethod
    def chain(
        cls, spec: LinearSpec, tile: Tile, combining: tuple[int, int] | None, gpu: Gpu, is_rounded: bool = False
    ) -> tuple[Variant, ...]:
        rounds_first = rounds_inputs(spec, gpu) and not tile.quantizes and not is_rounded
        before = [quantize_variant(spec, gpu, quantize_width(spec))] * rounds_first
        after = [combine_variant(spec, gpu, combining)] if combining else []
        return *before, cls.gemm_variant(spec, tile, gpu), *after

    @classmethod
    def variants(cls, spec: LinearSpec, gpu: Gpu) -> list[Variant]:
        widths = QUANTIZE_WIDTHS if rounds_inputs(spec, gpu) else ()
        products = [cls.gemm_variant(spec, tile, gpu) for tile in cls.tiles(spec, gpu)]
        combines = (combine_variant(spec, gpu, shape) for shape in COMBINE_SHAPES)
        return [*(quantize_variant(spec, gpu, width) for width in widths), *products, *combines]

    def __init__(self, spec: LinearSpec, max_tokens: int, device: torch.device, winners: Winners | None = None) -> None:
        super().__init__(spec, max_tokens, device)
        self.gpu, self.winners = gpu_of(device), winners or {}
        kinds = list(product(self.tiles(spec, self.gpu), (None, *COMBINE_SHAPES), (False, True)))
        chains = (self.chain(spec, tile, shape, self.gpu, is_rounded) for tile, shape, is_rounded in kinds)
        self._launchers = dict(zip(kinds, _launchers(device, *chains), strict=True))
        self.launch_for = functools.cache(self._planned_launch)
        self.uses_cublas = functools.cache(functools.partial(self.may_use_cublas, spec, self.gpu))

    def bind(self, layer: Layer) -> Multiply:
        return Kernels(self, layer)

    def launch_of(self, plan: Plan, tokens: int, is_rounded: bool = False) -> Launch:
        spec, schedule = self.spec, plan.schedule(self.spec, tokens)
        items = schedule.token_tiles * schedule.row_tiles * schedule.splits
        combining = combine_shape(tokens * spec.n, schedule.splits)
        launcher, cluster = self._launchers[plan.tile, combining, is_rounded], plan.tile.cluster
        grids = {
            "quantize": quantize_grid(spec, tokens, quantize_width(spec)),
            "gemm": (min(items, plan.programs // cluster) if plan.programs else items, cluster),
            "combine": (tokens, ceil_div(spec.n, combining[0]) if combining else 0),
        }
        in_order = tuple(grids[variant.function] for variant in launcher.variants)
        return Launch(plan, launcher, in_order, Sizes(tokens, spec.n, spec.k), schedule, lay_out(spec, tokens))

    def _planned_launch(self, tokens: int, aligned: bool, is_rounded: bool = False) -> Launch:
        plans = self.plans(self.spec, self.gpu, tokens, aligned)
        plans = [plan for plan in plans if not (is_rounded and plan.tile.quantizes)]
        return self.launch_of(fastest(plans, tokens, self.winners), tokens, is_rounded)


@functools.cache
def _launchers(device: torch.device, *chains: Sequence[Variant]) -> list[Launcher]:
    """Layers of every shape share them."""
    return load(device, *chains)
