"""From a consumer's accumulators to the result, or to the workspace if the item is one split of several."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from surefoot.ops.linear.kernels.arguments import Channels, Output, Schedule, Sizes
from surefoot.ops.linear.kernels.epilogue import Affine, has_affine, load_affine, partials_at, results_at
from surefoot.ops.linear.kernels.hopper.arguments import STORE_COLUMNS, HopperConstants
from surefoot.ops.linear.kernels.hopper.waves import WAVE, first_of_wave, in_pieces
from surefoot.ops.linear.kernels.schedule import Work
from surefoot.runtime.kernels.gluon_compat import barrier, tma_store
from surefoot.runtime.kernels.swizzle import new_matrices

_STORE_COLUMNS = gl.constexpr(STORE_COLUMNS)
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class EpilogueArgs(NamedTuple):
    out: Output
    descriptor: tma.tensor_descriptor  # of the same
    channels: Channels
    sizes: Sizes
    schedule: Schedule


@gluon.jit
def new_store_buffers(dtype: gl.constexpr, C: HopperConstants) -> gl.shared_memory_descriptor:
    """There are none where the weight is the first operand."""
    COLUMNS: gl.constexpr = C.BLOCK_N if C.BLOCK_N < _STORE_COLUMNS else _STORE_COLUMNS
    return () if C.SWAP_AB else new_matrices(dtype, C.STORE_STAGES, WAVE, COLUMNS)


@gluon.jit
def affine_of(work: Work, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants) -> Affine:
    """Loaded before the products, which hide the wait, and spread so as to take few registers meanwhile."""
    if C.SWAP_AB:
        BY_ROW: gl.constexpr = gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16]))
        rows = work.row + first_of_wave(RANK, C.WAVES, 0) + gl.arange(0, WAVE, BY_ROW)
    else:
        rows = work.row + gl.arange(0, C.BLOCK_N, _SPREAD)
    return load_affine(to.channels, rows, to.sizes.n)


@gluon.jit
def write_tile(
    accs: gl.tuple,
    affine: Affine,
    work: Work,
    buffers: gl.shared_memory_descriptor,
    to: EpilogueArgs,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    if C.SWAP_AB:
        gl.static_assert(len(accs) == 1)
        _write_transposed(accs[0], affine, work, to, RANK, C)
    else:
        _write_by_tma(accs, affine, work, buffers, to, RANK, C)


@gluon.jit
def _write_transposed(
    acc: gl.tensor, affine: Affine, work: Work, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants
) -> None:
    """The accumulator's rows are the result's columns."""
    MMA: gl.constexpr = acc.type.layout
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MMA)
    out = to.out
    if to.schedule.splits > 1:
        tokens, rows, has_token, has_row = _places(MMA, work, to, RANK, C)
        gl.store(partials_at(out, to.sizes, work.split, tokens, rows), acc, has_token & has_row)
    else:
        scale, bias = gl.convert_layout(affine.scale, BY_ROW), gl.convert_layout(affine.bias, BY_ROW)
        results = gl.fma(acc, scale[:, None], bias[:, None]).to(out.base.dtype.element_ty)
        if C.BLOCK_M <= 16:
            tokens, rows, has_token, has_row = _places(MMA, work, to, RANK, C)
            gl.store(results_at(out, tokens, rows), results, has_token & has_row)
        elif (out.base.to(gl.int64) | (out.stride | to.sizes.n) * 2) % 16 == 0:
            _store_coalesced(results, 8, work, to, RANK, C)
        else:
            _store_coalesced(results, 1, work, to, RANK, C)


@gluon.jit
def _store_coalesced(
    results: gl.tensor, VECTOR: gl.constexpr, work: Work, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants
) -> None:
    """Through shared memory, so that a warp stores along the result's rows, and each thread VECTOR elements at once."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([VECTOR, 1], [8, 4] if VECTOR > 1 else [32, 1], [1, 4], [0, 1])
    tokens, rows, has_token, has_row = _places(LAYOUT, work, to, RANK, C)
    # A hint belongs to an operation, and one on a call's result would be lost.
    targets = gl.max_contiguous(gl.multiple_of(results_at(to.out, tokens, 0) + rows, [2 * VECTOR, 1]), [VECTOR, 1])
    gl.store(targets, gl.convert_layout(results, LAYOUT), gl.max_constancy(has_token & has_row, [VECTOR, 1]))


@gluon.jit
def _places(LAYOUT: gl.constexpr, work: Work, to: EpilogueArgs, RANK: gl.constexpr, C: HopperConstants) -> gl.tuple:
    """Of a transposed wave's elements: their tokens, their rows of the weight, and whether they are the tile's."""
    tokens = work.token + gl.arange(0, C.BLOCK_M, gl.SliceLayout(0, LAYOUT))[None, :]
    rows = work.row + first_of_wave(RANK, C.WAVES, 0) + gl.arange(0, WAVE, gl.SliceLayout(1, LAYOUT))[:, None]
    has_token = tokens < gl.minimum(work.token + to.schedule.box_tokens, to.sizes.tokens)
    return tokens, rows, has_token, rows < gl.minimum(work.row + to.schedule.rows, to.sizes.n)


@gluon.jit
def _write_by_tma(
    accs: gl.tuple,
    affine: Affine,
    work: Work,
    buffers: gl.shared_memory_descriptor,
    to: EpilogueArgs,
    RANK: gl.constexpr,
    C: HopperConstants,
) -> None:
    """TMA writes nothing outside the result, and the next tile's products begin while it works."""
    if has_affine(to.channels):
        BY_ROW: gl.constexpr = gl.SliceLayout(0, accs[0].type.layout)
        scale, bias = gl.convert_layout(affine.scale, BY_ROW)[None, :], gl.convert_layout(affine.bias, BY_ROW)[None, :]
        accs = [gl.fma(acc, scale, bias) for acc in accs]
    for wave in gl.static_range(len(accs)):
        pieces = in_pieces(accs[wave].to(buffers.dtype), _STORE_COLUMNS)
        gl.static_assert(C.WAVES * len(pieces) % C.STORE_STAGES == 0)
        for piece in gl.static_range(len(pieces)):
            buffer = buffers.index((wave * len(pieces) + piece) % C.STORE_STAGES)
            tma.store_wait(C.STORE_STAGES - 1)
            barrier()
            buffer.store(pieces[piece])
            fence_async_shared()
            barrier()
            token = work.token + (RANK * C.WAVES + wave) * to.schedule.box_tokens
            tma_store(to.descriptor, [token, work.row + piece * _STORE_COLUMNS], buffer)
