"""The kernels' parameters, and the numbers that host and kernels agree on. It imports nothing heavy."""

from typing import Any, NamedTuple

#: What `combine_pairs` computes.
PAIRWISE = SILU, GELU, GELU_TANH, ADD = "silu", "gelu", "gelu_tanh", "add"


class Rows(NamedTuple):
    """``[tokens, heads, width]``. A matrix has one head."""

    base: Any
    token_stride: Any
    head_stride: Any


class Shape(NamedTuple):
    tokens: Any
    heads: Any
    width: Any


class Results(NamedTuple):
    """Contiguous, and of the inputs' shape. Both are optional."""

    out: Any
    sums: Any


class NormWeight(NamedTuple):
    base: Any  # optional
    wide: Any  # in its place, one of float32
    offset: Any  # added to it: 1 for Gemma
    eps: Any


class Angles(NamedTuple):
    cos: Any  # [rows, pairs]
    sin: Any
    stride: Any  # of a row of either
    rows: Any
    pairs: Any  # that are rotated: half the rotary dimension
    positions: Any  # each token's row. Optional: without them a token has its own


class HeadCounts(NamedTuple):
    q: Any
    kv: Any
    slots: Any  # how many tokens have one


class NormConstants(NamedTuple):
    ROWS: int
    WIDTH: int
    PDL: bool


class PairwiseConstants(NamedTuple):
    OPERATION: int  # its place in PAIRWISE
    WIDTH: int
    PDL: bool


class RopeConstants(NamedTuple):
    HEADS: int
    BLOCK_D: int
    INTERLEAVED: bool  # a pair is two neighbours, as in GPT-J. Otherwise they are half the rotary dimension apart
    LARGEST: float  # of the cache's type
    PDL: bool
