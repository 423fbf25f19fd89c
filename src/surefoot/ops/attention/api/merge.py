"""Merging attention over two disjoint sets of keys: the kernel's launch, and its PyTorch twin."""

import math

import torch
from torch import Tensor

from surefoot import checks
from surefoot.ops.attention.api.engine import has_kernels, record_rows
from surefoot.ops.attention.backends.tensors import aligned, head_tensor, lse_of
from surefoot.ops.attention.backends.variants import merge_variant
from surefoot.ops.attention.kernels.arguments import Sizes
from surefoot.runtime.loader import load_once
from surefoot.runtime.opaque import opaque
from surefoot.runtime.variant import ceil_div


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The ``(out, lse)`` of the same queries over both sets of keys. Give sinks to only one of the two parts.

    out_a, out_b: ``[tokens, heads, head_dim]``
    lse_a, lse_b: float32 ``[tokens, heads]``, natural log. An infinite one, of either sign, marks a side with no keys
    """
    checks.tensor("out_a", out_a, ("tokens", "heads", "head_dim"), checks.FLOATS)
    checks.tensor("out_b", out_b, out_a.shape, (out_a.dtype,), out_a.device)
    checks.tensor("lse_a", lse_a, out_a.shape[:2], (torch.float32,), out_a.device)
    checks.tensor("lse_b", lse_b, out_a.shape[:2], (torch.float32,), out_a.device)
    return _merge(out_a.detach(), lse_a.detach().contiguous(), out_b.detach(), lse_b.detach().contiguous())


def _results(out: Tensor, lse: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return out.new_empty(out.shape), lse.new_empty(lse.shape)


@opaque("merge_attention", fake=_results)
def _merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    if out_a.numel():
        dims = out_a.shape[2], out_a.shape[2]
        record_rows(dims, out_a.dtype)
        if has_kernels(dims, out_a):
            return _with_kernel(aligned(out_a), lse_a, aligned(out_b), lse_b)
    return _with_torch(out_a, lse_a, out_b, lse_b)


def _with_kernel(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, head_dim = out_a.shape
    out, lse = _results(out_a, lse_a)
    launch = load_once(merge_variant, out.device, head_dim, out.dtype)
    sides = head_tensor("out_a", out_a) + lse_of(lse_a) + head_tensor("out_b", out_b) + lse_of(lse_b)
    grid = ceil_div(tokens * heads, launch.variants[0].constants.BLOCK_M), 1
    launch((grid,), sides + head_tensor("out", out) + lse_of(lse) + Sizes(tokens, heads))
    return out, lse


def _with_torch(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    lses = torch.stack((lse_a, lse_b))
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    weighted = torch.where(empty[..., None], 0, lses.softmax(0)[..., None] * torch.stack((out_a, out_b)))
    return weighted.sum(0).to(out_a.dtype).contiguous(), lses.logsumexp(0)
