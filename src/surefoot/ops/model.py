"""A model as one GPU of a server sees it. Each operator reads its specs off this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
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


class ExpertsLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int
    gated: bool = True
    fp8: Fp8Weights | None = None


class Weights(Enum):
    """The kinds of format that a server treats differently."""

    DENSE = auto()
    FP8 = auto()
    FP8_WEIGHTS_ONLY = auto()
    FLOAT4 = auto()  # NVFP4 or MXFP4
    OTHER = auto()  # integers, a mix, or one that is not known


class Architecture(NamedTuple):
    """What decides a server's own kernels, and none of the operators'."""

    model_type: str = ""  # the config's outermost
    linear: Weights = Weights.DENSE
    experts: Weights | None = None  # if it has any
    has_mamba: bool = False
    has_gdn: bool = False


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
    experts: Mapping[ExpertsLayer, int] = field(default_factory=dict)  # likewise, both
    unread_experts: tuple[str, ...] = ()
    architecture: Architecture = field(default_factory=Architecture, compare=False)
    also: tuple["Model", ...] = ()  # the other ways in which it may be run, whose kernels are wanted too
