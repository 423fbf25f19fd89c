"""Tensors as kernel arguments, and the alignment that the kernels were promised for them."""

import math
from typing import NamedTuple

import torch

from surefoot import checks
from surefoot.attention.kernels.arguments import LONGEST, Lse, Pool, Rows, Table
from surefoot.errors import InputError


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
    unit, size = alignment(tensor.shape[-1], tensor.dtype), tensor.itemsize
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return not tensor.numel() or (
        tensor.stride(-1) == 1
        and tensor.data_ptr() % unit == 0
        and all(length == 1 or stride * size % unit == 0 for length, stride in outer)
    )


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def rows_of(name: str, tensor: torch.Tensor) -> Rows:
    """``tensor`` is ``[tokens, heads, head_dim]`` of two- or four-byte elements."""
    base, (token_stride, head_stride, last) = tensor.data_ptr(), tensor.stride()
    if last != 1 or (base | (token_stride | head_stride) * tensor.itemsize) % 16:
        token_stride, head_stride = _used_strides(name, tensor)
    return Rows(base, token_stride, head_stride)


def pool_of(name: str, cache: Scaled) -> Pool:
    tensor, scale, scale_tensor = cache
    base, (page_stride, slot_stride, head_stride, last) = tensor.data_ptr(), tensor.stride()
    if last != 1 or (base | (page_stride | slot_stride | head_stride) * tensor.itemsize) % 16:
        page_stride, slot_stride, head_stride = _used_strides(name, tensor)
    return Pool(base, page_stride, slot_stride, head_stride, scale, address_of(scale_tensor))


def table_of(block_table: torch.Tensor, keys: torch.Tensor) -> Table:
    (requests, width), (pages, page_size, _, _) = block_table.shape, keys.shape
    capacity = min(width * page_size, LONGEST) if pages else 0
    return Table(block_table.data_ptr(), block_table.stride(0), requests, min(pages, 2**31 - 1), capacity)


def lse_of(tensor: torch.Tensor | None) -> Lse:
    return _NO_LSE if tensor is None else Lse(tensor.data_ptr(), tensor.stride(0))


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


_NO_LSE = Lse(0, 0)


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
