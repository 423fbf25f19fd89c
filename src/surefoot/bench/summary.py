"""Surefoot beside the best rival of each case, for suites with too many cases to read one by one.

``python -m surefoot.bench.summary FILE...`` summarises the saved lines of one or more ``surefoot bench --json``.
"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from surefoot.bench import report, workloads
from surefoot.bench.runner import Result, Timing
from surefoot.ops.benchmark import OURS

_INVARIANT = f"{OURS}-invariant"
_WORST_CASES = 10
_LEGEND = """
Summary. Speed-up is the fastest rival's time over Surefoot's, in the cases that both served. Invariant is that mode's
time over the default's. Error is the larger of the two modes' over the most accurate rival's. Means are geometric."""


def print_summaries(results: Sequence[Result], to_stderr: bool = False) -> None:
    console = report.plain_console(to_stderr)
    for suite in workloads.suites():
        if suite.summary_row is None:
            continue
        row_of = {workload.name: suite.summary_row(workload) for workload in suite.workloads}
        timed = [result for result in results if result.case in row_of and _times(result)]
        rows = defaultdict(list)
        for result in timed:
            rows[row_of[result.case]].append(result)
        if rows:
            by_group = all(row_of[workload.name] == workload.group for workload in suite.workloads)
            console.print(_LEGEND, _means("group" if by_group else "tokens", rows), sep="\n")
        compared = sorted(filter(_speed_up, timed), key=lambda result: _speed_up(result) or 0)
        if compared:
            console.print(*_slowest(compared, suite.cliff), sep="\n")


def read(lines: Iterable[str]) -> Iterator[Result]:
    for fields in map(json.loads, lines):
        yield Result(**fields | {"timings": {name: Timing(**each) for name, each in fields["timings"].items()}})


def _means(first_heading: str, rows: dict[str, list[Result]]) -> Table:
    mean = statistics.geometric_mean
    columns: Sequence[tuple[str, Callable[[Result], float | None], Callable[[list[float]], float]]] = (
        ("speed-up", _speed_up, mean),
        ("lowest", _speed_up, min),
        ("invariant", _invariant_time, mean),
        ("highest", _invariant_time, max),
        ("highest error", _relative_error, max),
        ("host µs", _host_time, statistics.median),
        ("highest", _host_time, max),
    )
    table = _table(first_heading, "compared", *(heading for heading, _, _ in columns))
    for label, results in rows.items():
        figures = (([*filter(None, map(measure, results))], combine) for _, measure, combine in columns)
        compared = f"{sum(_speed_up(result) is not None for result in results)} of {len(results)}"
        table.add_row(label, compared, *(f"{combine(values):.2f}" if values else "" for values, combine in figures))
    return table


def _slowest(results: Sequence[Result], cliff: float | None) -> Iterator[str | Table]:
    """Of results that begin with the slowest: a few, or all past the suite's ``cliff``."""
    if cliff:
        slow = [result for result in results if _times(result)[OURS] > cliff * min(_rivals_times(result).values())]
        yield f"\n{len(slow)} of {len(results)} cases take over {cliff} times as long as the fastest rival, in µs."
    else:
        slow = list(results[:_WORST_CASES])
        yield "\nThe cases with the lowest speed-up, in µs."
    if slow:
        yield _beside_fastest(slow)


def _beside_fastest(results: Sequence[Result]) -> Table:
    table = _table("case", OURS, "fastest rival", "its time", "time relative to it")
    for result in results:
        ours, rivals = _times(result)[OURS], _rivals_times(result)
        name = min(rivals, key=rivals.__getitem__)
        table.add_row(result.case, f"{ours:.1f}", name, f"{rivals[name]:.1f}", f"{ours / rivals[name]:.2f}")
    return table


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _times(result: Result) -> dict[str, float]:
    return {name: timing.us for name, timing in result.timings.items() if timing.us}


def _rivals_times(result: Result) -> dict[str, float]:
    return {name: time for name, time in _times(result).items() if not name.startswith(OURS)}


def _speed_up(result: Result) -> float | None:
    return min(filter(None, (report.speed_up(result, rival) for rival in _rivals_times(result))), default=None)


def _invariant_time(result: Result) -> float | None:
    return report.speed_up(result, _INVARIANT)


def _relative_error(result: Result) -> float | None:
    errors = {name: timing.error for name, timing in result.timings.items() if timing.error}
    ours = [error for name, error in errors.items() if name.startswith(OURS)]
    theirs = [error for name, error in errors.items() if not name.startswith(OURS)]
    return max(ours) / min(theirs) if ours and theirs else None


def _host_time(result: Result) -> float | None:
    return result.timings[OURS].host_us


if __name__ == "__main__":
    print_summaries([each for name in sys.argv[1:] for each in read(Path(name).read_text("utf-8").splitlines())])
