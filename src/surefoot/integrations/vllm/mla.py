"""MLA under vLLM. Short queries attend to the latent cache itself; longer ones are `mla_prefill`'s."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from surefoot.deploy.servers import VLLM_PAGE_SIZE
from surefoot.integrations.vllm import mla_prefill, sampler
from surefoot.integrations.vllm.backend import Claims, slower_than_vllm
from surefoot.integrations.vllm.layer import CACHE_DTYPES, refuse_unserved
from surefoot.integrations.vllm.planners import can_be_captured, planner_for
from surefoot.integrations.vllm.selection import MLA
from surefoot.integrations.vllm.start_up import log_start_up
from surefoot.ops.attention.exports import AttentionSpec, Batch, KVCache, Step

#: Per key and head, the latent costs 1,088 multiplications for each query. Decompressing it costs 512 x 256, and then
#: 320 for each query. The two meet at 171 queries.
_MOST_QUERIES_ON_THE_LATENT = 128


class MlaBackend(Claims, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [name for name in CACHE_DTYPES if name != "fp8_e5m2"]

    @staticmethod
    def get_name() -> str:
        return MLA

    @staticmethod
    def get_impl_cls() -> type["MlaImpl"]:
        return MlaImpl

    @staticmethod
    def get_builder_cls() -> type["MlaBuilder"]:
        return MlaBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Those that vLLM's own code for MLA takes, less the one with no rotated columns."""
        return [320, 576]

    @classmethod
    def validate_configuration(cls, head_size: int, dtype: torch.dtype, **asked: Any) -> list[str]:
        if asked["use_sparse"]:
            return ["sparse MLA not supported"]
        reasons: list[str] = super().validate_configuration(head_size, dtype, **asked)
        if reasons:
            return reasons
        latent = getattr(get_current_vllm_config().model_config.hf_text_config, "kv_lora_rank", None) or head_size - 64
        return slower_than_vllm("MLA", _latent_spec(1, head_size, latent, dtype, asked["kv_cache_dtype"] or "auto"))


@dataclass
class _Decodes(MLACommonDecodeMetadata):
    step: Step


class MlaBuilder(MLACommonMetadataBuilder):
    """vLLM puts the requests with at most `reorder_batch_threshold` queries first, and calls them decodes."""

    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = _MOST_QUERIES_ON_THE_LATENT

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if envs.VLLM_BATCH_INVARIANT:  # decompressed keys round otherwise, so no token may take that way
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        log_start_up(vllm_config, sampler.in_use["sampler"])

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.UNIFORM_BATCH if can_be_captured(vllm_config) else AttentionCGSupport.NEVER

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        **others: Any,
    ) -> _Decodes:
        batch = Batch(query_start_loc_device, seq_lens_device, block_table_tensor, max_query_len=max_query_len)
        return _Decodes(block_table_tensor, seq_lens_device, None, Step(batch))


class _Views(NamedTuple):
    """Of one latent cache. V is its compressed columns in both."""

    whole: KVCache
    parts: KVCache  # K is only the rotated columns


class MlaImpl(MLACommonImpl):
    """vLLM multiplies the queries into the latent's space, and the results out of it."""

    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        others = {name: options[name] for name in ("alibi_slopes", "sliding_window", "logits_soft_cap")}
        refuse_unserved(self.kv_cache_dtype, others | {"qk_rope_head_dim=0": not self.qk_rope_head_dim or None})
        self.supports_quant_query_input = False
        self._use_flashinfer_concat_mla_k = False  # it would compile
        config, dtype = get_current_vllm_config(), torch.get_default_dtype()
        spec = _latent_spec(self.num_heads, self.head_size, self.kv_lora_rank, dtype, self.kv_cache_dtype)
        self.planner = planner_for(spec, config)
        if not envs.VLLM_BATCH_INVARIANT:  # with it, every token attends to the latent
            mla_prefill.make_default(config)
        self._views = WeakTensorKeyDictionary()  # as in `SurefootImpl`
        sampler.install()

    def do_kv_cache_update(
        self, compressed: Tensor, rotated: Tensor, kv_cache: Tensor, slots: Tensor, _: str, scale: Tensor, *__: bool
    ) -> None:
        tokens = slots.shape[0]  # the keys may be padded for a graph
        if tokens and kv_cache.numel():
            parts = self._views_of(kv_cache, scale).parts
            parts.append(rotated[:tokens].view(tokens, 1, -1), compressed[:tokens, None], slots)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        attention = self.planner.ready_for(attn_metadata.decode.step, get_forward_context())
        q = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        return attention(q, self._views_of(kv_cache, layer._k_scale).whole, scale=self.scale), None

    def _views_of(self, kv_cache: Tensor, scale: Tensor) -> _Views:
        """``kv_cache`` is ``[blocks, block_size, head_size]``. fp8 may come as bytes."""
        views: _Views | None = self._views.get(kv_cache)
        if views is None:
            latent = kv_cache.detach().view(self.planner.attention.spec.cache_dtype)[:, :, None]
            compressed, rotated = latent.tensor_split([self.kv_lora_rank], -1)
            both = scale if latent.itemsize == 1 else None
            views = _Views(*(KVCache(k, compressed, k_scale=both, v_scale=both) for k in (latent, rotated)))
            self._views[kv_cache] = views
        return views


def _latent_spec(heads: int, head_size: int, latent: int, dtype: torch.dtype, kv_cache_dtype: str) -> AttentionSpec:
    return AttentionSpec(
        q_heads=heads,
        kv_heads=1,
        head_dim=head_size,
        v_head_dim=latent,
        page_size=VLLM_PAGE_SIZE,
        dtype=dtype,
        kv_dtype=CACHE_DTYPES[kv_cache_dtype],
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
    )
