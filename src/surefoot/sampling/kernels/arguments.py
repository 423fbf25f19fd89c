"""The parameters of the sampling kernels, shared by the host and the device."""

from typing import Any, NamedTuple

# Each is a Type when declared, a number when launched, and a Triton value in a kernel.
Pointer = Any
Int = Any
Number = Any

#: A temperature below this is greedy.
GREEDY_BELOW = 1e-5
#: Temperatures are capped here, so that their reciprocal is a normal float32.
HOTTEST = 1e30
#: The most alternatives that `report` can put in order. It holds them in registers.
MOST_ALTERNATIVES = 1024


class Logits(NamedTuple):
    base: Pointer
    row_stride: Int
    vocab: Int


class PerRow(NamedTuple):
    """A parameter: ``base[row * stride]``, or ``default`` if there is no tensor."""

    base: Pointer  # optional
    stride: Int
    default: Number


class Scratch(NamedTuple):
    """Each is ``[rows, blocks]``."""

    maxima: Pointer
    totals: Pointer  # each block's mass under its own maximum; later, whatever a row's program sums by block
    listed: Pointer  # the blocks that a row's program is revisiting


class Marks(NamedTuple):
    """Each is ``[rows]``."""

    logits: Pointer
    tokens: Pointer


class Output(NamedTuple):
    base: Pointer
    stride: Int


class Reports(NamedTuple):
    chosen: Pointer  # [rows]
    ranks: Pointer
    top_ids: Pointer  # [rows, top]
    top_logprobs: Pointer
    top: Int


class Chains(NamedTuple):
    """Each row has ``slots`` sets of logits, and a drafted token for each but the last."""

    rows: Int
    slots: Int
    slot_stride: Int  # of the logits


class BySlot(NamedTuple):
    base: Pointer
    row_stride: Int
    slot_stride: Int


class Verdicts(NamedTuple):
    tokens: Pointer  # [rows, slots]
    accepted: Pointer  # [rows]


class Constants(NamedTuple):
    BLOCK: int  # tokens in a block
    BLOCKS: int  # in a row, padded to a power of two
    CHUNK: int  # blocks that a program loads at once
    PDL: bool
