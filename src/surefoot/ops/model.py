"""A model as one GPU of a server sees it. Each operator reads its specs off this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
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
    v_head_dim: int | None = None

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim


class Latent(NamedTuple):
    """MLA's low-rank projections, which every GPU has whole."""

    kv_rank: int
    rope_dim: int  # the key's columns that are rotated, and that all heads share
    q_rank: int | None  # None where the query is projected in one step


class Fp8Weights(NamedTuple):
    block_scales: bool  # else one scale for the tensor, or for each row
    fp8_inputs: bool


class FourBitWeights(NamedTuple):
    codes: str  # "nvfp4", "mxfp4" or "int4"
    group: int | None  # the columns with one scale; None is a whole row
    regroups: bool = False  # vLLM splits experts' groups where tensor parallelism would cut through them

    def suits(self, k: int) -> bool:
        return not self.group or not k % self.group


#: None is the model's dtype.
Format = Fp8Weights | FourBitWeights | None


class LinearLayer(NamedTuple):
    n: int
    k: int
    format: Format = None

    @property
    def cuts_a_group(self) -> bool:
        return isinstance(self.format, FourBitWeights) and not self.format.suits(self.k)


class ExpertsLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    width: int
    gated: bool = True
    format: Format = None


class Weights(Enum):
    """The kinds of format that a server treats differently."""

    DENSE = auto()
    FP8 = auto()
    FP8_WEIGHTS_ONLY = auto()
    FLOAT4 = auto()  # NVFP4 or MXFP4
    INT4 = auto()
    OTHER = auto()

    @classmethod
    def of(cls, format: Format) -> "Weights":
        if isinstance(format, FourBitWeights):
            return cls.INT4 if format.codes == "int4" else cls.FLOAT4
        return cls.DENSE if format is None else cls.FP8 if format.fp8_inputs else cls.FP8_WEIGHTS_ONLY


class Architecture(NamedTuple):
    """What decides a server's own kernels, and none of the operators'."""

    model_type: str = ""  # the config's outermost
    linear: frozenset[Weights] = frozenset()
    experts: frozenset[Weights] = frozenset()  # empty if it has none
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
    latent: Latent | None = None
    # MLA's layers under vLLM, which attend over ragged K/V: causally to new tokens, and with no mask to cached ones.
    prefill: Mapping[AttentionLayer, int] = field(default_factory=dict)
    tower: AttentionLayer | None = None  # a vision tower's, over ragged K/V with no mask
    linear: Mapping[LinearLayer, int] = field(default_factory=dict)  # counted like ``attention``
    unread_linear: tuple[str, ...] = ()  # what is not in ``linear``, each as a phrase with the reason
    experts: Mapping[ExpertsLayer, int] = field(default_factory=dict)  # likewise, both
    unread_experts: tuple[str, ...] = ()
    architecture: Architecture = field(default_factory=Architecture, compare=False)
    also: tuple["Model", ...] = ()  # the other ways in which it may be run, whose kernels are wanted too

    def without_tower(self) -> "Model":
        return replace(self, tower=None, also=tuple(other.without_tower() for other in self.also))
