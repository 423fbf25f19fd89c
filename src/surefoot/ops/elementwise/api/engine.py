"""A spec, bound to a backend on a device, and the calls as torch.compile sees them."""

import functools
from typing import Any

import torch
from torch import Tensor

from surefoot import checks
from surefoot.devices import gpu_of
from surefoot.errors import InputError
from surefoot.ops.attention.api import value_checks
from surefoot.ops.attention.backends.tensors import Scaled
from surefoot.ops.elementwise.backends import BACKENDS
from surefoot.ops.elementwise.backends.base import CacheWrite, ElementwiseBackend, NormParams, Rotation
from surefoot.ops.elementwise.backends.variants import unsupported_reason
from surefoot.ops.elementwise.spec import ElementwiseSpec
from surefoot.ops.linear.api.layer import Linear, Rounded
from surefoot.ops.recording import record
from surefoot.runtime.finder import check_start_up
from surefoot.runtime.opaque import opaque

#: By a key that is the same in every process, and so can stand for one in a compiled graph.
ENGINES: dict[str, ElementwiseBackend] = {}


class Elementwise:
    """What the public classes share. The kernel is loaded here."""

    def __init__(self, spec: ElementwiseSpec, device: torch.device, backend: str) -> None:
        check_start_up()
        self._choice = BACKENDS.choose(backend, BACKENDS.fits(spec, gpu_of(device)))
        self._spec, self.dtype, self.device, self.backend = spec, spec.dtype, device, self._choice.name
        self._key = engine_for(self.backend, spec, device)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Another process has yet to load the kernel."""
        vars(self).update(state)
        engine_for(self.backend, self._spec, self.device)

    def explain(self) -> str:
        """The backend that was chosen, and why the other was not."""
        return self._choice.explain([self._spec.describe()])

    def _check(self, name: str, tensor: Tensor, shape: tuple[int | str, ...]) -> None:
        checks.tensor(name, tensor, shape, (self.dtype,), self.device)

    def _result(self, name: str, given: Tensor | None, like: Tensor) -> Tensor:
        if given is None:
            return torch.empty(like.shape, dtype=self.dtype, device=self.device)
        self._check(name, given, like.shape)
        if not given.is_contiguous():
            raise InputError(f"{name} has strides {list(given.stride())}; it must be contiguous.")
        return given

    def _rounded(self, layer: Linear, out: Tensor | None, like: Tensor, *others: Tensor | None) -> Rounded | None:
        """None where the layer must round for itself, or does not round."""
        checks.instance("round_for", layer, Linear)
        if out is not None:
            raise InputError("out and round_for are both given, and the result can go to only one.")
        rounded = layer._quantized_input(like.shape, self.dtype, self.device)
        return rounded if rounded and ENGINES[self._key].can_round(rounded.room, like, *others) else None


@functools.cache
def engine_for(name: str, spec: ElementwiseSpec, device: torch.device) -> str:
    if not unsupported_reason(spec):  # no bundle can be built from a record that has such a spec
        record(spec)
    key = repr((spec, str(device), name))
    ENGINES[key] = BACKENDS[name](spec, device)
    return key


@opaque("rms_norm", mutates=["out", "sums"])
def norm(
    engine: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    offset: float,
    eps: float,
    out: Tensor,
    sums: Tensor | None,
) -> None:
    if x.numel():
        ENGINES[engine].norm(x, residual, NormParams(weight, offset, eps), out, sums)


@opaque("pairwise", mutates=["out"])
def pairwise(engine: str, first: Tensor, second: Tensor, out: Tensor) -> None:
    if out.numel():
        ENGINES[engine].pairwise(first, second, out)


@opaque("rope", mutates=["q", "k", "k_stored", "v_stored"])
def rope(
    engine: str,
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    q_offset: float,
    q_eps: float,
    k_weight: Tensor | None,
    k_offset: float,
    k_eps: float,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    v: Tensor | None,
    slots: Tensor | None,
    k_stored: Tensor | None,
    k_scale: float,
    k_scale_tensor: Tensor | None,
    v_stored: Tensor | None,
    v_scale: float,
    v_scale_tensor: Tensor | None,
) -> None:
    write = None
    if v is not None and slots is not None and k_stored is not None and v_stored is not None and k_stored.numel():
        if value_checks.are_due(slots.device):
            value_checks.check_slots(slots, k_stored.shape[0] * k_stored.shape[1])
        caches = Scaled(k_stored, k_scale, k_scale_tensor), Scaled(v_stored, v_scale, v_scale_tensor)
        write = CacheWrite(v, slots, *caches)
    if q.numel() or k.numel():
        params = NormParams(q_weight, q_offset, q_eps), NormParams(k_weight, k_offset, k_eps)
        ENGINES[engine].rope(q, k, params, Rotation(cos, sin, positions), write)
