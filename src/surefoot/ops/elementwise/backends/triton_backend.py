"""The kernels' launches. Tensors that are not aligned for them go to the PyTorch twin."""

import torch
from torch import Tensor

from surefoot.devices import Gpu, gpu_of
from surefoot.ops.attention.api.append import append
from surefoot.ops.elementwise.backends.base import CacheWrite, ElementwiseBackend, NormParams, Rotation
from surefoot.ops.elementwise.backends.torch_backend import TorchBackend
from surefoot.ops.elementwise.backends.variants import VECTOR, unsupported_reason, variant_of
from surefoot.ops.elementwise.spec import NORM, ElementwiseSpec
from surefoot.ops.linear.backends.base import QuantizedInput
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import triton_fit
from surefoot.runtime.loader import load
from surefoot.runtime.variant import Variant, address_of, ceil_div

_ABSENT, _NOT_ROUNDED = (0, 0, 0), (0, 0, 0, 0)
_NO_CACHE = 0, 0, 1, 0, *(0, 0, 0, 0, 1.0, 0) * 2


class _Misaligned(Exception):
    pass


class TritonBackend(ElementwiseBackend):
    name = "triton"

    @classmethod
    def fit(cls, spec: ElementwiseSpec, gpu: Gpu) -> Fit:
        if reason := unsupported_reason(spec):
            return Fit(reason)
        if spec.kv_dtype == torch.float8_e5m2 and not gpu.is_real:
            return Fit("Triton's interpreter rounds to float8_e5m2 wrongly")
        return triton_fit(gpu, spec.dtype)

    @classmethod
    def variants(cls, spec: ElementwiseSpec, gpu: Gpu) -> list[Variant]:
        return [variant_of(spec, gpu)]

    def __init__(self, spec: ElementwiseSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        variant = variant_of(spec, gpu_of(device))
        (self._launch,), self._constants = load(device, [variant]), variant.constants
        self._twin = TorchBackend(spec, device)

    def can_round(self, room: QuantizedInput, x: Tensor, *others: Tensor | None) -> bool:
        """A program must have a token to itself, and for a token's one scale it must see the whole row."""
        try:
            for each in (x, *others):
                if each is not None:
                    _start(each)
        except _Misaligned:
            return False
        _, _, group_stride, static_scale = room.quantized
        if self.spec.operation == NORM:
            return bool(self._constants.ROWS == 1)
        return bool(group_stride or static_scale or x.shape[-1] <= self._constants.WIDTH)

    def norm(
        self, x: Tensor, residual: Tensor | None, params: NormParams, out: Tensor | QuantizedInput, sums: Tensor | None
    ) -> None:
        tokens, heads = len(x), x.shape[1] if x.ndim == 3 else 1
        try:
            inputs = *_rows(x), *(_ABSENT if residual is None else _rows(residual)), tokens, heads, self.spec.width
            values = *inputs, *self._norm_weight(params), *_results(out, sums)
        except _Misaligned:
            return self._twin.norm(x, residual, params, out, sums)
        self._launch(((ceil_div(tokens * heads, self._constants.ROWS), 1),), values)

    def pairwise(self, first: Tensor, second: Tensor, out: Tensor | QuantizedInput) -> None:
        tokens, width = first.shape
        try:
            values = *_rows(first), *_rows(second), tokens, 1, width, *_results(out, None)
        except _Misaligned:
            return self._twin.pairwise(first, second, out)
        self._launch(((tokens * ceil_div(width, self._constants.WIDTH), 1),), values)

    def rope(
        self, q: Tensor, k: Tensor, params: tuple[NormParams, NormParams], by: Rotation, write: CacheWrite | None
    ) -> None:
        (tokens, q_heads, head_dim), kv_heads, heads = q.shape, k.shape[1], self._constants.HEADS
        try:
            inputs = *_rows(q), *_rows(k), *(_rows(write.v) if write else _ABSENT), tokens, 1, head_dim
            counts = q_heads, kv_heads, len(write.slots) if write else 0
            norms = *self._norm_weight(params[0]), *self._norm_weight(params[1])
            values = *inputs, *counts, *norms, *_angles(by), *(_cache(write) if write else _NO_CACHE)
        except _Misaligned:
            self._twin.rope(q, k, params, by, None)
            if write:  # the twin's own write waits for the GPU, which no CUDA graph allows
                append(k[: len(write.slots)], write.v[: len(write.slots)], write.slots, *write.k_cache, *write.v_cache)
            return
        self._launch(((tokens, ceil_div(q_heads, heads) + ceil_div(kv_heads, heads) * (2 if write else 1)),), values)

    def _norm_weight(self, params: NormParams) -> tuple[int, int, float, float]:
        weight, offset, eps = params
        if weight is None:
            return 0, 0, offset, eps
        base = _start(weight)
        return (base, 0, offset, eps) if weight.dtype == self.spec.dtype else (0, base, offset, eps)


def _start(tensor: Tensor) -> int:
    """The stride of an axis of one is never used, so it does not count."""
    base, shape, (*strides, last) = tensor.data_ptr(), tensor.shape, tensor.stride()
    if last != 1 or base & 15 or shape[-1] % VECTOR:
        raise _Misaligned
    for axis, stride in enumerate(strides):
        if stride % VECTOR and shape[axis] > 1:
            raise _Misaligned
    return base


def _rows(tensor: Tensor) -> tuple[int, int, int]:
    """`Rows`. A matrix has only head 0, so its second stride may be anything that keeps the promise."""
    strides = tensor.stride()
    return _start(tensor), strides[0] & -VECTOR, strides[1] & -VECTOR


def _results(out: Tensor | QuantizedInput, sums: Tensor | None) -> tuple[int, ...]:
    """`Results` and `Quantized`."""
    sums_base = 0 if sums is None else _start(sums)
    return (
        (0, sums_base, *out.quantized) if isinstance(out, QuantizedInput) else (_start(out), sums_base, *_NOT_ROUNDED)
    )


def _angles(by: Rotation) -> tuple[int, ...]:
    (cos, stride, _), (sin, other_stride, _) = _rows(by.cos), _rows(by.sin)
    if stride != other_stride:
        raise _Misaligned
    return cos, sin, stride, *by.cos.shape, address_of(by.positions)


def _cache(write: CacheWrite) -> tuple[float, ...]:
    """`Slots`, then a `CacheTensor` and a `Scale` for each of K and V."""
    (pages, page_size, _, _), slots = write.k_cache.stored.shape, write.slots
    values: tuple[float, ...] = slots.data_ptr(), slots.dtype == torch.int64, page_size, pages * page_size
    for stored, scale, scale_tensor in (write.k_cache, write.v_cache):
        values += _start(stored), *[each & -VECTOR for each in stored.stride()[:3]], scale, address_of(scale_tensor)
    return values
