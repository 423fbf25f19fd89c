"""With batch invariance, a consumer's softmax over an item's earlier segments. No registers are left for it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.attention.hopper.kernels.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.attention.kernels.softmax import Softmax

_ROWS = gl.constexpr(CONSUMER_ROWS)


class Stash(NamedTuple):
    weighted: gl.shared_memory_descriptor  # in the order of the threads that hold it, so each moves 16 bytes at a time
    total: gl.shared_memory_descriptor
    peak: gl.shared_memory_descriptor


@gluon.jit
def new_stash(C: HopperConstants) -> Stash:
    return Stash(_new_floats(_ROWS * C.DIMS), _new_floats(_ROWS), _new_floats(_ROWS))


@gluon.jit
def put(stash: Stash, state: Softmax) -> None:
    stash.weighted.store(_by_thread(state.weighted))
    stash.total.store(state.total)
    stash.peak.store(state.peak)


@gluon.jit
def get(stash: Stash, like: Softmax) -> Softmax:
    DIMS: gl.constexpr = like.weighted.shape[1]
    BY_ROW: gl.constexpr = like.total.type.layout
    weighted = stash.weighted.load(_by_thread(like.weighted).type.layout)
    weighted = weighted.reshape([4, DIMS // 8, 8, 4, 2, 2]).permute((0, 4, 2, 1, 3, 5)).reshape([_ROWS, DIMS])
    weighted = gl.convert_layout(weighted, like.weighted.type.layout, assert_trivial=True)
    return Softmax(weighted, stash.total.load(BY_ROW), stash.peak.load(BY_ROW))


@gluon.jit
def _by_thread(weighted: gl.tensor) -> gl.tensor:
    """A row is (warp, register, lane // 4) and a column is (group, lane % 4, register). Puts the registers last."""
    DIMS: gl.constexpr = weighted.shape[1]
    return weighted.reshape([4, 2, 8, DIMS // 8, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([_ROWS * DIMS])


@gluon.jit
def _new_floats(NUMBER: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [NUMBER], gl.SwizzledSharedLayout(1, 1, 1, [0]))
