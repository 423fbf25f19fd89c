"""The parameters of the attention kernels, shared by the host and the device. Strides count elements."""

from typing import Any, NamedTuple

# Each is a Type when declared, a number when launched, and a Triton value in a kernel.
Pointer = Any
Int = Any
Float = Any

#: No request has more keys or packed query rows, so two of them can be added in 32 bits. As a window it hides nothing.
LONGEST = 1 << 30
#: int32 fields in the records of a work list.
COUNTS_FIELDS, CUT_FIELDS, TILE_FIELDS, SPLIT_FIELDS = 4, 2, 8, 5


class Rows(NamedTuple):
    """A ``[tokens, heads, head_dim]`` tensor."""

    base: Pointer
    token_stride: Int
    head_stride: Int


class Lse(NamedTuple):
    """A float32 ``[tokens, heads]`` tensor."""

    base: Pointer
    token_stride: Int


class Extent(NamedTuple):
    tokens: Int
    heads: Int  # KV heads, wherever there are two kinds


class Pool(NamedTuple):
    """K or V, ``[pages, page_size, kv_heads, head_dim]``. The real value is the stored one times the scale."""

    base: Pointer
    page_stride: Int
    slot_stride: Int
    head_stride: Int
    scale: Float
    scale_tensor: Pointer  # optional; replaces `scale`


class Table(NamedTuple):
    """The block table, with the bounds that keep junk in it harmless."""

    base: Pointer
    stride: Int
    requests: Int
    pages: Int  # in the cache
    capacity: Int  # slots that one row can address


class Scoring(NamedTuple):
    scale: Float
    softcap: Float
    sinks: Pointer  # optional
    slopes: Pointer


class Visibility(NamedTuple):
    causal: Int
    window: Int


class Requests(NamedTuple):
    cu_seqlens_q: Pointer
    seq_lens: Pointer
    kv_starts: Pointer  # optional
    requests: Int
    max_tokens: Int
    group: Int  # query heads per KV head
    decode_rows: Int  # a request with at most this many packed rows goes to the decode lane


class Lane(NamedTuple):
    """One work list in the workspace, and the room for its partial results."""

    counts: Pointer
    cuts: Pointer
    tiles: Pointer
    splits: Pointer
    partial_out: Pointer  # float32 [slots, kv_heads, ROWS, head_dim]
    partial_lse: Pointer  # float32 [slots, kv_heads, ROWS], base 2
    workers: Int
    split_every: Int  # only every n-th cut may fall inside a tile


class Recipe(NamedTuple):
    """How to plan a lane. Costs count blocks of keys."""

    tile_ends: Pointer  # scratch: running total of tiles, by request
    cost_ends: Pointer  # scratch: running total of cost, by tile
    max_tiles: Int
    rows: Int
    keys: Int
    tile_cost: Int  # of starting and finishing a tile
    least_piece: Int


class Strays(NamedTuple):
    """The prefill lane, given to the decode kernel when a hint has skipped the prefill launch."""

    counts: Pointer  # optional
    tiles: Pointer
    parts: Int  # decode tiles per prefill tile


class Slots(NamedTuple):
    base: Pointer
    wide: Int  # int64 entries, not int32
    page_size: Int
    capacity: Int


class PlanConstants(NamedTuple):
    BLOCK: int
    PDL: bool


class AttendConstants(NamedTuple):
    HEAD_DIM: int
    DIMS: int  # HEAD_DIM, padded to a power of two
    GROUP: int
    PAGE_SIZE: int  # 0: a request has one page, of any size
    ROWS: int
    KEYS: int
    SOFTCAP: bool
    ALIBI: bool
    ADOPTS: bool  # takes `Strays`
    PDL: bool


class FinishConstants(NamedTuple):
    HEAD_DIM: int
    DIMS: int
    GROUP: int
    DECODE_ROWS: int
    PREFILL_ROWS: int
    VECTORS: int  # heads' worth of partial results that a program loads at once
    PDL: bool


class AppendConstants(NamedTuple):
    HEAD_DIM: int
    DIMS: int
    TOKENS: int
    HEADS: int
    LARGEST: float  # that the cache can hold
    PDL: bool


class MergeConstants(NamedTuple):
    HEAD_DIM: int
    DIMS: int
    ROWS: int
    PDL: bool
