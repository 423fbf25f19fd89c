"""The standard cases, the search for cliffs, and the cases for the CPU."""

from surefoot.ops.benchmark import Effort, Suite
from surefoot.ops.linear.bench import workloads
from surefoot.ops.linear.bench.case import Cases
from surefoot.ops.linear.bench.contenders import CONTENDERS, VLLM_CONTENDERS
from surefoot.ops.linear.bench.workloads import LinearWorkload

_LONG_FLOPS = 150_000_000_000  # 0.2 ms of an H100 in bfloat16
_TOKEN_RANGES = ((1, 16), (17, 64), (65, 256), (257, 1024), (1025, 8192))
_ON_GPU = CONTENDERS | VLLM_CONTENDERS


def _standard_effort(workload: LinearWorkload) -> Effort:
    """Host time takes hundreds of calls, and does not depend on their length."""
    return Effort(repeats=7, host_time=False) if workload.flops > _LONG_FLOPS else Effort()


def _cliffs_effort(workload: LinearWorkload) -> Effort:
    return Effort(repeats=3 if workload.flops > _LONG_FLOPS else 5, host_time=False)


def _by_token_count(workload: LinearWorkload) -> str:
    return f"{workload.matrix.format.name} at {workload.tokens}"


def _by_token_range(workload: LinearWorkload) -> str:
    least, most = next(each for each in _TOKEN_RANGES if workload.tokens <= each[1])
    return f"{workload.matrix.format.name} at {least} to {most}"


SUITES = (
    Suite(
        workloads.standard(),
        Cases("cuda", least_calls=4),
        _ON_GPU,
        effort=_standard_effort,
        summary_row=_by_token_count,
    ),
    Suite(
        workloads.cliffs(), Cases("cuda"), _ON_GPU, on_request=True, effort=_cliffs_effort, summary_row=_by_token_range
    ),
    Suite(
        workloads.on_cpu(),
        Cases("cpu", layers=2),
        CONTENDERS,
        on_cpu=True,
        on_request=True,
        summary_row=_by_token_count,
    ),
)
