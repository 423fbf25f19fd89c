"""Reading logits by block, and weighing them."""

from typing import NamedTuple

import triton
import triton.language as tl

from surefoot.runtime.kernels.common import INF, LOG2_E, load_or
from surefoot.sampling.kernels.arguments import GREEDY_BELOW, HOTTEST, Constants, PerRow

_DEPTH = tl.constexpr(8)
_GREEDY_BELOW = tl.constexpr(GREEDY_BELOW)
_HOTTEST = tl.constexpr(HOTTEST)
LAST_TOKEN = tl.constexpr(2**31 - 1)


class Mark(NamedTuple):
    """A place in the order of tokens. It keeps the higher logits, and those equal to it up to ``token``."""

    logit: tl.tensor
    token: tl.tensor


class Temperature(NamedTuple):
    value: tl.tensor  # 1 for a greedy row
    is_greedy: tl.tensor


@triton.jit
def load_parameter(parameter: PerRow, row: tl.tensor) -> tl.tensor:
    return load_or(parameter.base, row * parameter.stride, parameter.default)


@triton.jit
def load_clamped(parameter: PerRow, row: tl.tensor, most: tl.constexpr, if_nan: tl.constexpr) -> tl.tensor:
    value = load_parameter(parameter, row)
    return tl.where(value == value, tl.minimum(tl.maximum(value, 0.0), most), if_nan)


@triton.jit
def load_temperature(parameter: PerRow, row: tl.tensor) -> Temperature:
    value = load_clamped(parameter, row, _HOTTEST, 1.0)
    return Temperature(tl.where(value < _GREEDY_BELOW, 1.0, value), value < _GREEDY_BELOW)


@triton.jit
def load_logits(logits: tl.tensor, tokens: tl.tensor, live: tl.tensor) -> tl.tensor:
    """As float32, with NaN as -inf."""
    values = tl.load(logits + tokens, mask=live, other=-INF).to(tl.float32)
    return tl.where(values > -INF, values, -INF)


# A chunk of blocks is held as [DEPTH, columns]. Each block is folded into DEPTH rows and takes adjacent columns:
#
#      0   1 ..  15 | 128 129 .. 143 | ...
#     16  17 ..  31 | 144 145 .. 159 |
#     ..            | ..             |
#    112 113 .. 127 | 240 241 .. 255 |
#
# Rows of logits may have any alignment, so loads are one element wide. In this shape they still coalesce, and a thread
# holds whole columns, which it reduces with no shuffles. The order of the sums is the same for every alignment.


@triton.jit
def column_owners(C: Constants) -> tl.tensor:
    """For each column, which of the chunk's blocks it belongs to."""
    return tl.arange(0, C.CHUNK * C.BLOCK // _DEPTH) // (C.BLOCK // _DEPTH)


@triton.jit
def tokens_of(blocks: tl.tensor, C: Constants) -> tl.tensor:
    """A chunk's tokens, given each column's block."""
    WIDTH: tl.constexpr = C.BLOCK // _DEPTH
    return (blocks * C.BLOCK + tl.arange(0, C.CHUNK * WIDTH) % WIDTH)[None, :] + tl.arange(0, _DEPTH)[:, None] * WIDTH


@triton.jit
def sum_by_block(chunk: tl.tensor, C: Constants) -> tl.tensor:
    return tl.sum(tl.reshape(tl.sum(chunk, 0), [C.CHUNK, C.BLOCK // _DEPTH]), 1)


@triton.jit
def max_by_block(chunk: tl.tensor, C: Constants) -> tl.tensor:
    return tl.max(tl.reshape(tl.max(chunk, 0), [C.CHUNK, C.BLOCK // _DEPTH]), 1)


@triton.jit
def spread(by_block: tl.tensor, C: Constants) -> tl.tensor:
    """One value per block, as a row that broadcasts over the chunk."""
    by_column = tl.broadcast_to(by_block[:, None], [C.CHUNK, C.BLOCK // _DEPTH])
    return tl.reshape(by_column, [C.CHUNK * C.BLOCK // _DEPTH])[None, :]


@triton.jit
def weigh(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """exp((logits - top) / temperature). Under an infinite top, the logits equal to it weigh 1 and the others 0."""
    return tl.exp2(tl.where(logits == top, 0.0, logits - top) * (LOG2_E / temperature))


@triton.jit
def keeps(mark: Mark, logits: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return (logits > mark.logit) | ((logits == mark.logit) & (tokens <= mark.token))


@triton.jit
def ahead_of(place: Mark) -> Mark:
    """The mark that keeps the tokens ranked before this one."""
    return Mark(place.logit, place.token - 1)
