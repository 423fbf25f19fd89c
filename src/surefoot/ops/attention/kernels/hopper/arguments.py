"""The parameters that the Hopper kernel adds to the portable one's."""

from typing import Any, NamedTuple

#: Slots in one TMA copy. Where pages are multiples of it, a copy never straddles two.
BOX_SLOTS = 16
#: The same for larger pages. A loader takes about as long over a copy of any size, and its pace can bound the kernel.
TALL_BOX_SLOTS = 64
#: Rows of a warpgroup's matrix product.
CONSUMER_ROWS = 64
#: Rows of a tile whose operands are swapped.
SWAPPED_ROWS = 16
#: The columns of V that one warpgroup can sum. A wider V is shared among this many accumulators: see `wide`.
CONSUMER_COLUMNS, ACCUMULATORS = 256, 2
_WIDE_PIECE, _NARROWEST_PIECE = 128, 16


def head_pieces(dim: int) -> tuple[int, ...]:
    """The widths in which `heads` holds a head of at least 64 columns. All but the last are alike."""
    first = _WIDE_PIECE if dim > CONSUMER_COLUMNS else 1 << dim.bit_length() - 1
    whole, rest = divmod(dim, first)
    if not rest:
        return (first,) * whole
    tail = max(_NARROWEST_PIECE, 1 << (rest - 1).bit_length())
    return (2 * first,) if (whole, tail) == (1, first) else (first,) * whole + (tail,)


class Maps(NamedTuple):
    """TMA descriptors of the cache, as ``[pages, kv_heads, page_size, head_dim]``."""

    k: Any
    v: Any
    tall_k: Any  # used only where pages are multiples of a tall box
    tall_v: Any


class Codes(NamedTuple):
    """An fp8 cache is always declared as e4m3. Only the upcaster minds the difference, so one kernel serves both."""

    are_e5m2: Any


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
    SWAP_AB: bool  # of a wide head with so few rows that they are the products' columns: see `swapped`
    GATHERS: bool  # pages are no multiple of a box, so TMA cannot copy them
    TALL_BOXES: bool  # where the pages allow them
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
