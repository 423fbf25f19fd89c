"""The attention of vision and audio towers: no cache, no mask, and no limit that vLLM states."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from surefoot.deploy.servers import why_attention_stays
from surefoot.devices import gpu_of, resolve
from surefoot.integrations.vllm.takeover.small import computes_as
from surefoot.ops.attention.exports import (
    AttentionSpec,
    KVCache,
    PagedAttention,
    aligned,
    are_head_sizes,
    batch_of_ragged,
    paged_attention,
)
from surefoot.ops.limits import limits_around
from surefoot.runtime.opaque import opaque


def take_over(module: Any, vllm_config: Any) -> str | None:
    """Returns why it cannot."""
    heads, size = (module.num_heads, module.num_kv_heads), module.head_size
    if getattr(vllm_config.model_config.multimodal_config, "mm_encoder_attn_backend", None):
        return "--mm-encoder-attn-backend is given"
    # For FlashInfer, the model counts its sequences' edges in elements.
    is_plain = not module.fp8_enabled and module.attn_backend is not AttentionBackendEnum.FLASHINFER
    if not (is_plain and computes_as(module, MMEncoderAttention) and are_head_sizes(size, size)):
        return f"it has no kernel for this {type(module).__name__}"
    options = {"page_size": None, "dtype": module.dtype, "causal": False, "batch_invariant": envs.VLLM_BATCH_INVARIANT}
    spec = AttentionSpec(q_heads=heads[0], kv_heads=heads[1], head_dim=size, **options)
    device = resolve(vllm_config.device_config.device)
    if reason := why_attention_stays(spec, gpu_of(device)):
        return reason
    PagedAttention(spec, limits_around(1, 1), device=device)  # loads the kernels

    def forward(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor | None = None, *_: Any, **__: Any) -> Any:
        q, k, v = (part.reshape(*part.shape[:2], -1, size) for part in (query, key, value))
        return _attend(q, k, v, cu_seqlens, module.scale).view(query.shape)

    module._forward_method = forward
    return None


@opaque("vllm_tower_attention", fake=lambda q, *_: q.new_empty(q.shape))
def _attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, scale: float) -> Tensor:
    """All are ``[rows, tokens, heads, head_dim]``. Without ``cu_seqlens``, each row is one sequence."""
    if cu_seqlens is None:
        rows = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        batch = batch_of_ragged(rows * q.shape[1], rows * k.shape[1])
    else:
        batch = batch_of_ragged(cu_seqlens, cu_seqlens)
    cache = KVCache(aligned(k.flatten(0, 1))[None], aligned(v.flatten(0, 1))[None])
    options = {"scale": scale, "causal": False, "batch_invariant": envs.VLLM_BATCH_INVARIANT}
    out: Tensor = paged_attention(q.flatten(0, 1), cache, batch, **options)
    return out.view(q.shape)
