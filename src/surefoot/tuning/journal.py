"""The trials of one subject so far, kept in the cache so that an interrupted run resumes."""

import math
from contextlib import suppress
from pathlib import Path

from surefoot.runtime import files
from surefoot.tuning.subject import Trial
from surefoot.tuning.table import Key
from surefoot.tuning.timing import Time


class Journal:
    """It only saves time: one that cannot be read is empty, and one that cannot be written is forgotten."""

    def __init__(self, folder: Path, key: Key, fresh: bool) -> None:
        self._path = folder / "trials-v1" / f"{key.digest()}.json"
        self.outcomes: dict[str, Trial | str] = {}  # the times, or what went wrong
        if not fresh:
            with suppress(OSError, ValueError, OverflowError, TypeError, AttributeError):
                self.outcomes = {name: _parse(each) for name, each in files.read_json(self._path).items()}

    def record(self, name: str, outcome: Trial | str) -> None:
        self.outcomes[name] = outcome
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            files.write_json(self._path, self.outcomes)


def _parse(outcome: str | list[list[list[float]]]) -> Trial | str:
    if isinstance(outcome, str):
        return outcome
    trial = Trial(*([Time(*map(float, time)) for time in times] for times in outcome))
    times = [value for each in (*trial.default, *trial.candidate) for value in each]
    if not 0 < len(trial.default) == len(trial.candidate) or not all(0 < value < math.inf for value in times):
        raise ValueError
    return trial
