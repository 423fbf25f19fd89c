"""Tensors as kernel arguments, and the alignment that the kernels were promised for them."""

import math
from typing import NamedTuple

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.attention.kernels.arguments import MAX_SEQ_LEN
from surefoot.runtime.variant import address_of


class Scaled(NamedTuple):
    """K or V of a cache. The real value is ``stored * scale``, or ``stored * scale_tensor`` if there is one."""

    stored: torch.Tensor
    scale: float
    scale_tensor: torch.Tensor | None

    @property
    def factor(self) -> float | torch.Tensor:
        return self.scale if self.scale_tensor is None else self.scale_tensor.reshape(())


def alignment(head_dim: int, dtype: torch.dtype) -> int:
    """In bytes: 16, or 8 where a head's own size allows no more."""
    return math.gcd(16, head_dim * dtype.itemsize)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether kernels can read it in place. The stride of a dimension of one is never used, so it does not count."""
    if tensor.is_contiguous() and not tensor.data_ptr() & 15:
        return True
    unit, size = alignment(tensor.shape[-1], tensor.dtype), tensor.itemsize
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return not tensor.numel() or (
        tensor.stride(-1) == 1
        and tensor.data_ptr() % unit == 0
        and all(length == 1 or stride * size % unit == 0 for length, stride in outer)
    )


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


# These run for every layer, and a named tuple is slow to build. So each returns a plain one, with the same fields. A
# quick test passes the usual layouts, and the exact one judges the rest.


def head_tensor(name: str, tensor: torch.Tensor) -> tuple[int, int, int]:
    """`HeadTensor`, for ``[tokens, heads, head_dim]`` of two- or four-byte elements."""
    base, (token_stride, head_stride, last) = tensor.data_ptr(), tensor.stride()
    if last != 1 or base & 15 or (token_stride | head_stride) & 7:
        token_stride, head_stride = _used_strides(name, tensor)
    return base, token_stride, head_stride


def cache_tensor(name: str, cache: Scaled) -> tuple[int, int, int, int, float, int]:
    """`CacheTensor` and `Scale`."""
    tensor, scale, scale_tensor = cache
    base, (page_stride, slot_stride, head_stride, last) = tensor.data_ptr(), cache_strides(tensor)
    if last != 1 or (base | (page_stride | slot_stride | head_stride) * tensor.itemsize) & 15:
        page_stride, slot_stride, head_stride = _used_strides(name, tensor)
    return base, page_stride, slot_stride, head_stride, scale, address_of(scale_tensor)


def cache_strides(tensor: torch.Tensor) -> tuple[int, int, int, int]:
    """With 0 for an axis of one, whose own is arbitrary. So a V that is a view of K has K's."""
    (pages, slots, heads, _), (page_stride, slot_stride, head_stride, last) = tensor.shape, tensor.stride()
    return page_stride * (pages != 1), slot_stride * (slots != 1), head_stride * (heads != 1), last


def block_table_of(block_table: torch.Tensor, cache_shape: torch.Size) -> tuple[int, int, int, int, int]:
    """`BlockTable`, up to its page size."""
    (requests, width), (pages, page_size, _, _) = block_table.shape, cache_shape
    capacity = width * page_size if pages else 0
    if capacity > MAX_SEQ_LEN or pages > MAX_SEQ_LEN:
        capacity, pages = min(capacity, MAX_SEQ_LEN), min(pages, 2**31 - 1)
    return block_table.data_ptr(), block_table.stride()[0], requests, pages, capacity


def lse_of(tensor: torch.Tensor | None) -> tuple[int, int]:
    """`Lse`."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride()[0])


def require_aligned(name: str, tensor: torch.Tensor) -> None:
    checks.unit_stride(name, tensor)
    if not is_aligned(tensor):
        unit = alignment(tensor.shape[-1], tensor.dtype)
        raise InputError(
            f"{name} starts {tensor.data_ptr() % unit} bytes past a {unit}-byte boundary and has strides of "
            f"{[stride * tensor.itemsize for stride in tensor.stride()[:-1]]} bytes; its address and strides must be "
            f"aligned to {unit} bytes. Allocate it anew, or use .clone(memory_format=torch.contiguous_format)."
        )


def _used_strides(name: str, tensor: torch.Tensor) -> list[int]:
    require_aligned(name, tensor)
    used = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [stride if length > 1 and tensor.numel() else 0 for length, stride in used]
