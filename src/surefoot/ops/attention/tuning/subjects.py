"""What is tuned for a spec: each backend's tile for each queue, then the backends against each other."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from surefoot import checks
from surefoot.devices import Gpu, gpu_of
from surefoot.ops.attention.backends import BACKENDS
from surefoot.ops.attention.backends.worklist_backend import WorkListBackend
from surefoot.ops.attention.backends.workspace import lay_out
from surefoot.ops.attention.spec import AttentionSpec, describe_heads
from surefoot.ops.attention.tuning import probes
from surefoot.ops.attention.tuning.candidates import DEFAULT, QUEUES, AnyTilings, tile_candidates, with_tile
from surefoot.runtime.backends import Measured
from surefoot.runtime.variant import next_power_of_2
from surefoot.tuning import timing
from surefoot.tuning.subject import Candidate, Subject, Trial, forget_stored, stored

_TILED: dict[str, type[WorkListBackend[Any]]] = {
    backend.name: backend for backend in BACKENDS if issubclass(backend, WorkListBackend)
}


class Tuned(NamedTuple):
    tilings: AnyTilings
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _ForSpec:
    spec: AttentionSpec
    gpu: Gpu

    @property
    def bucket(self) -> str:
        spec = self.spec
        facts = {
            describe_heads(spec): True,
            "/".join(map(checks.dtype_name, dict.fromkeys((spec.dtype, spec.cache_dtype)))): True,
            f"pages of {spec.page_size}" if spec.page_size else "dense": True,
            f"window up to {next_power_of_2(spec.window or 1)}": spec.window,
            "not causal": not spec.causal,
            "softcap": spec.softcap,
            "ALiBi": spec.alibi,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)


@dataclass(frozen=True)
class TileSubject(_ForSpec):
    """Timed in graphs, on the steps that its kernel serves."""

    backend: str
    queue: str

    @property
    def title(self) -> str:
        return f"{self.backend} {self.queue}"

    def candidates(self) -> list[Candidate]:
        return list(tile_candidates(_TILED[self.backend], self.queue, self.spec, self.gpu))

    def applied(self, name: str, tilings: AnyTilings | None = None) -> AnyTilings:
        """``tilings``, or the defaults, with the tile of that name."""
        backend = _TILED[self.backend]
        named = {each.name: tile for each, tile in tile_candidates(backend, self.queue, self.spec, self.gpu).items()}
        return with_tile(tilings or backend.default_tilings(self.spec, self.gpu), self.queue, named[name])

    def try_out(self, default: str, candidate: str, device: torch.device) -> Trial:
        contenders = [(self.backend, self.applied(name)) for name in (default, candidate)]
        return _race(self.spec, contenders, [self.queue], device, in_graphs=device.type == "cuda")


@dataclass(frozen=True)
class BackendSubject(_ForSpec):
    """Each with its tuned tiles, and timed outside graphs, so that the host's work counts."""

    title = "attention backend"

    def candidates(self) -> list[Candidate]:
        found = [
            self._candidate(name, fit.unsupported_reason) for name, fit in BACKENDS.fits(self.spec, self.gpu).items()
        ]
        return sorted(found, key=lambda candidate: bool(candidate.unsupported_reason))

    def _candidate(self, name: str, unsupported_reason: str | None) -> Candidate:
        if name not in _TILED:
            unsupported_reason = "it waits for the GPU, so a server could not capture it in a graph"
        if unsupported_reason:
            return Candidate(name, unsupported_reason=unsupported_reason)
        return Candidate(name, _TILED[name].loaded_by_default(self.spec, self.gpu))

    def try_out(self, default: str, candidate: str, device: torch.device) -> Trial:
        forget_stored()
        tuned = [(name, tuned_tilings(name, self.spec, self.gpu)) for name in (default, candidate)]
        return _race(self.spec, [(name, own.tilings if own else None) for name, own in tuned], QUEUES, device, False)


def subjects_for(spec: AttentionSpec, gpu: Gpu, backend: str | None = None) -> list[Subject]:
    """For one backend, or for "auto". On the CPU, which only interprets kernels, "auto" has nothing to tune.

    Nor has a batch-invariant spec: another tile or backend would give other bits.
    """
    if spec.batch_invariant or (backend is None and not gpu.is_real):
        return []
    names = [
        each.name for each in BACKENDS.supporting(spec, gpu) if each.name in _TILED and backend in (None, each.name)
    ]
    tiles: list[Subject] = [TileSubject(spec, gpu, name, queue) for name in names for queue in QUEUES]
    return [*tiles, BackendSubject(spec, gpu)] if tiles and not backend else tiles


def tuned_tilings(backend: str, spec: AttentionSpec, gpu: Gpu) -> Tuned | None:
    """None where the defaults stand."""
    if backend not in _TILED or spec.batch_invariant:
        return None
    tuned = None
    for subject in (TileSubject(spec, gpu, backend, queue) for queue in QUEUES):
        if (found := stored(subject)) and found.winner != DEFAULT:
            tilings, notes = tuned or (None, ())
            note = f"{subject.queue} is tuned to {found.winner}: {found.evidence}"
            tuned = Tuned(subject.applied(found.winner, tilings), (*notes, note))
    return tuned


def fastest_backend(spec: AttentionSpec, gpu: Gpu) -> Measured | None:
    return None if spec.batch_invariant else stored(BackendSubject(spec, gpu))


def _race(
    spec: AttentionSpec,
    contenders: Sequence[tuple[str, AnyTilings | None]],
    queues: Sequence[str],
    device: torch.device,
    in_graphs: bool,
) -> Trial:
    layout = lay_out(spec, probes.LIMITS, gpu_of(device))
    backends = [BACKENDS[name](layout, device, tilings) for name, tilings in contenders]
    (awkward, *timed), trial = _probes(spec, tuple(queues), device), Trial([], [])
    for probe in (awkward, *timed):
        calls = [probe.bind(backend, layout.size) for backend in backends]
        for call in calls:
            probe.check(call)
        if probe is not awkward or not timed:
            for times, time in zip(trial, timing.race(calls, probe.layers, device, in_graphs), strict=True):
                times.append(time)
    return trial


@functools.lru_cache(maxsize=1)
def _probes(spec: AttentionSpec, queues: tuple[str, ...], device: torch.device) -> list[probes.Probe]:
    _probes.cache_clear()  # frees the last subject's first
    steps = [step for queue in queues for step in probes.STEPS[queue] if device.type != "cpu"]
    awkward = probes.Probe(spec, probes.AWKWARD, device, hint=None if "prefill" in queues else 1)
    return [awkward, *(probes.Probe(spec, step, device) for step in steps)]
