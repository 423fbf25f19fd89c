"""Runs one case: builds each contender, checks it, then times them all together."""

import importlib.util
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from surefoot.bench import cold_start
from surefoot.bench.host_time import host_time
from surefoot.bench.workloads import Entry, suites
from surefoot.errors import InputError
from surefoot.ops.benchmark import OURS, CannotServe, Case, Contender, Effort, Suite
from surefoot.tuning import timing

_CANNOT_SERVE = "cannot serve"
_PLANS = 16  # in the graph that times them
# By a name's first word, where that is not the package's name.
_PACKAGES = {"fa3": "vllm", "flashmla": "vllm", "pytorch": "torch"}


@dataclass
class Timing:
    us: float | None = None
    host_us: float | None = None
    error: float | None = None  # as the case's `check` measures it
    problem: str | None = None  # why there is no time
    wall_us: float | None = None  # where the suite asks for it

    @property
    def was_refused(self) -> bool:
        """The library does not take the case, which is no failure."""
        return self.problem is not None and self.problem.startswith(_CANNOT_SERVE)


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
    known = dict.fromkeys(name for suite in suites() for name in suite.contenders)
    installed = [name for name in known if name != OURS and _is_installed(name.split("-")[0])]
    for pattern in patterns:
        if pattern != "none" and not any(fnmatchcase(name, pattern) for name in installed):
            raise InputError(f"--rival {pattern!r} matches none of those installed: {', '.join(installed)}, or none.")
    return [name for name in installed if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _is_installed(library: str) -> bool:
    return importlib.util.find_spec(_PACKAGES.get(library, library)) is not None


def run(entry: Entry, rivals: Sequence[str], repeats: int | None) -> Result:
    """With no ``repeats`` the suite chooses. With 0 the contenders are only built and checked."""
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    workload, suite = entry
    result = Result(workload.name, workload.group, workload.bytes_moved, workload.flops, {})
    timings = result.timings
    if suite is None:
        with _noting_failure(timings, OURS):
            starts = Effort().repeats if repeats is None else repeats
            timings[OURS] = Timing(us=1e6 * cold_start.median_seconds(starts) if starts else None)
        return result

    case, effort = suite.case(workload), suite.effort(workload)
    contenders = _checked(case, suite, rivals, timings)
    repeats = effort.repeats if repeats is None else repeats
    if not repeats:
        return result
    if suite.on_cpu:
        for name, time in timing.wall_times(
            contenders, case.layers, repeats, case.reset, torch.cpu.synchronize
        ).items():
            timings[name].us = timings[name].wall_us = time.median
        return result

    contenders = _time_on_gpu(case, contenders, timings, repeats)
    for name, contender in contenders.items() if effort.host_time else ():
        timings[name].host_us = host_time(contender, case.layers, case.reset)
    # Not in turns: a rival's Python would push this one's out of the CPU's caches.
    for name, contender in contenders.items() if suite.wall_time else ():
        alone = timing.wall_times({name: contender}, case.layers, repeats, case.reset, torch.cuda.synchronize)
        timings[name].wall_us = alone[name].median
    if suite.plan and OURS in contenders:
        plan = suite.plan(case)
        graph = timing.capture(lambda _: plan(), _PLANS)
        result.plan_us = timing.graph_times({OURS: graph}, _PLANS, repeats, case.reset)[OURS].median
    return result


def _checked(case: Case, suite: Suite, rivals: Sequence[str], timings: dict[str, Timing]) -> dict[str, Contender]:
    """Adds an entry to ``timings`` for each contender that serves the case. Returns those that got it right."""
    contenders = {}
    for name in (name for name in (OURS, *rivals) if name in suite.contenders):
        with _noting_failure(timings, name):
            if (contender := suite.contenders[name](case)) is None:
                continue
            error, correct = case.check(contender, is_ours=name == OURS)
            timings[name] = Timing(error=error) if correct else Timing(problem=f"wrong result (error {error:.2g})")
            if correct:
                contenders[name] = contender
    return contenders


def _time_on_gpu(
    case: Case, contenders: dict[str, Contender], timings: dict[str, Timing], repeats: int
) -> dict[str, Contender]:
    """Fills in the graphs' times. Returns the contenders that could be captured."""
    graphs = {}
    for name, contender in contenders.items():
        with _noting_failure(timings, name):
            graphs[name] = timing.capture(contender, case.layers)
    for name, time in timing.graph_times(graphs, case.layers, repeats, case.reset).items():
        timings[name].us = time.median
    return {name: contenders[name] for name in graphs}


@contextmanager
def _noting_failure(timings: dict[str, Timing], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as failure:  # one library's failure must not cost the others their figures
        kind = _CANNOT_SERVE if isinstance(failure, CannotServe) else type(failure).__name__
        timings[name] = Timing(problem=f"{kind}: {str(failure)[:300]}")
        failure.__traceback__ = None  # from Python 3.12 on, a cycle through it would keep the case's tensors
