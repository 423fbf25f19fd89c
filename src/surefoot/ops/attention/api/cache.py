"""The paged K/V cache."""

import torch
from torch import Tensor

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.attention.api.append import append
from surefoot.ops.attention.backends.tensors import Scaled
from surefoot.ops.attention.spec import FP8

Scale = float | Tensor | None


class KVCache:
    """A view of the caller's K and V, each ``[pages, page_size, kv_heads, head_dim]``. They are never copied.

    V may have a head size of its own. It may be K's first columns, as in MLA: ``KVCache(latent, latent[..., :512])``.
    Any strides will do if the last is 1. The real value is ``stored * scale``. A scale is a number or a one-element
    tensor; one that is float32 and on the cache's device is read afresh by every call.
    """

    def __init__(self, k: Tensor, v: Tensor, *, k_scale: Scale = None, v_scale: Scale = None) -> None:
        if isinstance(k, Tensor) and k.dtype == torch.uint8:
            raise InputError("k is uint8. View an fp8 cache as its float8 type; 4-bit caches are not supported.")
        checks.tensor("k", k, ("pages", "page_size", "kv_heads", "head_dim"), (*checks.FLOATS, *FP8))
        checks.tensor("v", v, (*k.shape[:3], "v_head_dim"), (k.dtype,), k.device)
        if k.shape[2] == 1 and v.shape[3] < k.shape[3] and (k_scale is None) != (v_scale is None):
            raise InputError("Only one of k_scale and v_scale is given. For MLA, give the latent's scale as both.")
        checks.unit_stride("k", k)
        checks.unit_stride("v", v)
        self._keys, self._values = _scaled("k_scale", k, k_scale), _scaled("v_scale", v, v_scale)

    @property
    def k(self) -> Tensor:
        return self._keys.stored

    @property
    def v(self) -> Tensor:
        return self._values.stored

    @property
    def k_scale(self) -> float | Tensor:
        return self._keys.factor

    @property
    def v_scale(self) -> float | Tensor:
        return self._values.factor

    def append(self, k_new: Tensor, v_new: Tensor | None, slots: Tensor) -> None:
        """Write ``[tokens, kv_heads, head_dim]`` at ``slots``, each ``page * page_size + offset``, or -1 to skip.

        Values are divided by the scale and saturate at the cache's range. Of duplicate slots, the last wins.
        Where V is a view of K, ``v_new`` may be None; if it is given, it takes the place of ``k_new``'s first columns.
        """
        k = self.k
        checks.tensor("k_new", k_new, ("tokens", *k.shape[2:]), checks.FLOATS, k.device)
        if v_new is not None:
            checks.tensor("v_new", v_new, (*k_new.shape[:2], self.v.shape[3]), (k_new.dtype,), k.device)
        checks.tensor("slots", slots, k_new.shape[:1], (torch.int64, torch.int32), k.device)
        append(_detached(k_new), None if v_new is None else _detached(v_new), slots, *self._keys, *self._values)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _scaled(name: str, stored: Tensor, scale: Scale) -> Scaled:
    stored = _detached(stored)
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise InputError(f"{name} has shape {list(scale.shape)}; per-head scales are not supported, so give one.")
        return Scaled(stored, 1.0, scale.detach().to(stored.device, torch.float32))
    if scale is not None and checks.number(name, scale) <= 0:
        raise InputError(f"{name} is {scale!r}; it must be above 0.")
    return Scaled(stored, 1.0 if scale is None else float(scale), None)
