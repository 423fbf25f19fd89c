"""The last kernel: each token's weighted sum."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Matrix, Sizes
from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import PlainConstants, Routing
from surefoot.ops.moe.kernels.tiles import NO_EXPERT, local_experts
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_COLUMNS = tl.constexpr(arguments.COMBINE_COLUMNS)
_AT_ONCE = tl.constexpr(8)  # slots whose loads are in flight together


@triton.jit
def combine(routing: Routing, sizes: Sizes, results: Matrix, out: Matrix, C: PlainConstants) -> None:
    """``out[token] = sum of weight * results[slot]``, in the slots' order. Grid: each token's runs of columns.

    The routing was complete before the product that this follows let it start, so it is read ahead of the wait.
    """
    pdl_launch_dependents(C.PDL)
    runs = tl.cdiv(sizes.n, _COLUMNS)
    token, columns = tl.program_id(0) // runs, tl.program_id(0) % runs * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([_COLUMNS], tl.float32)
    for first in range(0, routing.top_k, _AT_ONCE):
        shares: tl.tuple = ()
        for step in tl.static_range(_AT_ONCE):
            shares += (_share_of(routing, token, first + step, sizes.n),)
        pdl_wait(C.PDL)
        for step in tl.static_range(_AT_ONCE):
            width, weight = shares[step]
            row = results.base + (token * routing.top_k + first + step) * results.stride
            total = tl.fma(tl.load(row + columns, columns < width, 0.0).to(tl.float32), weight, total)
    tl.store(out.base + token * out.stride + columns, total, columns < sizes.n)


@triton.jit
def _share_of(routing: Routing, token: tl.tensor, choice: tl.tensor, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many columns a slot adds, which is all or none, and its weight."""
    exists = choice < routing.top_k
    chosen = tl.load(routing.ids + token * routing.ids_stride + choice, exists, NO_EXPERT, cache_modifier=".cg")
    weight = tl.load(routing.weights + token * routing.weights_stride + choice, exists, 0.0, cache_modifier=".cg")
    adds = local_experts(routing, chosen) != NO_EXPERT
    return tl.where(adds, n, 0), tl.where(adds, weight, 0.0)
