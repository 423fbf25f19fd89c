"""Merging attention over two disjoint sets of keys: the kernel's launch, and its PyTorch twin."""

import functools
import math

import torch
from torch import Tensor

from surefoot import checks
from surefoot.attention.engine import has_kernels
from surefoot.attention.kernels.arguments import Extent
from surefoot.attention.layouts import aligned, lse_of, rows_of
from surefoot.attention.variants import merge_variant
from surefoot.devices import gpu_of
from surefoot.runtime.loader import load
from surefoot.runtime.variant import Kernel, Variant, ceil_div


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """The ``(out, lse)`` of the same queries over both sets of keys. Give sinks to only one of the two parts.

    out_a, out_b: ``[tokens, heads, head_dim]``
    lse_a, lse_b: float32 ``[tokens, heads]``, natural log
    """
    checks.tensor("out_a", out_a, ("tokens", "heads", "head_dim"), checks.FLOATS)
    checks.tensor("out_b", out_b, out_a.shape, (out_a.dtype,), out_a.device)
    checks.tensor("lse_a", lse_a, out_a.shape[:2], (torch.float32,), out_a.device)
    checks.tensor("lse_b", lse_b, out_a.shape[:2], (torch.float32,), out_a.device)
    merge = _operator if torch.compiler.is_compiling() else _merge
    out, lse = merge(out_a.detach(), lse_a.detach().contiguous(), out_b.detach(), lse_b.detach().contiguous())
    return out, lse


def _merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    if out_a.numel() and has_kernels(out_a):
        return _with_kernel(aligned(out_a), lse_a, aligned(out_b), lse_b)
    return _with_torch(out_a, lse_a, out_b, lse_b)


def _with_kernel(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, head_dim = out_a.shape
    out, lse = _results(out_a, lse_a)
    variant, kernel = _kernel(head_dim, out.dtype, out.device)
    kernel(
        (ceil_div(tokens * heads, variant.constants.ROWS), 1),
        rows_of("out_a", out_a),
        lse_of(lse_a),
        rows_of("out_b", out_b),
        lse_of(lse_b),
        rows_of("out", out),
        lse_of(lse),
        Extent(tokens, heads),
    )
    return out, lse


@functools.cache
def _kernel(head_dim: int, dtype: torch.dtype, device: torch.device) -> tuple[Variant, Kernel]:
    variant = merge_variant(head_dim, dtype, gpu_of(device))
    return variant, load([variant], device)[0]


def _with_torch(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    lse = torch.logaddexp(lse_a, lse_b)

    def weighted(out: Tensor, part: Tensor) -> Tensor:
        return torch.where((part == -math.inf)[..., None], 0, (part - lse).exp()[..., None] * out)

    return (weighted(out_a, lse_a) + weighted(out_b, lse_b)).to(out_a.dtype).contiguous(), lse


def _results(out: Tensor, lse: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return out.new_empty(out.shape), lse.new_empty(lse.shape)


_operator = torch.library.custom_op("surefoot::merge_attention", _merge, mutates_args=())
_operator.register_fake(_results)
