"""The forward calls of ``flash-attn`` 2.8, with the keywords that FlashAttention-3, vLLM and SGLang add to them.

These calls have no planning step, so each one plans for itself. K and V are read where they lie, unless their head dim
is no multiple of 8 or their last stride is not 1. As in FlashAttention-3, V may have a head dim of its own, which the
output then has.
"""

from typing import Any

from torch import Tensor

from surefoot import checks
from surefoot.compat.absent import module_getattr
from surefoot.compat.arguments import count_to, edges, indices, plain, refuse, refuse_gradients, write
from surefoot.compat.flash_attn._attend import attend
from surefoot.compat.flash_attn._cache import append, cache_of, pages_of
from surefoot.compat.flash_attn._options import DESCALES, Options, WindowSize, options_of, table_of, window_of
from surefoot.compat.flash_attn._requests import Requests
from surefoot.errors import InputError
from surefoot.ops.attention.exports import KVCache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata"]
__getattr__ = module_getattr(__name__)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    **others: object,
) -> Any:
    """Dense attention. ``return_attn_probs`` gives ``(out, lse, an empty tensor)``, as it does there without dropout.

    q, out: ``[batch, queries, q_heads, head_dim]``
    k, v:   ``[batch, keys, kv_heads, head_dim]``
    lse:    ``[batch, q_heads, queries]``
    """
    refuse(dropout_p=dropout_p)
    refuse_gradients(q=q, k=k, v=v)
    checks.tensor("q", q, ("batch", "queries", "q_heads", "head_dim"), checks.FLOATS)
    checks.tensor("k", k, (len(q), "keys", "kv_heads", q.shape[3]), (q.dtype,), q.device)
    options = options_of(softmax_scale, window_of(window_size, causal), softcap, alibi_slopes, num_splits, others)
    cache, table = cache_of("k", k, v), count_to(len(q), q.device)[:, None]
    requests = Requests(_dense_edges(q), None, table.new_full((len(q),), k.shape[1]), table, None, q.shape[1], False)
    result = _results(q, v, cache, requests, options, out, return_attn_probs or return_softmax_lse)
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    **others: object,
) -> Any:
    """Ragged attention. ``seqused_k`` is each request's number of keys; with pages it can replace ``cu_seqlens_k``.

    q, out: ``[tokens, q_heads, head_dim]``
    k, v:   ``[keys, kv_heads, head_dim]``, or with a ``block_table``, ``[pages, page_size, kv_heads, head_dim]``
    lse:    ``[q_heads, tokens]``
    """
    refuse(dropout_p=dropout_p)
    refuse_gradients(q=q, k=k, v=v)
    checks.tensor("q", q, ("tokens", "q_heads", "head_dim"), checks.FLOATS)
    options = options_of(softmax_scale, window_of(window_size, causal), softcap, alibi_slopes, num_splits, others)
    wants_lse, table = return_attn_probs or return_softmax_lse, table_of(block_table, page_table)
    if wants_lse and alibi_slopes is not None and max_seqlen_k is not None:
        _refuse_an_lse_that_follows_a_bound(options, _bound("max_seqlen_k", max_seqlen_k, 0))

    queries, firsts, starts = edges("cu_seqlens_q", cu_seqlens_q, q.device), None, None
    if cu_seqlens_k is not None:
        keys = indices("cu_seqlens_k", cu_seqlens_k, queries.shape, q.device)
        firsts, ends = keys[:-1], keys[1:]
    elif seqused_k is None or table is None:
        raise InputError("cu_seqlens_k is missing; give it, or seqused_k and a block_table.")
    if table is None:  # all the keys are one page
        for name, tensor in {"k": k, "v": v}.items():
            checks.tensor(name, tensor, ("keys", "kv_heads", "head_dim"), (q.dtype,))
        k, v, table, starts = k[None], v[None], count_to(1, q.device).expand(len(queries) - 1, 1), firsts
    else:
        table = indices("block_table", table, (len(queries) - 1, "pages per request"), q.device)
    if seqused_k is not None:
        firsts, ends = None, indices("seqused_k", seqused_k, (len(queries) - 1,), q.device)

    cache = cache_of("k", k, v, takes_fp8=all(others.get(name) is None for name in DESCALES))
    checks.tensor("q", q, ("tokens", "q_heads", k.shape[3]), checks.FLOATS if k.itemsize == 1 else (k.dtype,), k.device)
    requests = Requests(queries, firsts, ends, table, starts, _bound("max_seqlen_q", max_seqlen_q, len(q)), True)
    result = _results(q, v, cache, requests, options, out, wants_lse)
    return (*result, q.new_empty(0)) if return_attn_probs else result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    out: Tensor | None = None,
    **others: object,
) -> Any:
    """Write ``k`` and ``v`` into the cache at ``cache_seqlens``, and attend. ``num_splits=1`` is batch-invariant.

    q, out:           ``[batch, queries, q_heads, head_dim]``, or with ``cu_seqlens_q``, ``[tokens, q_heads, head_dim]``
    k_cache, v_cache: ``[rows, slots, kv_heads, head_dim]``; with a ``block_table``, the rows are pages
    k, v:             ``[batch, new keys, kv_heads, head_dim]``
    lse:              ``[batch, q_heads, queries]``, or with ``cu_seqlens_q``, ``[q_heads, tokens]``
    """
    refuse(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    refuse_gradients(q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    options = options_of(softmax_scale, window_of(window_size, causal), softcap, alibi_slopes, num_splits, others)
    cache, device = cache_of("k_cache", k_cache, v_cache), k_cache.device
    rows = ("batch", "queries") if cu_seqlens_q is None else ("tokens",)
    checks.tensor("q", q, (*rows, "q_heads", k_cache.shape[3]), (k_cache.dtype,), device)
    if cu_seqlens_q is None:
        queries, longest = _dense_edges(q), q.shape[1]
    else:
        queries, longest = edges("cu_seqlens_q", cu_seqlens_q, device), _bound("max_seqlen_q", max_seqlen_q, len(q))
    count = len(queries) - 1
    table = pages_of(count, cache, table_of(block_table, page_table), cache_batch_idx)
    starts = None if cache_leftpad is None else indices("cache_leftpad", cache_leftpad, (count,), device)

    capacity, end = table.shape[1] * k_cache.shape[1], None
    if isinstance(cache_seqlens, Tensor):
        ends = indices("cache_seqlens", cache_seqlens, (count,), device)
    else:
        end = capacity if cache_seqlens is None else checks.integer("cache_seqlens", cache_seqlens, 0, capacity)
        ends = table.new_full((count,), end)
    if k is not None or v is not None:
        refuse(cu_seqlens_k_new=cu_seqlens_k_new)  # which says nothing without them
        if cache_seqlens is None or k is None or v is None:
            raise InputError("k, v and cache_seqlens go together; give all three to append to the cache.")
        checks.tensor("k", k, (count, "new keys", *k_cache.shape[2:]), (k_cache.dtype,), device)
        checks.tensor("v", v, (*k.shape[:3], v_cache.shape[3]), (k.dtype,), device)
        if end is not None and end + k.shape[1] > capacity:
            raise InputError(f"cache_seqlens is {end} of {capacity}; k's {k.shape[1]} more do not fit.")
        append(cache, (k_cache, v_cache), table, ends, k, v)
        ends = ends + k.shape[1]

    requests = Requests(queries, starts, ends, table, starts, longest, cu_seqlens_q is not None)
    return _results(q, v_cache, cache, requests, options, out, return_softmax_lse)


def get_scheduler_metadata(*arguments: object, **options: object) -> None:
    """FlashAttention-3 can schedule ahead with it. Here each call plans for itself, so there is none."""


def _dense_edges(q: Tensor) -> Tensor:
    rows = count_to(len(q) + 1, q.device)
    return rows if q.shape[1] == 1 else rows * q.shape[1]


def _bound(name: str, value: int | None, default: int) -> int:
    return default if value is None else checks.integer(name, plain(value), 0, 2**31)


def _refuse_an_lse_that_follows_a_bound(options: Options, max_seqlen_k: int) -> None:
    """FlashAttention drops a window of ``max_seqlen_k`` or more, and then counts ALiBi from another origin."""
    if options.window.right == 0 and options.window.left >= max_seqlen_k:
        raise InputError(
            f"window_size reaches {options.window.left} keys back and max_seqlen_k is {max_seqlen_k}. With "
            "alibi_slopes, FlashAttention's LSE then depends on that bound. Leave the window out."
        )


def _results(
    q: Tensor, v: Tensor, cache: KVCache, requests: Requests, options: Options, out: Tensor | None, lse: bool
) -> Any:
    """The output or ``(out, lse)``, shaped for a dense or a ragged q. ``v`` is the caller's, which is not padded."""
    v_head_dim = v.shape[3]
    shape = *q.shape[:-1], v_head_dim
    if out is not None:
        checks.tensor("out", out, shape, (q.dtype,), q.device)
    found, by_token = attend(q.flatten(0, -3), cache, requests, options, bool(lse))
    if v_head_dim % 8:
        found = found[..., :v_head_dim].contiguous()
    out = found.view(shape) if out is None else write(out, found.view(shape))
    return (out, by_token.view(q.shape[:-1]).mT.contiguous()) if lse else out
