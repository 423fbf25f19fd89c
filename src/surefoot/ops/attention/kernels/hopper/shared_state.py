"""With batch invariance, a consumer's softmax over an item's earlier segments. No registers are left for it."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from surefoot.ops.attention.kernels.hopper.arguments import CONSUMER_ROWS, HopperConstants
from surefoot.ops.attention.kernels.hopper.products import new_accumulators
from surefoot.ops.attention.kernels.softmax import SoftmaxState

_WG_ROWS = gl.constexpr(CONSUMER_ROWS)


class SharedState(NamedTuple):
    acc: gl.shared_memory_descriptor  # in the order of the threads that hold it, so each moves 16 bytes at a time
    row_sum: gl.shared_memory_descriptor
    row_max: gl.shared_memory_descriptor


@gluon.jit
def new_shared_states(C: HopperConstants) -> gl.tuple:
    """One for each piece of V."""
    return [
        SharedState(_new_floats(_WG_ROWS * acc.shape[1]), _new_floats(_WG_ROWS), _new_floats(_WG_ROWS))
        for acc in new_accumulators(C.HEAD_DIM_V)
    ]


@gluon.jit
def store_state(shared: SharedState, state: SoftmaxState) -> None:
    shared.acc.store(_by_thread(state.acc))
    shared.row_sum.store(state.row_sum)
    shared.row_max.store(state.row_max)


@gluon.jit
def load_state(shared: SharedState, like: SoftmaxState) -> SoftmaxState:
    BLOCK_D: gl.constexpr = like.acc.shape[1]
    BY_ROW: gl.constexpr = like.row_sum.type.layout
    acc = shared.acc.load(_by_thread(like.acc).type.layout)
    acc = acc.reshape([4, BLOCK_D // 8, 8, 4, 2, 2]).permute((0, 4, 2, 1, 3, 5)).reshape([_WG_ROWS, BLOCK_D])
    acc = gl.convert_layout(acc, like.acc.type.layout, assert_trivial=True)
    return SoftmaxState(acc, shared.row_sum.load(BY_ROW), shared.row_max.load(BY_ROW))


@gluon.jit
def _by_thread(acc: gl.tensor) -> gl.tensor:
    """A row is (warp, register, lane // 4) and a column is (group, lane % 4, register). Puts the registers last."""
    BLOCK_D: gl.constexpr = acc.shape[1]
    return acc.reshape([4, 2, 8, BLOCK_D // 8, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([_WG_ROWS * BLOCK_D])


@gluon.jit
def _new_floats(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))
