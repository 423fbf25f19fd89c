"""One of vLLM's attention layers: its spec, its cache writes and its call."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

from surefoot.deploy.servers import VLLM_PAGE_SIZE
from surefoot.errors import InputError
from surefoot.integrations.vllm import sampler
from surefoot.integrations.vllm.masks import GroupStep
from surefoot.integrations.vllm.planners import planner_for
from surefoot.ops.attention.exports import AttentionSpec, KVCache, aligned

#: By vLLM's --kv-cache-dtype. None is the model's.
CACHE_DTYPES = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
ATTENTION_TYPES = ("decoder", "encoder_only")


class SurefootImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse_unserved(kv_cache_dtype, others | {f"attn_type={attn_type}": attn_type not in ATTENTION_TYPES or None})
        self.is_encoder = attn_type != "decoder"
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        spec = AttentionSpec(
            q_heads=num_heads,
            kv_heads=num_kv_heads,
            head_dim=head_size,
            page_size=VLLM_PAGE_SIZE,
            dtype=torch.get_default_dtype(),  # the model's, while vLLM builds it
            kv_dtype=CACHE_DTYPES[kv_cache_dtype],
            window=sliding_window,
            softcap=logits_soft_cap or None,
            sinks=sinks is not None,
            alibi=alibi_slopes is not None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )
        if self.is_encoder:  # a window in both directions is a causal one, with key stops
            spec = replace(spec, page_size=None, kv_dtype=None, causal=sliding_window is not None)
        self.planner = planner_for(spec, get_current_vllm_config())
        self._sinks = None if sinks is None else self.planner.as_float32(sinks)
        self._slopes = None
        if alibi_slopes is not None:
            self._slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=self.planner.attention.device)
        # Weak, because vLLM makes a cache for profiling and needs its memory back for the real one.
        self._caches = WeakTensorKeyDictionary()
        sampler.install()

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        tokens = slots.shape[0]  # the keys may be padded for a graph
        if tokens and kv_cache.numel():
            self.cache_of(layer, kv_cache).append(key[:tokens], value[:tokens], slots)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: GroupStep | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """vLLM passes the output's scales only to backends that claim to fuse them."""
        if attn_metadata is None:  # it is measuring memory, and has no cache yet
            return output.zero_()
        forward_pass = get_forward_context()
        step = attn_metadata.for_layer(self.planner.attention.spec, query.shape[0], layer.use_mm_prefix, forward_pass)
        attention = self.planner.ready_for(step, forward_pass)
        cache = KVCache(aligned(key)[None], aligned(value)[None]) if self.is_encoder else self.cache_of(layer, kv_cache)
        return attention(query, cache, out=output, scale=self.scale, sinks=self._sinks, alibi_slopes=self._slopes)

    def cache_of(self, layer: Any, kv_cache: Tensor) -> KVCache:
        """``kv_cache`` is ``[blocks, kv_heads, block_size, 2 * head_dim]``, K then V. fp8 comes as bytes."""
        cache: KVCache | None = self._caches.get(kv_cache)
        if cache is None:
            dtype = self.planner.attention.spec.cache_dtype
            k, v = kv_cache.detach().view(dtype).transpose(1, 2).split(self.head_size, dim=-1)
            k_scale, v_scale = (layer._k_scale, layer._v_scale) if dtype.itemsize == 1 else (None, None)
            cache = self._caches[kv_cache] = KVCache(k, v, k_scale=k_scale, v_scale=v_scale)
        return cache


def refuse_unserved(kv_cache_dtype: str, others: dict[str, Any]) -> None:
    """A model that names its backend's class gets here without vLLM's own checks."""
    is_fp8 = kv_cache_dtype.startswith("fp8")
    unserved = {
        f"--kv-cache-dtype {kv_cache_dtype}": kv_cache_dtype not in CACHE_DTYPES,
        "this GPU's kind of fp8 cache": is_fp8 and current_platform.fp8_dtype() != torch.float8_e4m3fn,
        **{f"the attention option {name}": value is not None for name, value in others.items()},
    }
    if names := [name for name, is_asked in unserved.items() if is_asked]:
        raise InputError(f"Surefoot does not serve {' or '.join(names)}. Use another --attention-backend.")
