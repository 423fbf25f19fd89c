"""Runs one case: builds each contender, checks it, then times them all together."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch

from surefoot.bench import attention_contenders, sampling_contenders, timing
from surefoot.bench.attention_case import AttentionCase, Layer
from surefoot.bench.sampling_case import SamplingCase
from surefoot.bench.workloads import AttentionWorkload, Workload
from surefoot.errors import InputError

OURS = "surefoot"
_PLANS = 16  # in the graph that times them
_PACKAGES = {"fa3": "vllm", "vllm": "vllm", "flashinfer": "flashinfer", "pytorch": "torch"}  # by a name's first word


@dataclass
class Timing:
    us: float | None = None
    host_us: float | None = None
    error: float | None = None  # as the case's `check` measures it
    problem: str | None = None  # why there is no time


@dataclass
class Result:
    case: str
    group: str
    bytes_moved: int
    flops: int
    timings: dict[str, Timing]
    plan_us: float | None = None  # Surefoot's, once a step


def select_rivals(patterns: Sequence[str]) -> list[str]:
    rivals = [name for name in attention_contenders.CONTENDERS | sampling_contenders.CONTENDERS if name != OURS]
    installed = [name for name in rivals if importlib.util.find_spec(_PACKAGES[name.split("-")[0]])]
    for pattern in patterns:
        if pattern != "none" and not any(fnmatchcase(name, pattern) for name in installed):
            raise InputError(f"--rival {pattern!r} matches none of those installed: {', '.join(installed)}, or none.")
    return [name for name in installed if any(fnmatchcase(name, pattern) for pattern in patterns)]


def run(workload: Workload, rivals: Sequence[str], repeats: int) -> Result:
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    case: Any
    builders: Mapping[str, Callable[[Any], Layer | None]]
    if isinstance(workload, AttentionWorkload):
        case, builders = AttentionCase(workload), attention_contenders.CONTENDERS
    else:
        case, builders = SamplingCase(workload), sampling_contenders.CONTENDERS

    timings, graphs, contenders = {}, {}, {}
    for name in (name for name in (OURS, *rivals) if name in builders):
        try:
            if (contender := builders[name](case)) is None:
                continue
            error, correct = case.check(contender)
            if not correct:
                timings[name] = Timing(problem=f"wrong result (error {error:.2g})")
                continue
            graphs[name], contenders[name] = timing.capture(contender, case.layers), contender
            timings[name] = Timing(error=error)
        except Exception as failure:  # one library's failure must not cost the others their figures
            timings[name] = Timing(problem=f"{type(failure).__name__}: {str(failure)[:300]}")

    for name, time in timing.graph_times(graphs, case.layers, repeats, case.reset).items():
        timings[name].us = time
        timings[name].host_us = timing.host_time(contenders[name], case.layers, case.reset)
    plan_us = _plan_time(case, repeats) if isinstance(case, AttentionCase) and OURS in graphs else None
    return Result(workload.name, workload.group, workload.bytes_moved, workload.flops, timings, plan_us)


def _plan_time(case: AttentionCase, repeats: int) -> float:
    attention, batch = attention_contenders.surefoot_planned(case)
    graph = timing.capture(lambda _: attention.plan(batch), _PLANS)
    return timing.graph_times({OURS: graph}, _PLANS, repeats, case.reset)[OURS]
