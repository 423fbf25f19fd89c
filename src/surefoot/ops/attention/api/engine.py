"""A spec and its limits, bound to a backend on a device. Both public forms of the call run through one."""

import functools
from typing import NamedTuple

import torch

from surefoot import settings
from surefoot.devices import gpu_of, is_capturing
from surefoot.errors import warn
from surefoot.ops.attention.api import value_checks
from surefoot.ops.attention.backends import BACKENDS
from surefoot.ops.attention.backends.base import AttentionBackend, Call
from surefoot.ops.attention.backends.variants import appended_dims
from surefoot.ops.attention.backends.workspace import Ceiling, ceiling_of, lay_out
from surefoot.ops.attention.batch import Batch, without_offsets
from surefoot.ops.attention.spec import FP8, AttentionSpec, are_head_sizes, head_sizes
from surefoot.ops.attention.tuning.subjects import Tuned, fastest_backend, tuned_tilings
from surefoot.ops.limits import Limits
from surefoot.ops.recording import record
from surefoot.runtime.backends import Choice
from surefoot.runtime.finder import check_start_up
from surefoot.runtime.fits import fallback_fit, hopper_fit, triton_fit


class Engine(NamedTuple):
    """Holds nothing of a step, so any number of instances and threads can share one."""

    key: str  # stands for the engine in a compiled graph, and is the same in every process
    spec: AttentionSpec
    limits: Limits
    workspace_bytes: int
    backend: AttentionBackend
    checks_values: bool
    notes: tuple[str, ...]  # on what was tuned

    def plan(self, workspace: torch.Tensor, batch: Batch) -> None:
        if self.checks_values and not is_capturing(workspace.device):
            value_checks.check_lengths(batch, self.limits)
        self.backend.plan(workspace, batch)

    def attend(self, workspace: torch.Tensor, batch: Batch, call: Call) -> None:
        if self.checks_values and not is_capturing(workspace.device):
            value_checks.check_pages(batch, self.spec, call.q.shape[0], call.k.stored)
        self.backend.attend(workspace, batch, call)

    def plan_and_attend(self, batch: Batch, call: Call, key_offsets: torch.Tensor | None) -> None:
        """In a workspace that lasts for this call. ``key_offsets`` are as in `OffsetBatch`."""
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=call.q.device)
        if self.checks_values:
            batch = without_offsets(batch, key_offsets)
            self.plan(workspace, batch)
            self.attend(workspace, batch, call)
        else:
            self.backend.plan_and_attend(workspace, batch, call, key_offsets)


ENGINES: dict[str, Engine] = {}


def choose_backend(asked: str, spec: AttentionSpec, device: torch.device) -> Choice:
    gpu = gpu_of(device)
    return BACKENDS.choose(asked, BACKENDS.fits(spec, gpu), fastest_backend(spec, gpu))


def engine_for(name: str, spec: AttentionSpec, limits: Limits, device: torch.device) -> Engine:
    """On the backend of that name. Loads every kernel that the spec can need."""
    tuned = tuned_tilings(name, spec, gpu_of(device))
    return _engine(name, spec, limits, device, tuned, ceiling_of(limits), settings.CHECK.get())


@functools.cache
def _engine(
    name: str,
    spec: AttentionSpec,
    limits: Limits,
    device: torch.device,
    tuned: Tuned | None,
    ceiling: Ceiling,
    checks_values: bool,
) -> Engine:
    check_start_up()
    record(spec)
    layout = lay_out(spec, limits, gpu_of(device), ceiling)
    if tuned:
        try:
            backend = BACKENDS[name](layout, device, tuned.tilings)
        except Exception as error:  # where Triton loads the kernels, the errors are its own
            warn(f"The default kernels run in place of the tuned ones. {error}")
            tuned = None
    if not tuned:
        backend = BACKENDS[name](layout, device)
    key = repr((spec, limits, str(device), name, tuned and tuned.tilings, layout.size, checks_values))
    engine = Engine(key, spec, limits, layout.size, backend, checks_values, tuned.notes if tuned else ())
    return ENGINES.setdefault(key, engine)


@functools.cache
def record_rows(dims: tuple[int, int], dtype: torch.dtype, cache_dtype: torch.dtype | None = None) -> None:
    """`append` and `merge_attention` have no spec. Unless one in use has their kernel, they record one that does.

    ``dims`` are the head sizes of K and V. A merge has no ``cache_dtype``, and only V's matters to it.
    """
    if not settings.RECORD.get() or not are_head_sizes(*dims):
        return
    specs = [engine.spec for engine in ENGINES.values() if engine.spec.dtype == dtype]
    if cache_dtype is None and any(spec.value_dim == dims[1] for spec in specs):
        return
    if any(spec.cache_dtype == cache_dtype and dims in appended_dims(spec) for spec in specs):
        return
    if cache_dtype in (None, dtype, *FP8):
        record(AttentionSpec(q_heads=1, kv_heads=1, dtype=dtype, kv_dtype=cache_dtype, **head_sizes(*dims)))
    else:
        warn(f"No bundle can hold the kernel that appends {dtype} to a {cache_dtype} cache. Convert the keys first.")


def has_kernels(dims: tuple[int, int], rows: torch.Tensor, *other_dtypes: torch.dtype) -> bool:
    """For the calls that take no ``backend``: whether "auto" means kernels for rows of heads of these sizes."""
    if not are_head_sizes(*dims):
        return False
    gpu = gpu_of(rows.device)
    # Both backends with kernels use the portable ones for these calls.
    fits = {"hopper": hopper_fit(gpu), "triton": triton_fit(gpu, rows.dtype, *other_dtypes), "torch": fallback_fit(gpu)}
    return BACKENDS.choose("auto", fits).name != "torch"
