"""One layer's call on a backend with kernels."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from surefoot.devices import gpu_of
from surefoot.ops.linear.backends.base import is_aligned, row_stride
from surefoot.ops.linear.backends.tuned import describe_plans
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.moe.backends.base import Layer, Projection, RouterLogits, TopK
from surefoot.ops.moe.backends.plans import Load, Plan
from surefoot.ops.moe.backends.variants import route_variant
from surefoot.ops.moe.backends.workspace import Layout, planners_for, scales_stride
from surefoot.ops.moe.kernels import arguments as args
from surefoot.runtime.chain import Chain, Step
from surefoot.runtime.variant import address_of

if TYPE_CHECKING:
    from surefoot.ops.moe.backends.kernel_backend import KernelBackend

Named = dict[str, Sequence[Any]]

_KINDS = {torch.float16: args.FLOAT16, torch.bfloat16: args.BFLOAT16, torch.float32: args.FLOAT32}
_NO_ACTIVATION = args.Activation(args.IDENTITY, 0.0, 0.0, 0.0, 0.0)
_NO_EXPERTS: Named = {"tiles": (0, 0, 0), "x": (0, 0), "quantized": (0, 0, 0, 0), "sizes": (0, 0, 0)}


class Launch(NamedTuple):
    """A plan for an exact number of tokens, ready to go. Each projection has a chain and a schedule."""

    plan: Plan
    load: Load
    chains: tuple[Chain, Chain]
    schedules: tuple[args.Schedule, args.Schedule]
    layout: Layout  # of the workspace


class Kernels:
    """All that depends only on the layer is worked out here, once."""

    def __init__(self, backend: "KernelBackend", layer: Layer) -> None:
        spec, self._backend, self._layer = backend.spec, backend, layer
        self._choices = spec.experts if layer.expert_map is None else len(layer.expert_map)
        in_order = args.GROUP_ROWS, args.HALF_ROWS, 1
        gate_and_up = (args.GROUP_ROWS, 1, 2) if layer.interleaved else (args.HALF_ROWS, spec.width, 1)
        self._projections = (
            _weights_of(layer.first, gate_and_up if spec.gated else in_order) | {"activation": layer.activation},
            _weights_of(layer.second, in_order) | {"activation": _NO_ACTIVATION},
        )

    def __call__(self, x: Tensor, routing: TopK | RouterLogits, out: Tensor) -> None:
        self.launch(self._backend.launch_for(len(x), self._choices, isinstance(routing, RouterLogits)), x, routing, out)

    def launch(self, launch: Launch, x: Tensor, routing: TopK | RouterLogits, out: Tensor) -> None:
        workspace = self._layer.workspace
        if workspace is None:
            workspace = torch.empty(launch.layout.size, dtype=torch.uint8, device=x.device)
        if is_aligned(x) and is_aligned(out):
            self._run(launch, workspace.data_ptr(), x, routing, out)
            return
        # The results of the slots take x's place once it has been read, and a token's sum its first slot's.
        with torch.inference_mode():
            results = workspace[launch.layout.results :][: x.nbytes * launch.load.top_k].view(x.dtype)
            staged = results.view(len(x), -1, x.shape[1])[:, 0]
            self._run(launch, workspace.data_ptr(), staged.copy_(x), routing, staged)
            out.copy_(staged)

    def describe(self) -> list[str]:
        backend = self._backend

        def at(tokens: int) -> str:
            launch = backend.launch_for(tokens, self._choices, False)
            return launch.plan.name + ", one for each slot" * launch.plan.is_lone(launch.load)

        return describe_plans(at, backend.max_tokens, backend.winners, backend.spec.projections[0], backend.gpu)

    def _maps(self, index: int, launch: Launch) -> tuple[bytes, ...]:
        """What the backend's `gemm` takes after the portable one's arguments."""
        return ()

    def _run(self, launch: Launch, start: int, x: Tensor, routing: TopK | RouterLogits, out: Tensor) -> None:
        (plan, load, chains, schedules, layout), spec, layer = launch, self._backend.spec, self._layer
        at, (tokens, top_k, experts, choices) = Layout._make(start + offset for offset in layout), load
        if isinstance(routing, RouterLogits):
            shared, chosen = _rule_of(routing), (at.ids, top_k, at.weights, top_k)
        else:
            shared, chosen = {}, _rows_of(routing)
        shared |= {
            "routing": (*chosen, tokens, top_k, choices, address_of(layer.expert_map), experts),
            "tiles": (at.records, plan.tile.capacity, 0 if plan.is_lone(load) else at.tile_count),
            "counters": (at.counts, at.ranks, planners_for(load.slots)),
            "out": (out.data_ptr(), row_stride(out)),
        }
        first: Named = {
            "x": (x.data_ptr(), row_stride(x)),
            "quantized": self._quantized(at.x_codes, at.x_scales, tokens, layer.first),
            "sizes": (tokens, spec.width * (1 + spec.gated), spec.hidden),
            "results": (at.activated, spec.width),
        }
        second: Named = {
            "x": first["results"],
            "quantized": self._quantized(at.activated_codes, at.activated_scales, load.slots, layer.second),
            "sizes": (load.slots, spec.hidden, spec.width),
            "results": (at.results, spec.hidden),
        }
        for index, own in enumerate((first, second)):
            tiling = {"schedule": schedules[index], "maps": self._maps(index, launch)}
            chains[index](shared | own | self._projections[index] | tiling)

    def _quantized(self, codes: int, scales: int, rows: int, projection: Projection) -> tuple[int, int, int, int]:
        by_group = self._backend.spec.block_scales and projection.input_scale is None
        return codes, scales, scales_stride(rows) * by_group, address_of(projection.input_scale)


def route_alone(scored: RouterLogits, out: TopK) -> None:
    (tokens, choices), top_k = scored.logits.shape, out.ids.shape[1]
    routing = *_rows_of(out), tokens, top_k, choices, 0, choices
    _route_chain(out.ids.device, tokens, choices)(_NO_EXPERTS | _rule_of(scored) | {"routing": routing})


@functools.lru_cache(4096)
def _route_chain(device: torch.device, tokens: int, choices: int) -> Chain:
    return Chain(device, Step(route_variant(choices, None, gpu_of(device)), tokens))


def _rule_of(scored: RouterLogits) -> Named:
    logits, bias, padding, rule = scored
    return {"logits": _floats(logits), "choice_bias": _floats(bias), "padding": (address_of(padding),), "rule": rule}


def _rows_of(chosen: TopK) -> tuple[int, int, int, int]:
    return chosen.ids.data_ptr(), chosen.ids.stride(0), chosen.weights.data_ptr(), chosen.weights.stride(0)


def _floats(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), _KINDS[tensor.dtype], tensor.stride(0))


def _weights_of(projection: Projection, steps: tuple[int, int, int]) -> Named:
    values, channel_scales, block_scales = projection.weight.as_kernels_read()
    if block_scales is not None:
        row_shift = 0 if projection.weight.packing else SCALE_BLOCK.bit_length() - 1
        scales = block_scales.data_ptr(), *block_scales.stride(), row_shift, address_of(channel_scales)
    else:
        scales = address_of(channel_scales), *((0, 0) if channel_scales is None else channel_scales.stride()), 0, 0, 0
    weight = args.Stack(values.data_ptr(), row_stride(values), values.stride(1), *steps)
    return {"weight": weight, "scales": scales, "bias": _floats(projection.bias)}
