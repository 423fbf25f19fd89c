"""What the start-up log says of a model: which layers are ours, and why the others are not."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from vllm.logger import init_logger

from surefoot.errors import printable

_logger = init_logger("vllm.surefoot")
_NAMES_SHOWN = 4


class Verdict(NamedTuple):
    """On a 4-bit layer, which is decided while it is built."""

    format: str
    reason: str | None  # for leaving it


class Report:
    def __init__(self) -> None:
        self.served: Counter[str] = Counter()  # by kind
        self.fused: Counter[str] = Counter()
        self.left: defaultdict[str, list[str]] = defaultdict(list)  # the modules' names, by the reason
        self.may_use_flashinfer = self.has_mamba = False

    def leave(self, name: str, reason: str, may_use_flashinfer: bool = False) -> None:
        self.left[reason].append(name)
        self.may_use_flashinfer |= may_use_flashinfer

    def log(self, model: str) -> None:
        """Only the first rank of a node speaks."""
        _logger.info_once("Surefoot serves in %s: %s", model, _counted(self.served) or "nothing")
        if self.fused:
            _logger.info_once("Surefoot fuses in %s: %s", model, _counted(self.fused))
        for reason, names in self.left.items():
            patterns = list(dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in names))
            shown = ", ".join(patterns[:_NAMES_SHOWN]) + " and others" * (len(patterns) > _NAMES_SHOWN)
            _logger.info_once("Surefoot leaves to vLLM %s (%d): %s", printable(shown), len(names), reason)


def log_first_configs(setting: str) -> None:
    _logger.info_once("Surefoot turns off Triton's autotuner for the Mamba layers. %s=0 keeps it.", setting)


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{kind} ({count})" for kind, count in counts.items())
