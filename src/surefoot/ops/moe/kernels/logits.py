"""The router's product for a few tokens. It is so small that only its latency counts."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Matrix, Sizes
from surefoot.ops.moe.kernels import arguments
from surefoot.ops.moe.kernels.arguments import PlainConstants
from surefoot.runtime.kernels.common import load_or
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait

_WIDTH = tl.constexpr(arguments.MAX_ROUTER_WIDTH)


@triton.jit
def logits(x: Matrix, weight: Matrix, bias: Matrix, out: Matrix, sizes: Sizes, C: PlainConstants) -> None:
    """``out[token, expert] = x[token] . weight[expert] + bias[expert]``, in float32. Grid: by token, then expert."""
    pdl_launch_dependents(C.PDL)
    token, expert, columns = tl.program_id(0) // sizes.n, tl.program_id(0) % sizes.n, tl.arange(0, _WIDTH)
    row = tl.load(weight.base + expert * weight.stride + columns, columns < sizes.k, 0.0)
    offset = load_or(bias.base, expert * bias.stride, 0.0).to(tl.float32)
    pdl_wait(C.PDL)
    values = tl.load(x.base + token * x.stride + columns, columns < sizes.k, 0.0)
    tl.store(out.base + token * out.stride + expert, tl.sum(row.to(tl.float32) * values.to(tl.float32)) + offset)
