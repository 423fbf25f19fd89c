"""The standard cases, those of MLA and of other shapes, and the sweeps."""

from collections.abc import Callable

from surefoot.ops.attention.bench import workloads
from surefoot.ops.attention.bench.case import AttentionCase, SweepCases
from surefoot.ops.attention.bench.contenders import CONTENDERS, surefoot_planned
from surefoot.ops.attention.bench.workloads import AttentionWorkload
from surefoot.ops.benchmark import Effort, Suite

# With one rival, a cliff is a time relative to that one's.
_BESIDE_FA3 = {name: CONTENDERS[name] for name in ("surefoot", "surefoot-invariant", "fa3")}


def _plan(case: AttentionCase) -> Callable[[], None]:
    attention, batch = surefoot_planned(case)
    return lambda: attention.plan(batch)


def _by_group(workload: AttentionWorkload) -> str:
    return workload.group


SUITES = (
    Suite(workloads.declared(), AttentionCase, CONTENDERS, _plan),
    Suite(workloads.sweep(), AttentionCase, CONTENDERS, _plan, on_request=True),
    Suite(workloads.mla(), AttentionCase, CONTENDERS, _plan, on_request=True, summary_row=_by_group),
    Suite(workloads.declared("shapes"), AttentionCase, CONTENDERS, _plan, on_request=True, summary_row=_by_group),
    Suite(
        workloads.speculative(),
        SweepCases("cuda"),
        _BESIDE_FA3,
        on_request=True,
        effort=lambda _: Effort(repeats=5, host_time=False),
        summary_row=_by_group,
        cliff=1.05,
    ),
)
