"""The cases for a GPU, and those for the CPU."""

from functools import partial

from surefoot.ops.benchmark import Effort, Suite
from surefoot.ops.moe.bench import contenders, vllm_humming, workloads
from surefoot.ops.moe.bench.case import ExpertsCase
from surefoot.ops.moe.bench.workloads import ExpertsWorkload

_OURS = {"surefoot": contenders.surefoot, "surefoot-two-calls": contenders.surefoot_two_calls}


def _effort(workload: ExpertsWorkload) -> Effort:
    """Host time takes hundreds of calls, and does not depend on their length."""
    return Effort() if workload.tokens == 1 else Effort(repeats=7, host_time=False)


def _by_token_count(workload: ExpertsWorkload) -> str:
    return f"{workload.group} at {workload.tokens}"


SUITES = (
    Suite(
        workloads.on_gpu(),
        partial(ExpertsCase, device="cuda"),
        _OURS | {"vllm-triton": contenders.vllm_triton, "vllm-humming": vllm_humming.contender},
        effort=_effort,
        summary_row=_by_token_count,
    ),
    Suite(
        workloads.on_cpu(),
        partial(ExpertsCase, device="cpu"),
        _OURS | {"pytorch": contenders.pytorch},
        on_cpu=True,
        on_request=True,
        summary_row=_by_token_count,
    ),
)
