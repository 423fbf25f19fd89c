"""What the two backends with kernels share: a plan for each number of tokens, and the launch of its chain."""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch

from surefoot.devices import Gpu, gpu_of
from surefoot.ops.linear.backends import cublas
from surefoot.ops.linear.backends.base import Layer, LinearBackend, Multiply, row_stride
from surefoot.ops.linear.backends.plans import Plan, Tile
from surefoot.ops.linear.backends.tuned import Winners, fastest
from surefoot.ops.linear.backends.variants import (
    combine_variant,
    quantize_grid,
    quantize_variant,
    quantize_width,
    rounds_inputs,
)
from surefoot.ops.linear.backends.workspace import STAGED_TOKENS, lay_out
from surefoot.ops.linear.kernels.arguments import COMBINE_COLUMNS, QUANTIZE_WIDTHS, Schedule, Sizes
from surefoot.ops.linear.spec import LinearSpec
from surefoot.runtime.loader import Launcher, load
from surefoot.runtime.variant import Grid, Variant, address_of, ceil_div


class Launch(NamedTuple):
    """A plan for an exact number of tokens, ready to go."""

    plan: Plan
    launcher: Launcher
    grids: tuple[Grid, ...]
    sizes: Sizes
    schedule: Schedule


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
    @abstractmethod
    def prefers_cublas(cls, spec: LinearSpec, gpu: Gpu, tokens: int) -> bool: ...

    @classmethod
    def may_use_cublas(cls, spec: LinearSpec, gpu: Gpu, tokens: int) -> bool:
        """It does if the tensors suit it too."""
        return gpu.is_real and cublas.serves(spec) and cls.prefers_cublas(spec, gpu, tokens)

    @classmethod
    def chain(cls, spec: LinearSpec, tile: Tile, is_split: bool, gpu: Gpu) -> tuple[Variant, ...]:
        rounds_first = rounds_inputs(spec, gpu) and not tile.quantizes
        before = [quantize_variant(spec, gpu, quantize_width(spec))] * rounds_first
        return *before, cls.gemm_variant(spec, tile, gpu), *[combine_variant(spec, gpu)] * is_split

    @classmethod
    def variants(cls, spec: LinearSpec, gpu: Gpu) -> list[Variant]:
        widths = QUANTIZE_WIDTHS if rounds_inputs(spec, gpu) else ()
        products = [cls.gemm_variant(spec, tile, gpu) for tile in cls.tiles(spec, gpu)]
        return [*(quantize_variant(spec, gpu, width) for width in widths), *products, combine_variant(spec, gpu)]

    def __init__(self, spec: LinearSpec, max_tokens: int, device: torch.device, winners: Winners | None = None) -> None:
        super().__init__(spec, max_tokens, device)
        self.gpu, self.layout, self.winners = gpu_of(device), lay_out(spec, max_tokens), winners or {}
        kinds = [(tile, is_split) for tile in self.tiles(spec, self.gpu) for is_split in (False, True)]
        launchers = _launchers(device, *(self.chain(spec, *kind, self.gpu) for kind in kinds))
        self._launchers: Mapping[tuple[Tile, bool], Launcher] = dict(zip(kinds, launchers, strict=True))
        self.launch_for = functools.cache(self._planned_launch)
        self.uses_cublas = functools.cache(functools.partial(self.may_use_cublas, spec, self.gpu))

    def bind(self, layer: Layer) -> Multiply:
        return Kernels(self, layer)

    def launch_of(self, plan: Plan, tokens: int) -> Launch:
        spec, schedule = self.spec, plan.schedule(self.spec, tokens)
        items = schedule.token_tiles * schedule.row_tiles * schedule.splits
        launcher, cluster = self._launchers[plan.tile, schedule.splits > 1], plan.tile.cluster
        grids = {
            "quantize": quantize_grid(spec, tokens),
            "gemm": (min(items, plan.programs // cluster) if plan.programs else items, cluster),
            "combine": (tokens, ceil_div(spec.n, COMBINE_COLUMNS)),
        }
        in_order = tuple(grids[variant.function] for variant in launcher.variants)
        return Launch(plan, launcher, in_order, Sizes(tokens, spec.n, spec.k), schedule)

    def _planned_launch(self, tokens: int, aligned: bool) -> Launch:
        return self.launch_of(fastest(self.plans(self.spec, self.gpu, tokens, aligned), tokens, self.winners), tokens)


@functools.cache
def _launchers(device: torch.device, *chains: Sequence[Variant]) -> list[Launcher]:
    """Layers of every shape share them."""
    return load(device, *chains)


class Kernels:
    """One layer's call. All that does not depend on x or out is worked out here, once."""

    def __init__(self, backend: KernelBackend, layer: Layer) -> None:
        spec, layout = backend.spec, backend.layout
        (values, channel_scales, block_scales), bias, input_scale, workspace = layer
        self._backend, self._layer, start = backend, layer, workspace.data_ptr()
        self._row_unit, self._n = 16 // spec.dtype.itemsize - 1, spec.n
        may_use_cublas = backend.uses_cublas(backend.max_tokens) and cublas.takes(layer)
        self._cublas = cublas.Cublas(layer) if may_use_cublas else None
        group_stride = layout.scales_stride if spec.block_scales and input_scale is None else 0
        self._quantized = start + layout.codes, start + layout.scales, group_stride, address_of(input_scale)
        self._partials = start + layout.partials
        biases = (bias, None) if bias is None or bias.dtype == spec.dtype else (None, bias)
        self._weight = (
            *(values.data_ptr(), row_stride(values)),
            *(address_of(block_scales), *((0, 0) if block_scales is None else block_scales.stride())),
            *(address_of(channel_scales), 0 if channel_scales is None else channel_scales.stride(0)),
            *(*map(address_of, biases), 0 if bias is None else bias.stride(0)),
        )

    def __call__(self, x: torch.Tensor, out: torch.Tensor) -> None:
        tokens, (x_stride, column_stride), out_stride = x.shape[0], x.stride(), out.stride()[0]
        if tokens <= 1:
            if not tokens:
                return
            x_stride = out_stride = 0  # they may be anything
        x_base, out_base = x.data_ptr(), out.data_ptr()
        aligned = not (out_base & 15 or (out_stride | self._n) & self._row_unit)
        if column_stride != 1 or x_base & 15 or x_stride & self._row_unit:
            self._in_stages(x, out)
        elif aligned and self._cublas and self._backend.uses_cublas(tokens) and _suits_cublas(x, out):
            self._cublas(x, out)
        else:
            self.launch(self._backend.launch_for(tokens, aligned), (x_base, x_stride), (out_base, out_stride))

    def launch(self, launch: Launch, x: tuple[int, int], out: tuple[int, int]) -> None:
        """x and out are each an address and a row stride."""
        _, launcher, grids, sizes, schedule = launch
        maps = self._maps(launch, x, out)
        launcher(grids, (*x, *self._quantized, *sizes, *out, self._partials, *schedule, *self._weight, *maps))

    def describe(self) -> list[str]:
        """At powers of two. Between them the plan may differ."""
        backend, spec = self._backend, self._backend.spec
        counts = dict.fromkeys(min(1 << power, backend.max_tokens) for power in range(25))
        lines = []
        for how, run in groupby(counts, self._describe):
            first, *others = run
            span = f"{first:,} to {others[-1]:,} tokens" if others else f"{first:,} token{'s' * (first > 1)}"
            lines.append(f"at {span}: {how}")
        lines += (f"{band.describe()} are tuned: {found.evidence}" for band, found in backend.winners.items())
        if spec.fp8_inputs and not rounds_inputs(spec, backend.gpu):
            lines.append(f"x is not rounded, since {backend.gpu.name} cannot multiply e4m3")
        return lines

    def _describe(self, tokens: int) -> str:
        if self._cublas and self._backend.uses_cublas(tokens):
            return "cuBLAS, through PyTorch"
        return self._backend.launch_for(tokens, self._backend.spec.has_aligned_results).plan.describe()

    def _maps(self, launch: Launch, x: tuple[int, int], out: tuple[int, int]) -> tuple[bytes, ...]:
        """What the backend's `gemm` takes after the portable one's arguments."""
        return ()

    @torch.inference_mode()
    def _in_stages(self, x: torch.Tensor, out: torch.Tensor) -> None:
        """The kernels cannot read this x, so its rows pass through the workspace, a few at a time."""
        room = self._layer.workspace[self._backend.layout.staging :]
        for rows, results in zip(x.split(STAGED_TOKENS), out.split(STAGED_TOKENS), strict=True):
            self(room[: rows.nbytes].view(x.dtype).view(rows.shape).copy_(rows), results)


def _suits_cublas(x: torch.Tensor, out: torch.Tensor) -> bool:
    """For other strides PyTorch might copy."""
    return x.is_contiguous() and out.is_contiguous()
