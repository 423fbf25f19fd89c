"""MLA's products into the latent's space and out of it, for a few tokens. So small, only their latency counts."""

import triton
import triton.language as tl

from surefoot.ops.attention.kernels.arguments import HeadTensor, HeadWeights, ProjectConstants, Sizes
from surefoot.runtime.kernels.pdl import pdl_launch_dependents, pdl_wait


@triton.jit
def project(x: HeadTensor, weights: HeadWeights, out: HeadTensor, sizes: Sizes, C: ProjectConstants) -> None:
    """out[token, head] = x[token, head, :k] @ weights[head], and then x's `tail` columns as they are.

    Grid: (blocks of n by heads, blocks of tokens). A program has its weights before the kernel ahead of it has ended.
    """
    pdl_launch_dependents(C.PDL)
    head, first = tl.program_id(0) % sizes.heads, tl.program_id(0) // sizes.heads * C.BLOCK_N
    k, n = tl.arange(0, C.BLOCK_K), first + tl.arange(0, C.BLOCK_N)[None, :]
    offsets = k[:, None] + n * weights.row_stride if C.K_MAJOR else k[:, None] * weights.row_stride + n
    matrix = tl.load(
        weights.base + head * weights.head_stride + offsets, (k[:, None] < weights.k) & (n < weights.n), 0.0
    )
    tokens = tl.program_id(1) * C.BLOCK_M + tl.arange(0, C.BLOCK_M)[:, None]
    valid = tokens < sizes.tokens
    inputs = x.base + tokens * x.token_stride + head * x.head_stride
    outputs = out.base + tokens * out.token_stride + head * out.head_stride

    pdl_wait(C.PDL)
    values = tl.load(inputs + k[None, :], valid & (k[None, :] < weights.k), 0.0)
    if not C.K_MAJOR:
        is_tail = valid & (n < weights.tail)
        tl.store(outputs + weights.n + n, tl.load(inputs + weights.k + n, is_tail), is_tail)
    tl.store(outputs + n, tl.dot(values, matrix), valid & (n < weights.n))
