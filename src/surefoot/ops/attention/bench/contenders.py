"""How each library is called for attention. Planning happens here, outside the timed call.

A builder returns None for a case that its kernel does not cover.
"""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from surefoot.compat import flash_attn
from surefoot.compat import flashinfer as as_flashinfer
from surefoot.ops.attention.api.cache import KVCache
from surefoot.ops.attention.api.server import PagedAttention
from surefoot.ops.attention.batch import Batch
from surefoot.ops.attention.bench.case import AttentionCase
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.ops.benchmark import CannotServe, Contender
from surefoot.ops.limits import Limits

_FLASHINFER_WORKSPACE_BYTES = 394 << 20  # vLLM's default
_FA3_MAX_HEAD_DIM = 256
_FLASHMLA_SIZES = 576, 512, 64  # the only ones that it takes: of the latent, of V, and of a page

_Builder = Callable[[AttentionCase], Contender | None]


def surefoot(case: AttentionCase, batch_invariant: bool = False) -> Contender:
    attention, _ = surefoot_planned(case, batch_invariant)
    caches = [KVCache(k, v) for k, v in zip(case.k, case.v, strict=True)]
    return lambda layer: attention(case.q, caches[layer], out=case.out)


def surefoot_planned(case: AttentionCase, batch_invariant: bool = False) -> tuple[PagedAttention, Batch]:
    workload = case.workload
    spec = AttentionSpec(
        q_heads=case.q_heads,
        kv_heads=case.kv_heads,
        head_dim=case.head_dim,
        v_head_dim=workload.v_head_dim,
        page_size=workload.page_size,
        kv_dtype=workload.kv_dtype,
        causal=workload.causal,
        window=workload.window,
        batch_invariant=batch_invariant,
    )
    requests, tokens = (2048, 32768) if workload.like_vllm else (256, 8192)
    limits = Limits(max_requests=max(requests, len(case.lengths)), max_tokens=max(tokens, len(case.q)))
    attention = PagedAttention(spec, limits, device=case.q.device)
    starts = case.cu_seqlens_k[:-1] if workload.page_size is None else None
    batch = Batch(
        case.cu_seqlens_q, case.seq_lens, case.block_table, kv_starts=starts, max_query_len=case.max_query_len
    )
    attention.plan(batch)
    return attention, batch


def surefoot_as_flash_attn(case: AttentionCase) -> Contender | None:
    """Unlike the others, it plans inside the timed call: its interface has no other place."""
    if case.workload.has_fp8_cache:
        return None
    options: Any = {"block_table": case.block_table, "causal": True, "window_size": _window_pair(case)}
    if case.max_query_len == 1:
        options["cache_seqlens"], q = case.seq_lens, case.q[:, None]
        return lambda layer: flash_attn.flash_attn_with_kvcache(q, case.k[layer], case.v[layer], **options)[:, 0]
    batch = case.cu_seqlens_q, case.cu_seqlens_k, case.max_query_len, case.max_seq_len
    return lambda layer: flash_attn.flash_attn_varlen_func(case.q, case.k[layer], case.v[layer], *batch, **options)


def surefoot_as_flashinfer(case: AttentionCase) -> Contender:
    workspace = case.q.new_empty(0)
    if case.max_query_len > 1:
        return _through_wrapper(case, as_flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace), case.cu_seqlens_q)
    return _through_wrapper(case, as_flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace))


def pytorch(case: AttentionCase) -> Contender:
    """Gathers the pages of each run of equal requests, and calls SDPA on them."""
    groups, request, device = [], 0, case.q.device
    for count, new, total in case.workload.requests:
        first_page = max(0, total - new + 1 - (case.workload.window or total)) // case.page_size
        pages = case.block_table[request : request + count, first_page : case.page_counts[request]]
        keys = torch.arange(first_page * case.page_size, total, device=device)
        distance = torch.arange(total - new, total, device=device)[:, None] - keys
        visible = (distance >= 0) & (distance < (case.workload.window or total))
        causal = new == total and not case.workload.window
        mask = None if causal or visible.all() else visible
        groups.append((slice(case.edges[request], case.edges[request + count]), pages, len(keys), mask, causal))
        request += count

    def run(layer: int) -> Tensor:
        for rows, pages, keys, mask, causal in groups:
            q = case.q[rows].unflatten(0, (len(pages), -1))
            k, v = (pool[layer][pages].flatten(1, 2)[:, :keys].to(q.dtype).transpose(1, 2) for pool in (case.k, case.v))
            out = torch.nn.functional.scaled_dot_product_attention(
                q.transpose(1, 2), k, v, attn_mask=mask, is_causal=causal, enable_gqa=True
            )
            case.out[rows].view(q.shape).copy_(out.transpose(1, 2))
        return case.out

    return run


def flash_attention_3(case: AttentionCase, splits: int = 0) -> Contender:
    """With ``splits`` at 0 it chooses how many. One is its way to batch invariance.

    Over ragged K and V it plans inside the timed call, as it does in vLLM.
    """
    workload, value_dim = case.workload, case.workload.value_dim
    if workload.latent and workload.has_fp8_cache:
        raise CannotServe("vLLM gives it no latent in fp8")
    if not workload.latent and case.head_dim > _FA3_MAX_HEAD_DIM:
        raise CannotServe(f"its head dims end at {_FA3_MAX_HEAD_DIM}")
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    q, q_v, k, v = case.q.to(workload.kv_dtype), None, case.k, case.v  # with an fp8 cache it takes only an fp8 query
    if workload.latent:  # its q and K are the rotated columns. It multiplies the rest of the query by V
        q, q_v, k = q[..., value_dim:], q[..., :value_dim], [layer[..., value_dim:] for layer in k]
    keys: dict[str, Tensor]
    if workload.page_size is None:
        k, v, keys = [layer[0] for layer in k], [layer[0] for layer in v], {"cu_seqlens_k": case.cu_seqlens_k}
    else:
        schedule = _fa3_schedule(case, q.shape[-1], splits)
        keys = {"seqused_k": case.seq_lens, "block_table": case.block_table, "scheduler_metadata": schedule}
    descale = _unit_scales(case) if workload.has_fp8_cache else None
    attend = functools.partial(
        flash_attn_varlen_func,
        q,
        q_v=q_v,
        max_seqlen_q=case.max_query_len,
        cu_seqlens_q=case.cu_seqlens_q,
        max_seqlen_k=case.max_seq_len,
        softmax_scale=case.scale,
        causal=workload.causal,
        window_size=list(_window_pair(case)),
        num_splits=splits,
        fa_version=3,
        out=case.out,
        **keys,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale),
    )

    def run(layer: int) -> Tensor:
        attend(k[layer], v[layer])
        return case.out

    return run


def _fa3_schedule(case: AttentionCase, head_dim: int, splits: int) -> Any:
    from vllm.vllm_flash_attn import get_scheduler_metadata

    return get_scheduler_metadata(
        len(case.lengths),
        case.max_query_len,
        case.max_seq_len,
        case.q_heads,
        case.kv_heads,
        head_dim,
        case.seq_lens,
        qkv_dtype=case.workload.kv_dtype,
        headdim_v=case.workload.value_dim,
        cu_seqlens_q=case.cu_seqlens_q,
        page_size=case.page_size,
        causal=case.workload.causal,
        window_size=_window_pair(case),
        num_splits=splits,
    )


def flash_mla(case: AttentionCase) -> Contender | None:
    """Its 16-bit kernel plans in its first call, which is the one that is checked and not timed."""
    workload, requests = case.workload, len(case.lengths)
    if not workload.latent:
        return None
    if (case.head_dim, workload.value_dim, workload.page_size) != _FLASHMLA_SIZES or workload.window:
        raise CannotServe("it takes a latent of {}, a V of {}, pages of {} and no window".format(*_FLASHMLA_SIZES))
    if len(case.q) != requests * case.max_query_len:
        raise CannotServe("every request must have as many new tokens as the others")
    from vllm.v1.attention.ops import flashmla

    q = case.q.to(workload.kv_dtype).unflatten(0, (requests, -1))  # with an fp8 cache it takes only an fp8 query
    batch = case.block_table, case.seq_lens, workload.value_dim
    options: dict[str, Any] = {"softmax_scale": case.scale, "causal": workload.causal}
    if workload.has_fp8_cache:
        attend, rows = flashmla.flash_mla_with_kvcache_fp8, case.max_query_len * case.q_heads // case.kv_heads
        plan = flashmla.get_mla_metadata_dense_fp8(case.seq_lens, rows, case.kv_heads)
        options |= dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device=q.device))
    else:
        attend, plan = flashmla.flash_mla_with_kvcache, flashmla.get_mla_metadata()
    return lambda layer: attend(q, case.k[layer], *batch, *plan, **options)[0].flatten(0, 1)


def vllm_triton(case: AttentionCase) -> Contender:
    from vllm.v1.attention.ops.triton_unified_attention import KVQuantMode, unified_attention

    # As vLLM sets them: batches of up to this many requests are split into this many segments.
    split_requests, segments = 128 // case.kv_heads, 16
    sums = torch.empty(split_requests * 8, case.q_heads, segments, device=case.q.device)
    attend = functools.partial(
        unified_attention,
        case.q,
        out=case.out,
        cu_seqlens_q=case.cu_seqlens_q,
        max_seqlen_q=case.max_query_len,
        seqused_k=case.seq_lens,
        max_seqlen_k=case.max_seq_len,
        softmax_scale=case.scale,
        causal=True,
        window_size=_window_pair(case),
        block_table=case.block_table,
        softcap=0,
        q_descale=None,
        k_descale=_unit_scales(case),
        v_descale=_unit_scales(case),
        seq_threshold_3D=split_requests,
        num_par_softmax_segments=segments,
        softmax_segm_output=sums.new_empty(*sums.shape, case.head_dim),
        softmax_segm_max=torch.empty_like(sums),
        softmax_segm_expsum=sums,
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if case.workload.has_fp8_cache else KVQuantMode.NONE,
    )
    return _into_out(case, attend)


def flashinfer_paged(case: AttentionCase, backend: str) -> Contender | None:
    import flashinfer

    if backend == "fa3" and (case.max_query_len < 16 or case.workload.has_fp8_cache):
        return None
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_flashinfer_workspace(case), "NHD", backend=backend)
    return _through_wrapper(case, wrapper, case.cu_seqlens_q)


def flashinfer_persistent(case: AttentionCase) -> Contender | None:
    import flashinfer

    if case.workload.window or case.workload.has_fp8_cache or case.head_dim != 128:
        return None
    wrapper = flashinfer.BatchAttention("NHD")
    shape = (*case.workload.heads, case.head_dim, case.page_size)
    wrapper.plan(case.cu_seqlens_q, _page_edges(case), case.pages, case.seq_lens, *shape, causal=True)
    return _into_out(case, lambda k, v: wrapper.run(case.q, (k, v), out=case.out))


def flashinfer_xqa(case: AttentionCase) -> Contender | None:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache

    if case.max_query_len > 1 or case.workload.has_fp8_cache:
        return None
    batch = (_flashinfer_workspace(case), case.block_table, case.seq_lens, case.max_seq_len)
    options = {"bmm1_scale": case.scale, "window_left": _window_pair(case)[0], "out": case.out}
    return _into_out(case, lambda k, v: xqa_batch_decode_with_kv_cache(case.q, (k, v), *batch, **options))


def _if_plain(build: _Builder) -> _Builder:
    return lambda case: build(case) if case.workload.is_plain else None


CONTENDERS: dict[str, _Builder] = {
    "surefoot": surefoot,
    "surefoot-invariant": functools.partial(surefoot, batch_invariant=True),
    "surefoot-as-flashinfer": _if_plain(surefoot_as_flashinfer),
    "surefoot-as-flash-attn": _if_plain(surefoot_as_flash_attn),
    "fa3": flash_attention_3,
    "fa3-one-split": functools.partial(flash_attention_3, splits=1),
    "flashmla": flash_mla,
    "vllm-triton": _if_plain(vllm_triton),
    "flashinfer": _if_plain(functools.partial(flashinfer_paged, backend="fa2")),
    "flashinfer-fa3": _if_plain(functools.partial(flashinfer_paged, backend="fa3")),
    "flashinfer-persistent": _if_plain(flashinfer_persistent),
    "flashinfer-xqa": _if_plain(flashinfer_xqa),
    "pytorch": _if_plain(pytorch),
}


def _through_wrapper(case: AttentionCase, wrapper: Any, *qo_indptr: Tensor) -> Contender:
    """For FlashInfer's paged wrappers. The decode one takes no ``qo_indptr``."""
    page_size = case.page_size
    wrapper.plan(
        *qo_indptr,
        _page_edges(case),
        case.pages,
        (case.seq_lens - 1) % page_size + 1,
        *case.workload.heads,
        page_size,
        window_left=_window_pair(case)[0],
        q_data_type=case.q.dtype,
        kv_data_type=case.workload.kv_dtype,
        **({"causal": True} if case.max_query_len > 1 else {}),
    )
    return _into_out(case, lambda k, v: wrapper.run(case.q, (k, v), out=case.out))


def _into_out(case: AttentionCase, attend: Callable[[Tensor, Tensor], object]) -> Contender:
    def run(layer: int) -> Tensor:
        attend(case.k[layer], case.v[layer])
        return case.out

    return run


def _window_pair(case: AttentionCase) -> tuple[int, int]:
    """The keys seen to the left and right of a query's own; -1 is no limit."""
    return (case.workload.window - 1, 0) if case.workload.window else (-1, -1)


def _unit_scales(case: AttentionCase) -> Tensor:
    return torch.ones(len(case.lengths), case.kv_heads, device=case.q.device)


def _page_edges(case: AttentionCase) -> Tensor:
    return case.pages.new_tensor([0, *accumulate(case.page_counts)])


def _flashinfer_workspace(case: AttentionCase) -> Tensor:
    return torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=case.q.device)
