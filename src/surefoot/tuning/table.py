"""Stored tuning results: one JSON file in the cache folder, which may be copied into a bundle.

{"format": "surefoot-tuning", "version": 1, "results": {gpu: {kernel: {bucket: result}}}}
"""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from surefoot import settings
from surefoot.runtime import files
from surefoot.runtime.cache import writable_cache_dir

FORMAT = "surefoot-tuning"
VERSION = 1
FILE = f"tuning-v{VERSION}.json"

Results = dict[str, dict[str, dict[str, Any]]]


class Key(NamedTuple):
    gpu: str
    kernel: str  # its name, and a hash of its source and its candidates
    bucket: str

    def digest(self) -> str:
        """For the names of files."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


class Result(NamedTuple):
    winner: str  # only ever compared with the candidates' names, so a table cannot make anything else run
    us: float
    default_us: float | None  # None if the default could not run

    def describe(self) -> str:
        default = "could not run" if self.default_us is None else f"took {self.default_us:.1f}"
        return f"{self.us:.1f} µs, and the default {default}"


def folders() -> tuple[Path, ...]:
    return *settings.BUNDLE.get(), settings.CACHE_DIR.get()


def look_up(key: Key) -> tuple[Result, Path] | None:
    """From the first bundle that has it, else from the cache."""
    for folder in folders():
        if result := results_in(folder).get(key):
            return result, folder / FILE
    return None


class Turn(NamedTuple):
    """The right to tune one key. Of the processes that share a cache folder, one has it at a time."""

    key: Key
    folder: Path

    def earlier(self) -> tuple[Result, Path] | None:
        """What another process found while this one waited."""
        result = results_in(self.folder).get(self.key)
        return result and (result, self.folder / FILE)

    def save(self, result: Result) -> None:
        try:
            with files.locked_if_possible(self.folder / "locks" / FILE):
                add_to(self.folder, {self.key: result})
        except OSError as error:
            warnings.warn(f"A tuning result could not be saved in {self.folder}: {files.reason(error)}.", stacklevel=2)


@contextmanager
def turn_to_tune(key: Key, patience: float = 300) -> Iterator[Turn]:
    """A process that has been stopped holds up the others for ``patience`` seconds at most."""
    folder = writable_cache_dir()
    with files.locked_if_possible(folder / "locks" / f"tune-{key.digest()}", patience):
        yield Turn(key, folder)


def results_in(folder: Path) -> dict[Key, Result]:
    """A table that cannot be read counts as empty, with a warning."""
    try:
        results = _read(folder / FILE)
    except (OSError, ValueError) as error:
        warnings.warn(f"The tuning table {folder / FILE} is ignored: {files.reason(error)}.", stacklevel=2)
        return {}
    return {
        Key(gpu, kernel, bucket): Result(found["winner"], found["us"], found["default_us"])
        for gpu, kernels in results.items()
        for kernel, buckets in kernels.items()
        for bucket, found in buckets.items()
    }


def add_to(folder: Path, added: Mapping[Key, Result]) -> None:
    """The caller keeps other writers out. A damaged table is replaced."""
    try:
        results = _read(folder / FILE)
    except ValueError:
        results = {}
    for (gpu, kernel, bucket), result in added.items():
        results.setdefault(gpu, {}).setdefault(kernel, {})[bucket] = result._asdict()
    table = {"format": FORMAT, "version": VERSION, "results": results}
    files.write(folder / FILE, json.dumps(table, indent=1, sort_keys=True).encode() + b"\n")


def _read(path: Path) -> Results:
    """Empty if there is no table, and a ValueError if it is damaged."""
    if not os.path.exists(path):
        return {}
    try:
        table = json.loads(files.read(path))
        if (table["format"], table["version"]) != (FORMAT, VERSION):
            raise ValueError(f"it is not version {VERSION} of Surefoot's format")
        results: Results = table["results"]
        for result in (each for kernels in results.values() for kernel in kernels.values() for each in kernel.values()):
            typed = isinstance(result["winner"], str) and isinstance(result["us"], float)
            if not typed or not isinstance(result["default_us"], float | None):
                raise TypeError
    except (TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("it is damaged") from None
    return results
