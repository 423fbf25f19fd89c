"""Stored tuning results: one JSON file in the cache folder, which may be copied into a bundle.

{"format": "surefoot-tuning", "version": 1, "results": {gpu: {kernel: {bucket: result}}}}
"""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator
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


class Result(NamedTuple):
    winner: str  # only ever compared with the candidates' names, so a table cannot make anything else run
    us: float
    default_us: float | None  # None if the default could not run

    def describe(self) -> str:
        default = "could not run" if self.default_us is None else f"took {self.default_us:.1f}"
        return f"{self.us:.1f} µs, and the default {default}"


def look_up(key: Key) -> tuple[Result, Path] | None:
    """From the first bundle that has it, else from the cache."""
    for folder in (*settings.BUNDLE.get(), settings.CACHE_DIR.get()):
        if result := _result_in(folder, key):
            return result, folder / FILE
    return None


class Turn(NamedTuple):
    """The right to tune one key. Of the processes that share a cache folder, one has it at a time."""

    key: Key
    folder: Path

    def earlier(self) -> tuple[Result, Path] | None:
        """What another process found while this one waited."""
        result = _result_in(self.folder, self.key)
        return result and (result, self.folder / FILE)

    def save(self, result: Result) -> None:
        gpu, kernel, bucket = self.key
        try:
            with files.locked_if_possible(self.folder / "locks" / FILE):
                try:
                    results = _read(self.folder / FILE)
                except ValueError:
                    results = {}
                results.setdefault(gpu, {}).setdefault(kernel, {})[bucket] = result._asdict()
                table = {"format": FORMAT, "version": VERSION, "results": results}
                files.write(self.folder / FILE, json.dumps(table, indent=1, sort_keys=True).encode() + b"\n")
        except OSError as error:
            warnings.warn(f"A tuning result could not be saved in {self.folder}: {files.reason(error)}.", stacklevel=2)


@contextmanager
def turn_to_tune(key: Key) -> Iterator[Turn]:
    folder = writable_cache_dir()
    with files.locked_if_possible(folder / "locks" / f"tune-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"):
        yield Turn(key, folder)


def _result_in(folder: Path, key: Key) -> Result | None:
    try:
        found = _read(folder / FILE).get(key.gpu, {}).get(key.kernel, {}).get(key.bucket)
    except (OSError, ValueError) as error:
        warnings.warn(f"The tuning table {folder / FILE} is ignored: {files.reason(error)}.", stacklevel=2)
        return None
    return Result(found["winner"], found["us"], found["default_us"]) if found else None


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
