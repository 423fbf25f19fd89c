"""Rotary position embedding, with the heads' norms before it and the cache write after it."""

import torch
from torch import Tensor

from surefoot import checks
from surefoot.devices import DeviceLike, resolve
from surefoot.errors import InputError
from surefoot.ops.attention.api.cache import KVCache
from surefoot.ops.elementwise.api import engine
from surefoot.ops.elementwise.api.norm import RMSNorm
from surefoot.ops.elementwise.backends.base import NormParams
from surefoot.ops.elementwise.spec import INTERLEAVED_ROPE, MAX_WIDTH, ROPE, ElementwiseSpec

_NO_CACHE = None, 1.0, None


class Rope(engine.Elementwise):
    """Rotates each head of q and k in place, in float32 and rounded once.

    interleaved:    a pair is two neighbours, as in GPT-J, and not half the rotary dimension apart, as in Llama
    q_norm, k_norm: of width ``head_dim``. They come before the rotation
    kv_dtype:       of the cache that it will write, if that is fp8
    """

    def __init__(
        self,
        head_dim: int,
        *,
        interleaved: bool = False,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        dtype: torch.dtype = torch.bfloat16,
        kv_dtype: torch.dtype | None = None,
        device: DeviceLike = "cuda",
        backend: str = "auto",
    ) -> None:
        operation = INTERLEAVED_ROPE if checks.switch("interleaved", interleaved) else ROPE
        width, device = checks.integer("head_dim", head_dim, 2, MAX_WIDTH), resolve(device)
        spec = ElementwiseSpec(operation=operation, width=width, dtype=dtype, kv_dtype=kv_dtype)
        self._params = *_params_of("q_norm", q_norm, spec, device), *_params_of("k_norm", k_norm, spec, device)
        super().__init__(spec, device, backend)

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
        *,
        v: Tensor | None = None,
        cache: KVCache | None = None,
        slots: Tensor | None = None,
    ) -> None:
        """q, k and v are ``[tokens, heads, head_dim]``.

        cos, sin:  ``[rows, rotary_dim / 2]``. A head's elements past ``rotary_dim`` are not rotated
        positions: int64 ``[tokens]``, each token's row, clamped to the table. Without them, token i has row i
        cache:     then k and v are written at ``slots``, as by `KVCache.append`, except that no slot may repeat.
                   Tokens past the end of ``slots`` are not written
        """
        self._check("q", q, ("tokens", "heads", self._spec.width))
        self._check("k", k, (q.shape[0], "kv_heads", self._spec.width))
        if q is k or 0 in q.stride() or 0 in k.stride():
            _refuse_overlap(q, k)
        self._check_angles(cos, sin, positions, q.shape[0])
        if cache is not None or v is not None or slots is not None:
            self._check_write(k, v, cache, slots)
        angles = cos, sin, None if positions is None else positions.contiguous()
        write = v, None if slots is None else slots.contiguous()
        keys, values = (_NO_CACHE, _NO_CACHE) if cache is None else (cache._keys, cache._values)
        # Inductor (PyTorch 2.13) loses the offset of a view that an operator writes, if that is dynamic, and a trace
        # cannot ask whether it is.
        is_compiling = torch.compiler.is_compiling()
        own_q, own_k = (q.clone(), k.clone()) if is_compiling else (q, k)
        engine.rope(self._key, own_q, own_k, *self._params, *angles, *write, *keys, *values)
        if is_compiling:
            q.copy_(own_q)
            k.copy_(own_k)

    def _check_angles(self, cos: Tensor, sin: Tensor, positions: Tensor | None, tokens: int) -> None:
        self._check("cos", cos, (tokens if positions is None else "rows", "pairs"))
        self._check("sin", sin, cos.shape)
        if not 0 < 2 * cos.shape[1] <= self._spec.width or (tokens and not cos.shape[0]):
            raise InputError(
                f"cos has shape {list(cos.shape)}; it must have a column for each pair that is rotated, from 1 to "
                f"{self._spec.width // 2}, and at least one row."
            )
        if positions is not None:
            checks.tensor("positions", positions, (tokens,), (torch.int64,), self.device)

    def _check_write(self, k: Tensor, v: Tensor | None, cache: KVCache | None, slots: Tensor | None) -> None:
        if v is None or cache is None or slots is None:
            raise InputError("To write the cache, give all of v, cache and slots.")
        self._check("v", v, k.shape)
        checks.instance("cache", cache, KVCache)
        if cache.k.dtype != self._spec.cache_dtype:
            found = checks.dtype_name(cache.k.dtype)
            raise InputError(f"The cache is {found}; build the Rope with kv_dtype=torch.{found}.")
        checks.tensor("cache.k", cache.k, ("pages", "page_size", *k.shape[1:]), (cache.k.dtype,), self.device)
        if cache.v.shape != cache.k.shape:
            raise InputError("The cache's V has another head size than its K. Write it with KVCache.append.")
        checks.tensor("slots", slots, ("tokens",), (torch.int64, torch.int32), self.device)
        if slots.shape[0] > k.shape[0]:
            raise InputError(f"slots has {len(slots)} entries, and there are {len(k)} tokens.")


def _refuse_overlap(q: Tensor, k: Tensor) -> None:
    """Returns if the axes with a stride of 0 repeat nothing."""
    if q is k and q.numel():
        raise InputError("q and k are the same tensor, and each is rotated in place. Give a copy as one of them.")
    for name, x in (("q", q), ("k", k)):
        if x.numel() and any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)):
            raise InputError(f"{name} has strides {list(x.stride())}, and is rotated in place. Use .contiguous().")


def _params_of(name: str, norm: RMSNorm | None, spec: ElementwiseSpec, device: torch.device) -> NormParams:
    if norm is None:
        return NormParams()
    checks.instance(name, norm, RMSNorm)
    checks.tensor(f"{name}.weight", norm.weight, (spec.width,), (spec.dtype, torch.float32), device)
    return norm._params
