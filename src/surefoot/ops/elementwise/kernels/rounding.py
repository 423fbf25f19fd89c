"""Hands a result to the next linear layer in e4m3, with the bits that its own `quantize` would give."""

import triton
import triton.language as tl

from surefoot.ops.linear.kernels.arguments import Quantized
from surefoot.ops.linear.kernels.quantize import GROUP, Groups, amax_of, scales_by_token, store_rounded


@triton.jit
def round_for_layer(quantized: Quantized, results: tl.tensor, token: tl.tensor, first: tl.tensor, k: tl.tensor) -> None:
    """``results`` are a token's from column ``first`` on. If the token has one scale, they must be its whole row."""
    GROUPS: tl.constexpr = results.numel // GROUP
    values, groups = results.reshape([GROUPS, GROUP]), tl.arange(0, GROUPS) + first // GROUP
    amax = tl.zeros([], tl.float32)
    if scales_by_token(quantized):
        amax = amax_of(values, None)
    store_rounded(quantized, values, amax, Groups(token + tl.zeros_like(groups), groups, groups * GROUP < k), k)
