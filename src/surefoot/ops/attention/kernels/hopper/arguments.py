"""The parameters that the Hopper kernel adds to the portable one's."""

from typing import Any, NamedTuple

#: Slots in one TMA copy. Where pages are multiples of it, a copy never straddles two.
BOX_SLOTS = 16
#: Rows of a warpgroup's matrix product.
CONSUMER_ROWS = 64
#: The columns of V that one warpgroup can sum. A wider V is shared among this many accumulators: see `wide`.
CONSUMER_COLUMNS, ACCUMULATORS = 256, 2


class Maps(NamedTuple):
    """TMA descriptors of the cache, as ``[pages, kv_heads, page_size, head_dim]``."""

    k: Any
    v: Any


class HopperConstants(NamedTuple):
    """It has the fields of `AttendConstants` that the portable kernel's helpers use."""

    HEAD_DIM: int
    HEAD_DIM_V: int
    BLOCK_M: int
    BLOCK_N: int
    SOFTCAP: bool
    ALIBI: bool
    INVARIANT: bool
    PARTS: int
    PREFETCH_N: int
    PDL: bool
    WIDE: bool  # V has more columns than one warpgroup can sum
    GATHERS: bool  # pages are no multiple of a box, so TMA cannot copy them
    STAGES: int  # blocks of K, and of V, in shared memory; if WIDE, of both together
    FP8_STAGES: int  # likewise before they are upcast; 0 for a 16-bit cache
    Q_STAGES: int
    Q_IN_REGS: bool  # which frees its stage at once
    Q_FIRST_IN_REGS: bool  # only its first piece. The products then read less of shared memory, which bounds them
    PINGPONG: bool  # consumers start their products in rotation
    INTRA_WG_OVERLAP: bool  # the exponentials run beside the PV product. If that is short, better beside the rounding
    CONSUMER_REGISTERS: int
    PRODUCER_REGISTERS: int
    UPCAST_REGISTERS: int
