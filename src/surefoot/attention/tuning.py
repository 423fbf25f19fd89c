"""What is tuned for a spec: each backend's tile for each lane, then the backends against each other."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from surefoot import checks
from surefoot.attention import probes
from surefoot.attention.candidates import (
    DEFAULT,
    LANES,
    Tiles,
    backends_for,
    default_tiles,
    lane_candidates,
    variants_of,
    with_tile,
)
from surefoot.attention.hopper.backend import HopperBackend
from surefoot.attention.hopper.tiles import hopper_obstacle
from surefoot.attention.spec import AttentionSpec
from surefoot.attention.triton_backend import TritonBackend
from surefoot.attention.workspace import lay_out
from surefoot.devices import INTERPRETER, Gpu, gpu_of
from surefoot.runtime.backends import Measured, portable_obstacle
from surefoot.runtime.variant import next_power_of_2
from surefoot.tuning import timing
from surefoot.tuning.subject import Candidate, Subject, Trial, forget_stored, stored

BACKENDS: dict[str, type[TritonBackend]] = {"hopper": HopperBackend, "triton": TritonBackend}


class Tuned(NamedTuple):
    tiles: Tiles
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _ForSpec:
    spec: AttentionSpec
    gpu: Gpu

    @property
    def bucket(self) -> str:
        spec = self.spec
        facts = {
            f"{spec.q_heads}/{spec.kv_heads} heads of {spec.head_dim}": True,
            "/".join(map(checks.dtype_name, dict.fromkeys((spec.dtype, spec.cache_dtype)))): True,
            f"pages of {spec.page_size}" if spec.page_size else "dense": True,
            f"window up to {next_power_of_2(spec.window or 1)}": spec.window,
            "not causal": not spec.causal,
        }
        return ", ".join(fact for fact, holds in facts.items() if holds)


@dataclass(frozen=True)
class Lane(_ForSpec):
    """Timed in graphs, on the steps that its kernel serves."""

    backend: str
    lane: str

    @property
    def title(self) -> str:
        return f"{self.backend} {self.lane}"

    def candidates(self) -> list[Candidate]:
        return list(lane_candidates(self.backend, self.lane, self.spec, self.gpu))

    def applied(self, name: str, tiles: Tiles) -> Tiles:
        named = {
            each.name: tile for each, tile in lane_candidates(self.backend, self.lane, self.spec, self.gpu).items()
        }
        return with_tile(tiles, self.lane, named[name])

    def try_out(self, default: str, candidate: str, device: torch.device) -> Trial:
        tiles = default_tiles(self.backend, self.spec, self.gpu)
        contenders = [(self.backend, self.applied(name, tiles)) for name in (default, candidate)]
        return _race(self.spec, contenders, [self.lane], device, in_graphs=device.type == "cuda")


@dataclass(frozen=True)
class Backends(_ForSpec):
    """Each with its tuned tiles, and timed outside graphs, so that the host's work counts."""

    title = "attention backend"

    def candidates(self) -> list[Candidate]:
        served = backends_for(self.spec, self.gpu)
        found = [
            Candidate(name, variants_of(self.spec, default_tiles(name, self.spec, self.gpu), self.gpu))
            for name in served
        ]
        if "hopper" not in served:
            found.append(Candidate("hopper", obstacle=hopper_obstacle(self.spec, self.gpu)))
        return [
            *found,
            Candidate("torch", obstacle="it waits for the GPU, so a server could not capture it in a graph"),
        ]

    def try_out(self, default: str, candidate: str, device: torch.device) -> Trial:
        forget_stored()
        tuned = [(name, tuned_tiles(name, self.spec, device)) for name in (default, candidate)]
        contenders = [(name, own.tiles if own else default_tiles(name, self.spec, self.gpu)) for name, own in tuned]
        return _race(self.spec, contenders, LANES, device, in_graphs=False)


def subjects_for(spec: AttentionSpec, gpu: Gpu, backend: str | None = None) -> list[Subject]:
    """For one backend, or for "auto". On the CPU, which only interprets kernels, "auto" has nothing to tune.

    Nor has a batch-invariant spec: another tile or backend would give other bits.
    """
    if spec.batch_invariant or portable_obstacle(gpu, spec.dtype, spec.cache_dtype):
        return []
    if backend is None and gpu is INTERPRETER:
        return []
    names = [name for name in backends_for(spec, gpu) if backend in (None, name)]
    lanes: list[Subject] = [Lane(spec, gpu, name, lane) for name in names for lane in LANES]
    return lanes if backend else [*lanes, Backends(spec, gpu)]


def tuned_tiles(backend: str, spec: AttentionSpec, device: torch.device) -> Tuned | None:
    """None where the defaults stand."""
    if backend not in BACKENDS or spec.batch_invariant:
        return None
    gpu, tuned = gpu_of(device), None
    for subject in (Lane(spec, gpu, backend, lane) for lane in LANES):
        if (found := stored(subject)) and found.winner != DEFAULT:
            tiles, notes = tuned or (default_tiles(backend, spec, gpu), ())
            note = f"{subject.lane} is tuned to {found.winner}: {found.evidence}"
            tuned = Tuned(subject.applied(found.winner, tiles), (*notes, note))
    return tuned


def fastest_backend(spec: AttentionSpec, device: torch.device) -> Measured | None:
    return None if spec.batch_invariant else stored(Backends(spec, gpu_of(device)))


def _race(
    spec: AttentionSpec,
    contenders: Sequence[tuple[str, Tiles]],
    lanes: Sequence[str],
    device: torch.device,
    in_graphs: bool,
) -> Trial:
    layout = lay_out(spec, probes.LIMITS, gpu_of(device))
    backends = [BACKENDS[name](spec, probes.LIMITS, layout, device, tiles) for name, tiles in contenders]
    (awkward, *timed), trial = _probes(spec, tuple(lanes), device), Trial([], [])
    for probe in (awkward, *timed):
        calls = [probe.bind(backend, layout.size) for backend in backends]
        for call in calls:
            probe.check(call)
        if probe is not awkward or not timed:
            for times, time in zip(trial, timing.race(calls, probe.layers, device, in_graphs), strict=True):
                times.append(time)
    return trial


@functools.lru_cache(maxsize=1)
def _probes(spec: AttentionSpec, lanes: tuple[str, ...], device: torch.device) -> list[probes.Probe]:
    _probes.cache_clear()  # frees the last subject's first
    steps = [step for lane in lanes for step in probes.STEPS[lane] if device.type != "cpu"]
    awkward = probes.Probe(spec, probes.AWKWARD, device, hint=None if "prefill" in lanes else 1)
    return [awkward, *(probes.Probe(spec, step, device) for step in steps)]
