"""The parameters of the attention kernels, shared by the host and the device. Strides count elements."""

from typing import Any, NamedTuple

# Each is a Type when declared, a number when launched, and a Triton value in a kernel.
Pointer = Any
Int = Any
Float = Any

#: No request has more keys or packed query rows, so two of them can be added in 32 bits. As a window it hides nothing.
MAX_SEQ_LEN = 1 << 30
#: int32 fields in the records of a work list.
COUNTS_FIELDS, TILE_FIELDS = 7, 12
#: The plan sorts a queue's items into this many classes of length.
CLASSES = 256


class HeadTensor(NamedTuple):
    """A ``[tokens, heads, head_dim]`` tensor."""

    base: Pointer
    token_stride: Int
    head_stride: Int


class Lse(NamedTuple):
    """A float32 ``[tokens, heads]`` tensor."""

    base: Pointer
    token_stride: Int


class Sizes(NamedTuple):
    tokens: Int
    heads: Int


class GqaSizes(NamedTuple):
    tokens: Int
    heads: Int  # KV heads
    group: Int  # query heads per KV head, with what `fast_div` needs to divide by it
    group_multiplier: Int
    group_shift: Int


class CacheTensor(NamedTuple):
    """K or V, ``[pages, page_size, kv_heads, head_dim]``."""

    base: Pointer
    page_stride: Int
    slot_stride: Int
    head_stride: Int


class Scale(NamedTuple):
    """Of K or V. The real value is the stored one times this."""

    number: Float
    tensor: Pointer  # optional; replaces the number


class BlockTable(NamedTuple):
    """The block table, with the bounds that keep junk in it harmless."""

    base: Pointer
    stride: Int
    requests: Int
    pages: Int  # in the cache
    capacity: Int  # slots that one row can address
    page_size: Int  # MAX_SEQ_LEN where each request has one page; with what `fast_div` needs to divide by it
    page_multiplier: Int
    page_shift: Int


class ScoreArgs(NamedTuple):
    scale: Float
    softcap: Float
    sinks: Pointer  # optional
    slopes: Pointer


class MaskArgs(NamedTuple):
    causal: Int
    window: Int
    key_stops: Pointer  # optional; by token


class Requests(NamedTuple):
    cu_seqlens_q: Pointer
    seq_lens: Pointer
    kv_starts: Pointer  # optional
    key_offsets: Pointer  # optional; subtracted from seq_lens
    requests: Int
    max_tokens: Int
    heads: Int  # KV heads
    group: Int  # query heads per KV head
    decode_rows: Int  # a request with at most this many packed rows goes to the decode queue


class WorkList(NamedTuple):
    """The work list, in the workspace. Entry i of a queue is at ``2 * i + queue`` of each int32 array."""

    counts: Pointer
    claims: Pointer  # the work ids taken from each queue since the launch began
    tiles: Pointer
    items: Pointer  # the tile of each, longest first. Then, for each split tile, where its vectors end
    split_tiles: Pointer  # the tiles that have several splits
    partial_out: Pointer  # float32 [vectors, v_head_dim]
    partial_sums: Pointer  # float32 [vectors, 2]: row_sum and row_max
    is_pending: Int  # attention starts while `plan` runs, and waits for it: for a plan that serves one call


class QueueParams(NamedTuple):
    """How to plan a queue. Costs count the time of one block of keys when every worker is busy."""

    tile_ends: Pointer  # scratch: running total of tiles, by request
    tile_blocks: Pointer  # scratch, like the next three: by tile, and so quicker to read than the tiles' records
    tile_rows: Pointer
    tile_segments: Pointer
    tile_places: Pointer  # within its class
    class_sizes: Pointer  # scratch: items, by class
    max_tiles: Int
    vectors: Int  # the queue's own room for partial results. See `capacity`
    block_m: Int
    block_n: Int
    workers: Int
    item_cost: Float  # of starting and finishing an item
    merge_cost: Float
    vector_cost: Float
    saturation: Float  # the share of the workers that can use the whole GPU
    jitter: Float  # how late the slowest worker ends, as a share of an item's time
    stagger: Float  # how much later, if the other queue has work too


class QueueChoice(NamedTuple):
    """Which queues a launch serves."""

    decode: Int
    prefill: Int
    decoders: Int  # workers that begin in a long decode queue when there is work for all in the other


class Slots(NamedTuple):
    base: Pointer
    wide: Int  # int64 entries, not int32
    page_size: Int
    capacity: Int


class PlanConstants(NamedTuple):
    BLOCK: int
    INVARIANT: bool
    PDL: bool


class AttendConstants(NamedTuple):
    HEAD_DIM: int  # of q and K
    BLOCK_D: int  # this and the next three are `tiles.HeadBlocks`
    BLOCK_TAIL: int
    BLOCK_DV: int
    LATENT: bool
    HEAD_DIM_V: int  # of V and the output
    WHOLE_PAGES: bool  # BLOCK_N is a multiple of the page size
    BLOCK_M: int  # packed query rows in a tile
    BLOCK_N: int  # keys in a block
    SOFTCAP: bool
    ALIBI: bool
    INVARIANT: bool
    PARTS: int  # of BLOCK_M rows, in a tile of the prefill queue
    PREFETCH_N: int  # of its first item, that a worker brings into the L2 while the kernel before it still runs
    PDL: bool


class CombineConstants(NamedTuple):
    HEAD_DIM_V: int
    BLOCK_DV: int
    ELEMENTS: int  # of partial results, that a program loads at once
    INVARIANT: bool
    PDL: bool
    PREFETCH_CODE: bool


class AppendConstants(NamedTuple):
    HEAD_DIM: int
    BLOCK_D: int
    HEAD_DIM_V: int
    BLOCK_DV: int
    TOKENS: int
    HEADS: int
    LARGEST: float  # that the cache can hold
    PDL: bool


class HeadWeights(NamedTuple):
    """A matrix of k by n for each head."""

    base: Pointer
    head_stride: Int
    row_stride: Int
    k: Int
    n: Int
    tail: Int  # columns of x after the first k


class ProjectConstants(NamedTuple):
    BLOCK_M: int
    BLOCK_K: int
    BLOCK_N: int
    K_MAJOR: bool  # a row of the weights runs along k. Then x has no tail
    PDL: bool


class MergeConstants(NamedTuple):
    HEAD_DIM_V: int
    BLOCK_DV: int
    BLOCK_M: int
    PDL: bool
