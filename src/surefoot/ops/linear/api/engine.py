"""A spec, bound to a backend on a device. All layers of one shape run through one."""

import functools
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from surefoot.devices import gpu_of
from surefoot.ops.linear.backends import BACKENDS
from surefoot.ops.linear.backends.base import Layer, LinearBackend, is_aligned
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.tuning.subjects import WITH_PLANS, subjects_for, winners_for
from surefoot.ops.linear.weight import Stored
from surefoot.ops.recording import record
from surefoot.runtime.backends import Choice, Fit
from surefoot.runtime.opaque import opaque
from surefoot.tuning.search import choose_after_tuning

AnyBackend = TypeVar("AnyBackend")


class Engine(NamedTuple, Generic[AnyBackend]):
    key: str  # stands for the engine in a compiled graph, and is the same in every process
    backend: AnyBackend


_ENGINES: dict[str, Engine[LinearBackend]] = {}


def choose_backend(asked: str, spec: LinearSpec, values: Tensor) -> Choice:
    choice = BACKENDS.choose(asked, if_aligned(BACKENDS.fits(spec, gpu_of(values.device)), "the weight", values))
    return choose_after_tuning(lambda: choice, lambda gpu, _: subjects_for(spec, gpu, choice.name), values.device)


def if_aligned(fits: dict[str, Fit], name: str, values: Tensor) -> dict[str, Fit]:
    """Else only PyTorch can serve."""
    if is_aligned(values):
        return fits
    misaligned = Fit(
        f"{name} has strides {list(values.stride())} and starts at {values.data_ptr():#x}, and the kernels read only "
        "rows that are contiguous and aligned to 16 bytes"
    )
    return fits | {each: misaligned for each, fit in fits.items() if each != "torch" and not fit.unsupported_reason}


@functools.cache
def engine_for(name: str, spec: LinearSpec, max_tokens: int, device: torch.device) -> Engine[LinearBackend]:
    """On the backend of that name. Loads every kernel that the spec can need."""
    record(spec)
    key = repr((spec, max_tokens, str(device), name))
    if name in WITH_PLANS:
        backend: LinearBackend = WITH_PLANS[name](spec, max_tokens, device, winners_for(spec, gpu_of(device), name))
    else:
        backend = BACKENDS[name](spec, max_tokens, device)
    return _ENGINES.setdefault(key, Engine(key, backend))


@opaque("linear", mutates=["workspace", "out"])
def linear(
    engine: str,
    x: Tensor,
    out: Tensor,
    values: Tensor,
    channel_scales: Tensor | None,
    block_scales: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | None,
    workspace: Tensor | None,
) -> None:
    """The call as torch.compile sees it. It names no layer, so one compiled graph serves all that are alike."""
    backend = _ENGINES[engine].backend
    weight = Stored(values, channel_scales, block_scales, backend.spec.packed, backend.spec.k)
    backend.bind(Layer(weight, bias, input_scale, workspace))(x, out)
