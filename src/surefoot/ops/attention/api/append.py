"""Writing new tokens into the cache: the kernel's launch, and its PyTorch twin."""

import torch
from torch import Tensor

from surefoot.errors import InputError
from surefoot.ops.attention.api import value_checks
from surefoot.ops.attention.api.engine import has_kernels, record_rows
from surefoot.ops.attention.backends.tensors import (
    Scaled,
    aligned,
    cache_strides,
    cache_tensor,
    head_tensor,
    is_aligned,
)
from surefoot.ops.attention.backends.variants import append_variant
from surefoot.runtime.loader import load_once
from surefoot.runtime.opaque import opaque
from surefoot.runtime.variant import ceil_div

# A launch compares all its slots with each other. Launches run in order, so the last duplicate wins across them too.
_TOKENS_PER_LAUNCH = 8192


@opaque("append", mutates=["k_stored", "v_stored"])
def append(
    k_new: Tensor,
    v_new: Tensor | None,
    slots: Tensor,
    k_stored: Tensor,
    k_scale: float,
    k_scale_tensor: Tensor | None,
    v_stored: Tensor,
    v_scale: float,
    v_scale_tensor: Tensor | None,
) -> None:
    pages, page_size, _, _ = k_stored.shape
    if value_checks.are_due(slots.device):
        value_checks.check_slots(slots, pages * page_size)
    if not k_new.numel() or not k_stored.numel():
        return
    k, v = Scaled(k_stored, k_scale, k_scale_tensor), Scaled(v_stored, v_scale, v_scale_tensor)
    if _is_view(v_stored, k_stored):  # no column may be written twice: two threads would race for it
        width = v_stored.shape[3]
        if v_new is None:
            v_new, v = k_new[..., :width], k._replace(stored=v_stored)
        k_new, k = k_new[..., width:], k._replace(stored=k_stored[..., width:])
    elif v_new is None:
        raise InputError("v_new is None, which suits only a cache whose V is a view of K's first columns.")
    dims = k_new.shape[2], v_new.shape[2]
    record_rows(dims, k_new.dtype, k_stored.dtype)
    exact = slots.is_cuda or k_stored.dtype != torch.float8_e5m2  # the interpreter rounds to that wrongly
    if exact and has_kernels(dims, k_new, k_stored.dtype) and is_aligned(k.stored) and is_aligned(v_stored):
        _with_kernel(aligned(k_new), aligned(v_new), slots.contiguous(), k, v)
    else:
        append_with_torch(k_new, v_new, slots, k, v)


def _is_view(v: Tensor, k: Tensor) -> bool:
    """Whether V is some of K's first columns."""
    return v.shape[3] < k.shape[3] and v.data_ptr() == k.data_ptr() and cache_strides(v) == cache_strides(k)


def _with_kernel(k_new: Tensor, v_new: Tensor, slots: Tensor, k: Scaled, v: Scaled) -> None:
    pages, page_size, heads, k_dim = k.stored.shape
    if slots.shape[0] > _TOKENS_PER_LAUNCH:
        for part in zip(*(tensor.split(_TOKENS_PER_LAUNCH) for tensor in (k_new, v_new, slots)), strict=True):
            _with_kernel(part[0], part[1], part[2], k, v)
        return
    launch = load_once(append_variant, slots.device, k_dim, v_new.shape[2], k_new.dtype, k.stored.dtype)
    constants, tokens = launch.variants[0].constants, slots.shape[0]
    new = head_tensor("k_new", k_new) + head_tensor("v_new", v_new)
    # `Slots` and `Sizes`, as one plain tuple: named ones take longer to build.
    places = slots.data_ptr(), slots.dtype == torch.int64, page_size, pages * page_size, tokens, heads
    grid = ceil_div(tokens, constants.TOKENS), ceil_div(heads, constants.HEADS)
    launch((grid,), new + places + cache_tensor("cache.k", k) + cache_tensor("cache.v", v))


@torch.inference_mode()  # outside it, PyTorch refuses to write to a cache that was made in it
def append_with_torch(k_new: Tensor, v_new: Tensor, slots: Tensor, k: Scaled, v: Scaled) -> None:
    pages, page_size, _, _ = k.stored.shape
    slots, tokens = slots.long().sort(stable=True)
    wins = (slots >= 0) & (slots < pages * page_size)
    wins[:-1] &= slots[:-1] != slots[1:]
    slots, tokens = slots[wins], tokens[wins]
    largest = torch.finfo(k.stored.dtype).max
    for new, pool in ((k_new, k), (v_new, v)):
        # By a plain number, a GPU would multiply with its reciprocal.
        scale = torch.as_tensor(pool.factor, dtype=torch.float32, device=new.device)
        stored = (new[tokens].float() / scale).clamp(-largest, largest).to(pool.stored.dtype)
        pool.stored[slots // page_size, slots % page_size] = stored
