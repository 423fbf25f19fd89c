"""One layer's call on a backend with kernels."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from surefoot.ops.linear.backends import cublas
from surefoot.ops.linear.backends.base import Layer, QuantizedInput, TakesRounded, row_stride
from surefoot.ops.linear.backends.plans import Plan
from surefoot.ops.linear.backends.tuned import describe_plans
from surefoot.ops.linear.backends.variants import rounds_inputs
from surefoot.ops.linear.backends.workspace import STAGED_TOKENS, Layout, lay_out
from surefoot.ops.linear.kernels.arguments import Schedule, Sizes
from surefoot.runtime.loader import Launcher
from surefoot.runtime.variant import Grid, address_of

if TYPE_CHECKING:
    from surefoot.ops.linear.backends.kernel_backend import KernelBackend

Rows = tuple[int, int]  # an address and a row stride


class Launch(NamedTuple):
    """A plan for an exact number of tokens, ready to go."""

    plan: Plan
    launcher: Launcher
    grids: tuple[Grid, ...]
    sizes: Sizes
    schedule: Schedule
    layout: Layout  # of the workspace


class Kernels(TakesRounded):
    """All that does not depend on x or out is worked out here, once."""

    def __init__(self, backend: "KernelBackend", layer: Layer) -> None:
        spec, (weight, bias, input_scale, _) = backend.spec, layer
        values, channel_scales, block_scales = weight.as_kernels_read()
        self._backend, self._layer, self._rounds = backend, layer, rounds_inputs(spec, backend.gpu)
        self._row_unit, self._n = 16 // spec.dtype.itemsize - 1, spec.n
        may_use_cublas = backend.uses_cublas(backend.max_tokens) and cublas.takes(layer)
        self._cublas = cublas.Cublas(layer) if may_use_cublas else None
        self._by_group, self._static_scale = spec.block_scales and input_scale is None, address_of(input_scale)
        self._last: tuple[Any, tuple[Any, ...]] = None, ()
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

    def quantized_input(self, tokens: int) -> QuantizedInput | None:
        if not self._rounds:
            return None
        layout = self._backend.launch_for(tokens, self._backend.spec.has_aligned_results, True).layout
        workspace = self._workspace(layout)
        return QuantizedInput(workspace, self._quantized(workspace.data_ptr(), layout))

    def from_rounded(self, room: QuantizedInput, out: torch.Tensor) -> None:
        base, stride = out.data_ptr(), row_stride(out)
        launch = self._backend.launch_for(len(out), not (base & 15 or (stride | self._n) & self._row_unit), True)
        self.launch(launch, (0, 0), (base, stride), room.workspace)

    def launch(self, launch: Launch, x: Rows, out: Rows, workspace: torch.Tensor | None = None) -> None:
        """A server's buffers seldom move, so the last call's arguments are kept."""
        _, launcher, grids, sizes, schedule, layout = launch
        if workspace is None and (self._rounds or schedule.splits > 1):
            workspace = self._workspace(layout)
        start, (last, values) = address_of(workspace), self._last
        if last != (call := (launch, x, out, start)):
            quantized, partials = self._quantized(start, layout), start + layout.partials
            maps = self._maps(launch, x, quantized[0], out)
            values = *x, *quantized, *sizes, *out, partials, *schedule, *self._weight, *maps
            self._last = call, values
        launcher(grids, values)

    def describe(self) -> list[str]:
        backend = self._backend
        return describe_plans(self._describe, backend.max_tokens, backend.winners, backend.spec, backend.gpu)

    def _describe(self, tokens: int) -> str:
        if self._cublas and self._backend.uses_cublas(tokens):
            return "cuBLAS, through PyTorch"
        return self._backend.launch_for(tokens, self._backend.spec.has_aligned_results).plan.describe()

    def _maps(self, launch: Launch, x: Rows, codes: int, out: Rows) -> tuple[bytes, ...]:
        """What the backend's `gemm` takes after the portable one's arguments."""
        return ()

    def _workspace(self, layout: Layout) -> torch.Tensor:
        own = self._layer.workspace
        return torch.empty(layout.size, dtype=torch.uint8, device=self._backend.device) if own is None else own

    def _quantized(self, start: int, layout: Layout) -> tuple[int, int, int, int]:
        return start + layout.codes, start + layout.scales, layout.scales_stride * self._by_group, self._static_scale

    @torch.inference_mode()
    def _in_stages(self, x: torch.Tensor, out: torch.Tensor) -> None:
        """The kernels cannot read this x, so its rows pass through the workspace, a few at a time."""
        for rows, results in zip(x.split(STAGED_TOKENS), out.split(STAGED_TOKENS), strict=True):
            layout = lay_out(self._backend.spec, len(rows))
            staged = self._workspace(layout)[layout.staging :][: rows.nbytes]
            self(staged.view(x.dtype).view(rows.shape).copy_(rows), results)


def _suits_cublas(x: torch.Tensor, out: torch.Tensor) -> bool:
    """For other strides PyTorch might copy."""
    return x.is_contiguous() and out.is_contiguous()
