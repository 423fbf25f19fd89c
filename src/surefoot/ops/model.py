"""A model as one GPU of a server sees it. Each operator reads its specs off this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch


class AttentionLayer(NamedTuple):
    q_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False


class Fp8Weights(NamedTuple):
    block_scales: bool  # else one scale for the tensor, or for each row
    fp8_inputs: bool


class LinearLayer(NamedTuple):
    n: int
    k: int
    fp8: Fp8Weights | None = None  # else the weights have the model's dtype


@dataclass(frozen=True)
class Model:
    family: str  # the text model's model_type
    attention: Mapping[AttentionLayer, int]  # how many layers there are of each kind, in order of first use
    vocab: int
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    page_size: int = 16
    batch_invariant: bool = False
    notes: tuple[str, ...] = ()  # whole sentences, to be printed as warnings
    dtype_source: str = "given"
    kv_dtype_source: str = "given"
    chunk: int | None = None  # the tokens in a chunk, if attention is chunked
    vllm_flags: tuple[str, ...] = ()  # what vLLM must be started with
    linear: Mapping[LinearLayer, int] = field(default_factory=dict)  # counted like ``attention``
    unread_linear: tuple[str, ...] = ()  # what is not in ``linear``, each as a phrase with the reason
    also: tuple["Model", ...] = ()  # the other ways in which it may be run, whose kernels are wanted too
