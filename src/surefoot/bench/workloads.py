"""The workloads that a run may choose from: every operator's, and the cold start."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple

from surefoot.errors import InputError
from surefoot.ops import operators
from surefoot.ops.benchmark import Suite, Workload

_MOST_NAMES = 60  # of a group, in a message


@dataclass(frozen=True)
class ColdStart:
    """From ``import surefoot`` to the first results, in a new process that has only a bundle."""

    name: str = "cold-start"
    group: str = "start-up"
    bytes_moved: int = 0
    flops: int = 0


class Entry(NamedTuple):
    workload: Workload
    suite: Suite | None  # None for the cold start

    @property
    def on_cpu(self) -> bool:
        return self.suite is not None and self.suite.on_cpu


def suites() -> list[Suite]:
    return [suite for operator in operators() for suite in operator.benchmarks()]


def select(patterns: Sequence[str]) -> list[Entry]:
    def is_offered(workload: Workload, suite: Suite) -> bool:
        return not suite.on_request or any(pattern.startswith(workload.group.split("-")[0]) for pattern in patterns)

    def matches(entry: Entry, pattern: str) -> bool:
        return fnmatchcase(entry.workload.name, pattern) or entry.workload.group == pattern

    entries = [Entry(each, suite) for suite in suites() for each in suite.workloads if is_offered(each, suite)]
    entries.append(Entry(ColdStart(), None))
    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in entries):
            raise InputError(f"--case {pattern!r} matches none of: {', '.join(_names(entries))}.")
    return [entry for entry in entries if any(matches(entry, pattern) for pattern in patterns)]


def _names(entries: Sequence[Entry]) -> Iterator[str]:
    for group, members in groupby(entries, key=lambda entry: entry.workload.group):
        names = [entry.workload.name for entry in members]
        yield from names if len(names) <= _MOST_NAMES else [f"the group {group} ({names[0]} to {names[-1]})"]
