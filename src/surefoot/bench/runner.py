"""Runs one case: builds each contender, checks it, then times them all together."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from surefoot.bench import attention_contenders, cold_start, cpu_contenders, sampling_contenders
from surefoot.bench.attention_case import AttentionCase
from surefoot.bench.contender import Contender
from surefoot.bench.host_time import host_time
from surefoot.bench.sampling_case import SamplingCase
from surefoot.bench.workloads import CPU_GROUP, AttentionWorkload, ColdStart, Workload
from surefoot.errors import InputError
from surefoot.tuning import timing

OURS = "surefoot"
_PLANS = 16  # in the graph that times them
_PACKAGES = {"fa3": "vllm", "pytorch": "torch"}  # by a name's first word, where that is not the package's name

Case = AttentionCase | SamplingCase
Builders = Mapping[str, Callable[[Any], Contender | None]]


@dataclass
class Timing:
    us: float | None = None
    host_us: float | None = None
    error: float | None = None  # as the case's `check` measures it
    problem: str | None = None  # why there is no time
    wall_us: float | None = None  # sampling only


@dataclass
class Result:
    case: str
    group: str
    bytes_moved: int
    flops: int
    timings: dict[str, Timing]
    plan_us: float | None = None  # Surefoot's, once a step


def we_failed(result: Result) -> bool:
    return any(timing.problem for name, timing in result.timings.items() if name.startswith(OURS))


def select_rivals(patterns: Sequence[str]) -> list[str]:
    known = {**attention_contenders.CONTENDERS, **sampling_contenders.CONTENDERS, **cpu_contenders.CONTENDERS}
    installed = [name for name in known if name != OURS and _is_installed(name.split("-")[0])]
    for pattern in patterns:
        if pattern != "none" and not any(fnmatchcase(name, pattern) for name in installed):
            raise InputError(f"--rival {pattern!r} matches none of those installed: {', '.join(installed)}, or none.")
    return [name for name in installed if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(_PACKAGES.get(library, library)) is not None


def run(workload: Workload, rivals: Sequence[str], repeats: int) -> Result:
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    plan_us = None
    if isinstance(workload, AttentionWorkload):
        timings, plan_us = _run_attention(AttentionCase(workload), rivals, repeats)
    elif isinstance(workload, ColdStart):
        timings = {}
        with _noting_failure(timings, OURS):
            timings[OURS] = Timing(us=1e6 * cold_start.median_seconds(repeats))
    elif workload.group == CPU_GROUP:
        timings = _run_on_cpu(SamplingCase(workload, "cpu"), rivals, repeats)
    else:
        timings = _run_sampling(SamplingCase(workload), rivals, repeats)
    return Result(workload.name, workload.group, workload.bytes_moved, workload.flops, timings, plan_us)


def _run_attention(case: AttentionCase, rivals: Sequence[str], repeats: int) -> tuple[dict[str, Timing], float | None]:
    timings, contenders = _checked(case, attention_contenders.CONTENDERS, rivals)
    timed = _time_on_gpu(case, contenders, timings, repeats)
    return timings, _plan_time(case, repeats) if OURS in timed else None


def _run_sampling(case: SamplingCase, rivals: Sequence[str], repeats: int) -> dict[str, Timing]:
    timings, contenders = _checked(case, sampling_contenders.CONTENDERS, rivals)
    timed = _time_on_gpu(case, contenders, timings, repeats)
    # Not in turns: a rival's Python would push this one's out of the CPU's caches.
    for name, contender in timed.items():
        alone = timing.wall_times({name: contender}, case.layers, repeats, case.reset, torch.cuda.synchronize)
        timings[name].wall_us = alone[name].median
    return timings


def _run_on_cpu(case: SamplingCase, rivals: Sequence[str], repeats: int) -> dict[str, Timing]:
    timings, contenders = _checked(case, cpu_contenders.CONTENDERS, rivals)
    for name, time in timing.wall_times(contenders, case.layers, repeats, case.reset, torch.cpu.synchronize).items():
        timings[name].us = timings[name].wall_us = time.median
    return timings


def _checked(case: Case, builders: Builders, rivals: Sequence[str]) -> tuple[dict[str, Timing], dict[str, Contender]]:
    """An entry for each contender that serves the case, and those of them that got it right."""
    timings: dict[str, Timing] = {}
    contenders = {}
    for name in (name for name in (OURS, *rivals) if name in builders):
        with _noting_failure(timings, name):
            if (contender := builders[name](case)) is None:
                continue
            if isinstance(case, SamplingCase):
                error, correct = case.check(contender, exact_ties=name == OURS)
            else:
                error, correct = case.check(contender)
            timings[name] = Timing(error=error) if correct else Timing(problem=f"wrong result (error {error:.2g})")
            if correct:
                contenders[name] = contender
    return timings, contenders


def _time_on_gpu(
    case: Case, contenders: dict[str, Contender], timings: dict[str, Timing], repeats: int
) -> dict[str, Contender]:
    """Fills in the graph and host times. Returns the contenders that could be captured."""
    graphs = {}
    for name, contender in contenders.items():
        with _noting_failure(timings, name):
            graphs[name] = timing.capture(contender, case.layers)
    for name, time in timing.graph_times(graphs, case.layers, repeats, case.reset).items():
        timings[name].us = time.median
        timings[name].host_us = host_time(contenders[name], case.layers, case.reset)
    return {name: contenders[name] for name in graphs}


@contextmanager
def _noting_failure(timings: dict[str, Timing], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # one library's failure must not cost the others their figures
        timings[name] = Timing(problem=f"{type(failure).__name__}: {str(failure)[:300]}")


def _plan_time(case: AttentionCase, repeats: int) -> float:
    attention, batch = attention_contenders.surefoot_planned(case)
    graph = timing.capture(lambda _: attention.plan(batch), _PLANS)
    return timing.graph_times({OURS: graph}, _PLANS, repeats, case.reset)[OURS].median
