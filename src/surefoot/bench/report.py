"""The benchmark's results as tables."""

import statistics
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table

from surefoot.bench.runner import Result, Timing
from surefoot.ops.benchmark import OURS

_COMPUTE_BOUND = 100  # operations per byte, past which a case is rated in TFLOP/s


def plain_console(to_stderr: bool = False) -> Console:
    return Console(markup=False, highlight=False, width=240, stderr=to_stderr)


def print_tables(results: Sequence[Result]) -> None:
    console = plain_console()
    for group, members in groupby(results, key=lambda result: result.group):
        console.print(
            f"\n{group}: µs per call. A ratio is the rival's time over Surefoot's; above 1, Surefoot is faster."
        )
        console.print(_table(list(members)))


def problems(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        for name, timing in result.timings.items():
            if timing.problem and not timing.was_refused:
                yield f"{result.case}, {name}: {timing.problem}"


def rivals_in(results: Sequence[Result]) -> list[str]:
    return [name for name in dict.fromkeys(name for result in results for name in result.timings) if name != OURS]


def _table(results: list[Result]) -> Table:
    rivals = rivals_in(results)
    table = Table("case", box=box.SIMPLE_HEAD, show_edge=False)
    for heading in (OURS, "rate", "plan", "host", "wall", *rivals):
        table.add_column(heading, justify="right")
    for result in results:
        ours = result.timings[OURS]
        others = ("" if time is None else f"{time:.1f}" for time in (result.plan_us, ours.host_us, ours.wall_us))
        table.add_row(result.case, _time(ours), _rate(result), *others, *(_beside(result, name) for name in rivals))
    table.add_row("geometric mean", *[""] * 5, *(_mean_ratio(results, name) for name in rivals))
    return table


def _time(timing: Timing) -> str:
    if timing.us is not None:
        return f"{timing.us:.1f}"
    return "cannot serve" if timing.was_refused else "failed" if timing.problem else "not timed"


def _rate(result: Result) -> str:
    time = result.timings[OURS].us
    if time is None or not result.bytes_moved:
        return ""
    if result.flops > _COMPUTE_BOUND * result.bytes_moved:
        return f"{result.flops / time / 1e6:.0f} TFLOP/s"
    gigabytes = result.bytes_moved / time / 1e3
    return f"{gigabytes:.2f} GB/s" if gigabytes < 10 else f"{gigabytes / 1e3:.2f} TB/s"


def speed_up(result: Result, rival: str) -> float | None:
    ours, theirs = result.timings[OURS].us, result.timings.get(rival, Timing()).us
    return theirs / ours if ours and theirs else None


def _beside(result: Result, rival: str) -> str:
    if rival not in result.timings:
        return ""
    ratio = speed_up(result, rival)
    return _time(result.timings[rival]) + (f" ({ratio:.2f}x)" if ratio else "")


def _mean_ratio(results: list[Result], rival: str) -> str:
    ratios = [ratio for result in results if (ratio := speed_up(result, rival))]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""
