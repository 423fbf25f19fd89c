"""A spec and its limits, bound to a backend on a device. Both public forms of the call run through one."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from surefoot import settings
from surefoot.attention import tuning, value_checks
from surefoot.attention.backend import Backend, Call
from surefoot.attention.batch import Batch
from surefoot.attention.hopper.tiles import gpu_obstacle, hopper_obstacle
from surefoot.attention.spec import MAX_HEAD_DIM, AttentionSpec, Limits
from surefoot.attention.torch_backend import TorchBackend
from surefoot.attention.triton_backend import TritonBackend
from surefoot.attention.workspace import Ceiling, ceiling_of, lay_out
from surefoot.devices import gpu_of, is_capturing
from surefoot.errors import warn
from surefoot.runtime.backends import Choice, choose, triton_obstacle
from surefoot.runtime.finder import check_start_up


class Engine(NamedTuple):
    """Holds nothing of a step, so any number of instances and threads can share one."""

    key: str  # stands for the engine in a compiled graph, and is the same in every process
    spec: AttentionSpec
    limits: Limits
    workspace_bytes: int
    backend: Backend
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
        if isinstance(self.backend, TritonBackend) and not self.checks_values:
            self.backend.plan_and_attend(workspace, batch, call, key_offsets)
            return
        if key_offsets is not None:
            batch = replace(batch, seq_lens=batch.seq_lens - key_offsets)
        self.plan(workspace, batch)
        self.attend(workspace, batch, call)


ENGINES: dict[str, Engine] = {}


def choose_backend(asked: str, device: torch.device, spec: AttentionSpec) -> Choice:
    obstacles = {
        "hopper": hopper_obstacle(spec, gpu_of(device)),
        "triton": triton_obstacle(device, spec.dtype, spec.cache_dtype),
        "torch": None,
    }
    return choose(asked, settings.ATTENTION, obstacles, device, tuning.fastest_backend(spec, device))


def engine_for(spec: AttentionSpec, limits: Limits, device: torch.device, choice: Choice) -> Engine:
    """Loads every kernel that the spec can need."""
    tuned = tuning.tuned_tiles(choice.name, spec, device)
    return _engine(spec, limits, device, choice.name, tuned, ceiling_of(limits), settings.CHECK.get())


@functools.cache
def _engine(
    spec: AttentionSpec,
    limits: Limits,
    device: torch.device,
    name: str,
    tuned: tuning.Tuned | None,
    ceiling: Ceiling,
    checks_values: bool,
) -> Engine:
    check_start_up()
    layout = lay_out(spec, limits, gpu_of(device), ceiling)
    if tuned:
        try:
            backend: Backend = tuning.BACKENDS[name](spec, limits, layout, device, tuned.tiles)
        except Exception as error:  # where Triton loads the kernels, the errors are its own
            warn(f"The default kernels run in place of the tuned ones. {error}")
            tuned = None
    if not tuned:
        backend = TorchBackend(spec) if name == "torch" else tuning.BACKENDS[name](spec, limits, layout, device)
    key = repr((spec, limits, str(device), name, tuned and tuned.tiles, layout.size, checks_values))
    engine = Engine(key, spec, limits, layout.size, backend, checks_values, tuned.notes if tuned else ())
    return ENGINES.setdefault(key, engine)


def has_kernels(rows: torch.Tensor, *other_dtypes: torch.dtype) -> bool:
    """For the operations that take no ``backend``: whether "auto" means kernels for these rows of heads."""
    head_dim = rows.shape[-1]
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        return False
    obstacle = triton_obstacle(rows.device, rows.dtype, *other_dtypes)
    shared = obstacle or gpu_obstacle(gpu_of(rows.device))
    obstacles = {"hopper": shared, "triton": obstacle, "torch": None}  # the two GPU backends share these kernels
    return choose("auto", settings.ATTENTION, obstacles, rows.device).name != "torch"
