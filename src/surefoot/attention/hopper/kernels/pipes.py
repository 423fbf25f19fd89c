"""Rings of buffers in shared memory, through which one kind of warp feeds another.

The writer and the readers each count what has passed. Use ``n`` of a pipe is in stage ``n % stages``:

    writer   acquire(n)   fill it   `full` completes
    reader                          receive(n)   read it   release(n)

A stage is kept as *boxes* of 16 rows by up to 128 bytes, the unit that TMA copies. The boxes of one column of a stage
lie together, which is also the swizzled layout that the tensor cores read, so `matrix` is another view of those bytes.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from surefoot.attention.hopper.kernels.arguments import BOX_SLOTS
from surefoot.attention.hopper.kernels.compat import reinterpret

BOX = gl.constexpr(BOX_SLOTS)


class Pipe(NamedTuple):
    data: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.constexpr_function
def box_width(dims: int, dtype: gl.dtype) -> int:
    return int(min(dims, 1024 // dtype.primitive_bitwidth))


@gluon.constexpr_function
def _swizzled(dims: int, dtype: gl.dtype, rank: int) -> gl.NVMMASharedLayout:
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, dims * bits // 8), bits, rank=rank)


@gluon.jit
def new_barriers(NUMBER: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [NUMBER, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(NUMBER):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_pipe(
    data: gl.shared_memory_descriptor, STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr
) -> Pipe:
    return Pipe(data, new_barriers(STAGES, WRITERS), new_barriers(STAGES, READERS))


@gluon.jit
def new_matrices(
    dtype: gl.constexpr, NUMBER: gl.constexpr, ROWS: gl.constexpr, DIMS: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(dtype, [NUMBER, ROWS, DIMS], _swizzled(DIMS, dtype, 2))


@gluon.jit
def stage_of(pipe: Pipe, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) % pipe.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(pipe: Pipe, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // pipe.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def acquire(pipe: Pipe, n: gl.tensor) -> gl.shared_memory_descriptor:
    """Returns the barrier that says when it is full."""
    mbarrier.wait(pipe.empty.index(stage_of(pipe, n)), _phase_of(pipe, n) ^ 1)
    return pipe.full.index(stage_of(pipe, n))


@gluon.jit
def receive(pipe: Pipe, n: gl.tensor) -> None:
    mbarrier.wait(pipe.full.index(stage_of(pipe, n)), _phase_of(pipe, n))


@gluon.jit
def release(pipe: Pipe, n: gl.tensor) -> None:
    mbarrier.arrive(pipe.empty.index(stage_of(pipe, n)))


@gluon.jit
def matrix(pipe: Pipe, n: gl.tensor) -> gl.shared_memory_descriptor:
    return pipe.data.index(stage_of(pipe, n))


@gluon.jit
def box(
    matrices: gl.shared_memory_descriptor, index: gl.tensor, row: gl.tensor, column: gl.tensor, RANK: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The box at this row and column of boxes in one of the matrices, with leading ones up to RANK."""
    dtype: gl.constexpr = matrices.dtype
    WIDTH: gl.constexpr = box_width(matrices.shape[2], dtype)
    ROWS: gl.constexpr = matrices.shape[1] // BOX
    COLUMNS: gl.constexpr = matrices.shape[2] // WIDTH
    BOXES: gl.constexpr = matrices.shape[0] * ROWS * COLUMNS
    if RANK == 4:
        boxes = reinterpret(matrices, dtype, [BOXES, 1, 1, BOX, WIDTH], _swizzled(WIDTH, dtype, 4))
    else:
        boxes = reinterpret(matrices, dtype, [BOXES, BOX, WIDTH], _swizzled(WIDTH, dtype, 2))
    return boxes.index((index * COLUMNS + column) * ROWS + row)
