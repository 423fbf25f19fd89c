"""The cases: those declared in workloads.json, the cold start, and a sweep of decode steps."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources
from itertools import product
from typing import Any, NamedTuple

import torch

from surefoot.errors import InputError

CPU_GROUP = "cpu"
_ON_REQUEST = ("sweep", CPU_GROUP)  # groups that run only when named
_SWEEP_BATCHES = (1, 3, 8, 17, 32, 70, 128, 256, 512)
_SWEEP_CONTEXTS = (128, 512, 2048, 8192, 32768, 131072)
_SWEEP_MOST_KEYS = 2_300_000  # 9 GB for each layer


@dataclass(frozen=True)
class AttentionWorkload:
    name: str
    group: str
    heads: tuple[int, int, int]  # query heads, KV heads, head dim
    requests: tuple[tuple[int, int, int], ...]  # count, new tokens, total tokens
    window: int | None = None
    kv_dtype: torch.dtype = torch.bfloat16
    page_size: int = 16
    like_vllm: bool = False  # its cache layout, and limits far above the batch

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each request's new and total tokens."""
        return [(new, total) for count, new, total in self.requests for _ in range(count)]

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_dtype.itemsize == 1

    @property
    def bytes_moved(self) -> int:
        """Each visible key and value read once, the queries read and the output written."""
        q_heads, kv_heads, head_dim = self.heads
        keys = sum(min(total, (self.window or total) + new - 1) for new, total in self.lengths)
        tokens = sum(new for new, _ in self.lengths)
        return 2 * head_dim * (keys * kv_heads * self.kv_dtype.itemsize + tokens * q_heads * 2)

    @property
    def flops(self) -> int:
        """Of the two products, over the pairs that the mask lets through."""
        q_heads, _, head_dim = self.heads
        seen = (
            min(keys, self.window or keys) for new, total in self.lengths for keys in range(total - new + 1, total + 1)
        )
        return 4 * q_heads * head_dim * sum(seen)


class Mode(NamedTuple):
    """One row's sampling parameters. A temperature of 0 is greedy."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class SamplingWorkload:
    name: str
    group: str
    vocab: int
    rows: int
    modes: tuple[Mode, ...]  # the rows take them in turn
    logits: str = "zipf"  # one of `sampling_logits.KINDS`
    dtype: torch.dtype = torch.float32

    @property
    def bytes_moved(self) -> int:
        return self.dtype.itemsize * self.rows * self.vocab

    @property
    def flops(self) -> int:
        return 0


@dataclass(frozen=True)
class ColdStart:
    """From ``import surefoot`` to the first results, in a new process that has only a bundle."""

    name: str = "cold-start"
    group: str = "start-up"
    bytes_moved: int = 0
    flops: int = 0


Workload = AttentionWorkload | SamplingWorkload | ColdStart


def declared() -> list[Workload]:
    cases = json.loads(resources.files(__package__).joinpath("workloads.json").read_text(encoding="utf-8"))
    attention = [
        AttentionWorkload(
            case["name"],
            case["group"],
            tuple(case["heads"]),
            tuple(map(tuple, case["requests"])),
            case.get("window"),
            getattr(torch, case.get("kv_dtype", "bfloat16")),
        )
        for case in cases["attention"]
    ]
    sampling = [
        _sampling_workload(f"{name}-{rows}", group, rows, shared | case)
        for group, shared in cases["sampling"]["groups"].items()
        for name, case in shared["cases"].items()
        for rows in shared["batches"]
    ]
    return [*attention, *sampling]


def _sampling_workload(name: str, group: str, rows: int, case: dict[str, Any]) -> SamplingWorkload:
    modes = tuple(Mode(**mode) for mode in case["modes"])
    dtype = getattr(torch, case.get("dtype", "float32"))
    return SamplingWorkload(name, group, case["vocab"], rows, modes, case.get("logits", "zipf"), dtype)


def sweep() -> list[Workload]:
    """Decode steps of every size, as a server would run them."""
    return [
        AttentionWorkload(f"sweep-{batch}x{context}", "sweep", (32, 8, 128), ((batch, 1, context),), like_vllm=True)
        for batch, context in product(_SWEEP_BATCHES, _SWEEP_CONTEXTS)
        if batch * context <= _SWEEP_MOST_KEYS
    ]


def select(patterns: Sequence[str]) -> list[Workload]:
    unnamed = [group for group in _ON_REQUEST if not any(pattern.startswith(group) for pattern in patterns)]
    cases = [case for case in (*declared(), ColdStart(), *sweep()) if case.group not in unnamed]

    def matches(case: Workload, pattern: str) -> bool:
        return fnmatchcase(case.name, pattern) or case.group == pattern

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise InputError(f"--case {pattern!r} matches none of: {', '.join(case.name for case in cases)}.")
    return [case for case in cases if any(matches(case, pattern) for pattern in patterns)]
