"""Writing new tokens into the cache: the kernel's launch, and its PyTorch twin."""

import functools

import torch
from torch import Tensor

from surefoot.attention import value_checks
from surefoot.attention.engine import has_kernels
from surefoot.attention.kernels.arguments import Extent, Slots
from surefoot.attention.layouts import Scaled, aligned, is_aligned, pool_of, rows_of
from surefoot.attention.variants import append_variant
from surefoot.devices import gpu_of
from surefoot.runtime.loader import load
from surefoot.runtime.variant import Kernel, Variant, ceil_div

# A launch compares all its slots with each other. Launches run in order, so the last duplicate wins across them too.
_TOKENS_PER_LAUNCH = 8192


def append(k_new: Tensor, v_new: Tensor, slots: Tensor, k: Scaled, v: Scaled) -> None:
    pages, page_size, _, _ = k.stored.shape
    if value_checks.are_due(slots.device):
        value_checks.check_slots(slots, pages * page_size)
    if not k_new.numel() or not k.stored.numel():
        return
    # The interpreter rounds to fp8 wrongly.
    exact = slots.is_cuda or k.stored.itemsize > 1
    if exact and has_kernels(k_new, k.stored.dtype) and is_aligned(k.stored) and is_aligned(v.stored):
        _with_kernel(aligned(k_new), aligned(v_new), slots.contiguous(), k, v)
    else:
        _with_torch(k_new, v_new, slots, k, v)


@torch.library.custom_op("surefoot::append", mutates_args=("k", "v"))
def append_operator(
    k_new: Tensor,
    v_new: Tensor,
    slots: Tensor,
    k: Tensor,
    k_scale: float,
    k_scale_tensor: Tensor | None,
    v: Tensor,
    v_scale: float,
    v_scale_tensor: Tensor | None,
) -> None:
    append(k_new, v_new, slots, Scaled(k, k_scale, k_scale_tensor), Scaled(v, v_scale, v_scale_tensor))


def _with_kernel(k_new: Tensor, v_new: Tensor, slots: Tensor, k: Scaled, v: Scaled) -> None:
    pages, page_size, heads, head_dim = k.stored.shape
    if slots.shape[0] > _TOKENS_PER_LAUNCH:
        for part in zip(*(tensor.split(_TOKENS_PER_LAUNCH) for tensor in (k_new, v_new, slots)), strict=True):
            _with_kernel(part[0], part[1], part[2], k, v)
        return
    variant, kernel = _kernel(head_dim, k_new.dtype, k.stored.dtype, slots.device)
    tokens = slots.shape[0]
    kernel(
        (ceil_div(tokens, variant.constants.TOKENS), ceil_div(heads, variant.constants.HEADS)),
        rows_of("k_new", k_new),
        rows_of("v_new", v_new),
        Slots(slots.data_ptr(), int(slots.dtype == torch.int64), page_size, pages * page_size),
        Extent(tokens, heads),
        pool_of("cache.k", k),
        pool_of("cache.v", v),
    )


@functools.cache
def _kernel(
    head_dim: int, dtype: torch.dtype, cache_dtype: torch.dtype, device: torch.device
) -> tuple[Variant, Kernel]:
    variant = append_variant(head_dim, dtype, cache_dtype, gpu_of(device))
    return variant, load([variant], device)[0]


@torch.no_grad()
def _with_torch(k_new: Tensor, v_new: Tensor, slots: Tensor, k: Scaled, v: Scaled) -> None:
    pages, page_size, _, _ = k.stored.shape
    slots, tokens = slots.long().sort(stable=True)
    wins = (slots >= 0) & (slots < pages * page_size)
    wins[:-1] &= slots[:-1] != slots[1:]
    slots, tokens = slots[wins], tokens[wins]
    largest = torch.finfo(k.stored.dtype).max
    for new, pool in ((k_new, k), (v_new, v)):
        stored = (new[tokens].float() / pool.factor).clamp(-largest, largest).to(pool.stored.dtype)
        pool.stored[slots // page_size, slots % page_size] = stored
