"""Transformers' attention interface, on top of `PagedAttention`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import InputError
from surefoot.integrations.transformers.gradients import refusing_backward
from surefoot.integrations.transformers.masks import ADVICE, Mask
from surefoot.ops.attention.exports import (
    MAX_HEAD_DIM,
    MAX_QK_DIM,
    AttentionSpec,
    Batch,
    KVCache,
    PagedAttention,
    aligned,
    are_head_sizes,
    head_sizes,
    paged_attention,
)
from surefoot.ops.limits import limits_around
from surefoot.tuning.search import within_a_call

# Keyword arguments with which a model asks for more than Surefoot computes.
_UNSUPPORTED = {
    "position_bias": "an additive position bias",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "sinks other than s_aux",
    "output_attentions": "the attention weights",
}

_backends_seen: ContextVar[set[str] | None] = ContextVar("backends_seen", default=None)


@contextmanager
def recording_backends() -> Iterator[set[str]]:
    """Collects the backends that serve a model inside the block. It stays empty if the model goes around Surefoot."""
    seen: set[str] = set()
    token = _backends_seen.set(seen)
    try:
        yield seen
    finally:
        _backends_seen.reset(token)


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    batch_invariant: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    """The inputs are [batch, heads, tokens, head_dim]; the result is [batch, tokens, heads, V's head_dim]."""
    _refuse_unsupported(dropout, options)
    mask = _mask_for(module, query, key, attention_mask, options)
    rows, heads, tokens, head_dim = query.shape
    v_head_dim = value.shape[3]
    _require_head_sizes(head_dim, v_head_dim)
    if key.dtype != query.dtype or value.dtype != query.dtype:  # under autocast, rotary embedding widens q and k
        query, key = query.to(value.dtype), key.to(value.dtype)
    q = query.transpose(1, 2).reshape(rows * tokens, heads, head_dim)
    cache = KVCache(_as_pages(key), _as_pages(value))
    window = mask.window_in(options.get("sliding_window"))
    softcap, sinks = options.get("softcap"), options.get("s_aux")
    sinks = None if sinks is None else sinks.detach().float().reshape(-1)

    if torch.compiler.is_compiling():  # building a PagedAttention cannot be traced, so each layer plans for itself
        mask.require_served_by(window)
        out = paged_attention(
            q,
            cache,
            mask.batch,
            scale=scaling,
            causal=mask.causal,
            window=window,
            softcap=softcap,
            sinks=sinks,
            batch_invariant=batch_invariant,
        )
    else:
        spec = AttentionSpec(
            q_heads=heads,
            kv_heads=key.shape[1],
            **head_sizes(head_dim, v_head_dim),
            page_size=None,
            dtype=q.dtype,
            causal=mask.causal,
            window=window,
            softcap=softcap,
            sinks=sinks is not None,
            batch_invariant=batch_invariant,
        )
        out = _planned(mask, spec, q.device)(aligned(q), cache, scale=scaling, sinks=sinks)
    if torch.is_grad_enabled():
        out = refusing_backward(out, query, key, value)
    return out.view(rows, tokens, heads, v_head_dim), None


def _refuse_unsupported(dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise InputError(f"dropout is {dropout}, and Surefoot is for inference. Call model.eval().")
    for name, meaning in _UNSUPPORTED.items():
        if options.get(name) is not None and options[name] is not False:
            raise InputError(f"The model asks for {meaning} ({name}), which Surefoot does not support. {ADVICE}")


def _require_head_sizes(head_dim: int, v_head_dim: int) -> None:
    if not are_head_sizes(head_dim, v_head_dim):
        own_v = f" ({v_head_dim} in V)" if v_head_dim != head_dim else ""
        raise InputError(
            f"The model's head dim is {head_dim}{own_v}, and Surefoot takes multiples of 8, up to {MAX_QK_DIM} in K "
            f"and {MAX_HEAD_DIM} in V. {ADVICE}"
        )


def _mask_for(module: torch.nn.Module, query: Tensor, key: Tensor, mask: object, options: dict[str, Any]) -> Mask:
    if mask is None:
        causal = options.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
        return Mask.whole(query, key, causal, options.get("sliding_window"))
    if not isinstance(mask, Mask):
        raise InputError(
            "The attention mask is a ready-made tensor, and Surefoot does not support custom masks. Pass a 2-D "
            f"padding mask. If the model built this one itself: {ADVICE}"
        )
    if (mask.requests, mask.queries) != (query.shape[0], query.shape[2]):
        raise InputError(f"The model's mask was made for other queries than the {list(query.shape)} it has. {ADVICE}")
    return mask


def _as_pages(states: Tensor) -> Tensor:
    """[batch, heads, keys, head_dim] as a cache with one page for each row of the batch."""
    pages = states.transpose(1, 2)
    return pages if pages.stride(-1) == 1 else pages.contiguous()


def _planned(mask: Mask, spec: AttentionSpec, device: torch.device) -> PagedAttention:
    """The first layer of a kind checks the mask and plans the step, and the others use its plan."""
    if (spec, device) not in mask.plans:
        mask.require_served_by(spec.window)
        with within_a_call():
            attention = PagedAttention(spec, limits_around(mask.requests, mask.requests * mask.queries), device=device)
        attention.plan(_moved(mask.batch, device))
        mask.plans[spec, device] = attention
        if (seen := _backends_seen.get()) is not None:
            seen.add(attention.backend + " (batch-invariant)" * spec.batch_invariant)
    return mask.plans[spec, device]


def _moved(batch: Batch, device: torch.device) -> Batch:
    """A model may be spread over several GPUs."""
    moved: Any = {name: value.to(device) for name, value in vars(batch).items() if isinstance(value, Tensor)}
    return replace(batch, **moved)
