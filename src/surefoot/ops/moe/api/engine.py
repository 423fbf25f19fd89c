"""A spec, bound to a backend on a device. All layers of one shape run through one."""

import functools

import torch
from torch import Tensor

from surefoot.devices import gpu_of
from surefoot.ops.linear.api.engine import Engine, if_aligned
from surefoot.ops.linear.weight import Stored
from surefoot.ops.moe.backends import BACKENDS
from surefoot.ops.moe.backends.base import ExpertsBackend, Layer, Projection, RouterLogits, TopK
from surefoot.ops.moe.kernels.arguments import Activation, Rule
from surefoot.ops.moe.spec import ExpertsSpec
from surefoot.ops.moe.tuning.subjects import WITH_PLANS, subjects_for, winners_for
from surefoot.ops.recording import record
from surefoot.runtime.backends import Choice
from surefoot.runtime.opaque import opaque
from surefoot.tuning.search import choose_after_tuning

_ENGINES: dict[str, Engine[ExpertsBackend]] = {}


def choose_backend(asked: str, spec: ExpertsSpec, w_in: Tensor, w_out: Tensor) -> Choice:
    fits = BACKENDS.fits(spec, gpu_of(w_in.device))
    choice = BACKENDS.choose(asked, if_aligned(if_aligned(fits, "w_in", w_in), "w_out", w_out))
    return choose_after_tuning(lambda: choice, lambda gpu, _: subjects_for(spec, gpu, choice.name), w_in.device)


@functools.cache
def engine_for(name: str, spec: ExpertsSpec, max_tokens: int, device: torch.device) -> Engine[ExpertsBackend]:
    """On the backend of that name. Loads every kernel that the spec can need."""
    record(spec)
    key = repr((spec, max_tokens, str(device), name))
    if name in WITH_PLANS:
        backend: ExpertsBackend = WITH_PLANS[name](spec, max_tokens, device, winners_for(spec, gpu_of(device), name))
    else:
        backend = BACKENDS[name](spec, max_tokens, device)
    return _ENGINES.setdefault(key, Engine(key, backend))


def call_compiled(
    engine: Engine[ExpertsBackend], layer: Layer, x: Tensor, routing: TopK | RouterLogits, out: Tensor
) -> None:
    """It names no layer, so one compiled graph serves all that are alike."""
    first, second = ([*each.weight.tensors, each.bias, each.input_scale] for each in (layer.first, layer.second))
    tensors, rule = (routing[:3], routing.rule) if isinstance(routing, RouterLogits) else (routing, ())
    options = [float(each) for each in layer.activation], layer.interleaved, layer.expert_map, layer.workspace
    _experts(engine.key, x, list(tensors), [float(each) for each in rule], out, first, second, *options)


@opaque("experts", mutates=["workspace", "out"])
def _experts(
    engine: str,
    x: Tensor,
    tensors: list[Tensor | None],
    rule: list[float],
    out: Tensor,
    first: list[Tensor | None],
    second: list[Tensor | None],
    activation: list[float],
    interleaved: bool,
    expert_map: Tensor | None,
    workspace: Tensor | None,
) -> None:
    """``tensors`` are those of a `RouterLogits` with that rule, or with none of a `TopK`."""
    routing = (
        RouterLogits._make([*tensors, Rule._make([*map(int, rule[:-1]), rule[-1]])]) if rule else TopK._make(tensors)
    )
    backend = _ENGINES[engine].backend
    projections = zip((first, second), backend.spec.projections, strict=True)
    up, down = (Projection(Stored._make([*each[:3], spec.packed, spec.k]), *each[3:]) for each, spec in projections)
    layer = Layer(up, down, Activation(int(activation[0]), *activation[1:]), interleaved, expert_map, workspace)
    if len(x):
        backend.bind(layer)(x, routing, out)
