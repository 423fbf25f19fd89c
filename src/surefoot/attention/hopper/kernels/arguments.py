"""The parameters that the Hopper kernel adds to the portable one's."""

from typing import Any, NamedTuple

#: Slots in one TMA copy. Pages are multiples of it, so a copy never straddles two.
BOX_SLOTS = 16
#: Rows of a warpgroup's matrix product.
CONSUMER_ROWS = 64


class Maps(NamedTuple):
    """TMA descriptors of the cache, as ``[pages, kv_heads, page_size, head_dim]``."""

    k: Any
    v: Any


class HopperConstants(NamedTuple):
    """It has every field of `AttendConstants`, and so suits the portable kernel's helpers."""

    HEAD_DIM: int
    DIMS: int
    GROUP: int
    PAGE_SIZE: int
    ROWS: int
    KEYS: int
    SOFTCAP: bool
    ALIBI: bool
    INVARIANT: bool
    PARTS: int
    WARM_KEYS: int
    PDL: bool
    STAGES: int  # blocks of K, and of V, in shared memory
    FP8_STAGES: int  # likewise before they are widened; 0 for a 16-bit cache
    Q_STAGES: int
    HOLD_Q: bool  # in registers, which frees its stage at once
    TURNS: bool  # consumers start their products in rotation
    OVERLAPS: bool  # the exponentials with the product by V. If that is short, better to overlap them with rounding
    CONSUMER_REGISTERS: int
    PRODUCER_REGISTERS: int
    WIDENER_REGISTERS: int
