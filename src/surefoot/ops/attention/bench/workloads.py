"""Attention's workloads: those declared in workloads.json, and the sweeps of decode steps and of drafts."""

import json
from dataclasses import dataclass, replace
from importlib import resources
from itertools import product
from typing import Any

import torch

_SWEEP_BATCHES = (1, 3, 8, 17, 32, 70, 128, 256, 512)
_SWEEP_CONTEXTS = (128, 512, 2048, 8192, 32768, 131072)
_SWEEP_MOST_KEYS = 2_300_000  # 9 GB for each layer

_DRAFT_KV_HEADS = {4: 8, 7: 4, 8: 8, 16: 4}  # by GQA ratio
_DRAFT_TOKENS = (1, 2, 4, 5, 8, 16)  # times the ratio, these fill tiles of 16 to 256 rows or just overflow one
_DRAFT_BATCHES = (1, 3, 8, 17, 32)
_DRAFT_CONTEXTS = (2048, 8192, 24576, 65536)
_BESIDE_DRAFTS = {"alone": (), "chunk": ((1, 512, 4096),)}


@dataclass(frozen=True)
class AttentionWorkload:
    name: str
    group: str
    heads: tuple[int, int, int]  # query heads, KV heads, head dim
    requests: tuple[tuple[int, int, int], ...]  # count, new tokens, total tokens
    window: int | None = None
    kv_dtype: torch.dtype = torch.bfloat16
    page_size: int | None = 16  # None is ragged K and V
    like_vllm: bool = False  # its cache layout, and limits far above the batch
    causal: bool = True
    v_head_dim: int | None = None
    latent: bool = False  # V is K's first columns, as in MLA
    v_offset: int = 0  # columns that lie before V's in each head, where V is a slice of a projection's output

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.heads[2]

    @property
    def is_plain(self) -> bool:
        """Causal, over pages, and with a V like K."""
        return self.causal and self.page_size is not None and self.value_dim == self.heads[2]

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Each request's new and total tokens."""
        return [(new, total) for count, new, total in self.requests for _ in range(count)]

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_dtype.itemsize == 1

    @property
    def bytes_moved(self) -> int:
        """Each visible key and value read once, the queries read and the output written. A latent is both."""
        q_heads, kv_heads, head_dim = self.heads
        keys = sum(min(total, (self.window or total) + new - 1) for new, total in self.lengths)
        tokens = sum(new for new, _ in self.lengths)
        cached = head_dim if self.latent else head_dim + self.value_dim
        return keys * kv_heads * cached * self.kv_dtype.itemsize + tokens * q_heads * (head_dim + self.value_dim) * 2

    @property
    def flops(self) -> int:
        """Of the two products, over the pairs that the mask lets through."""
        q_heads, _, head_dim = self.heads
        seen = (
            min(keys, self.window or keys) if self.causal else total
            for new, total in self.lengths
            for keys in range(total - new + 1, total + 1)
        )
        return 2 * q_heads * (head_dim + self.value_dim) * sum(seen)


def declared(section: str = "cases") -> list[AttentionWorkload]:
    text = resources.files(__package__).joinpath("workloads.json").read_text(encoding="utf-8")
    return [_from_json(**case) for case in json.loads(text)[section]]


def _from_json(heads: Any, requests: Any, kv_dtype: str = "bfloat16", **others: Any) -> AttentionWorkload:
    requests = tuple(map(tuple, requests))
    return AttentionWorkload(heads=tuple(heads), requests=requests, kv_dtype=getattr(torch, kv_dtype), **others)


def mla() -> list[AttentionWorkload]:
    """Those declared, and then each one with a latent again, over an fp8 cache."""
    cases, group = declared("mla"), "mla-fp8"
    return cases + [
        replace(each, name=each.name.replace(each.group, group), group=group, kv_dtype=torch.float8_e4m3fn)
        for each in cases
        if each.latent
    ]


def sweep() -> list[AttentionWorkload]:
    """Decode steps of every size, as a server would run them."""
    return [
        AttentionWorkload(f"sweep-{batch}x{context}", "sweep", (32, 8, 128), ((batch, 1, context),), like_vllm=True)
        for batch, context in product(_SWEEP_BATCHES, _SWEEP_CONTEXTS)
        if batch * context <= _SWEEP_MOST_KEYS
    ]


def speculative() -> list[AttentionWorkload]:
    """Steps that verify drafts, alone and beside a chunk of a prefill."""
    return [
        AttentionWorkload(
            f"speculative-{kind}-gqa{ratio}-{batch}x{new}x{context}",
            f"speculative-{kind}-gqa{ratio}",
            (ratio * kv_heads, kv_heads, 128),
            ((batch, new, context), *beside),
            like_vllm=True,
        )
        for kind, beside in _BESIDE_DRAFTS.items()
        for ratio, kv_heads in _DRAFT_KV_HEADS.items()
        for batch, new, context in product(_DRAFT_BATCHES, _DRAFT_TOKENS, _DRAFT_CONTEXTS)
    ]
