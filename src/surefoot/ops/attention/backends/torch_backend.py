"""Attention in PyTorch, for any device. It waits for the lengths, gathers each request's keys, and allocates."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from surefoot.devices import Gpu
from surefoot.ops.attention.backends.base import AttentionBackend, Call
from surefoot.ops.attention.backends.tensors import require_aligned
from surefoot.ops.attention.batch import Batch
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.runtime.backends import Fit
from surefoot.runtime.fits import fallback_fit

_SCORES_AT_ONCE = 1 << 25  # bounds the memory of a long prefill


class _Queries(NamedTuple):
    """Consecutive ones of a request."""

    rows: range  # of q
    positions: range  # among the request's keys
    stops: list[int]  # where each one's keys end, if attention is causal

    def part(self, chunk: slice) -> "_Queries":
        return _Queries(self.rows[chunk], self.positions[chunk], self.stops[chunk])


class TorchBackend(AttentionBackend):
    name = "torch"

    @classmethod
    def fit(cls, spec: AttentionSpec, gpu: Gpu) -> Fit:
        return fallback_fit(gpu)

    def plan(self, workspace: torch.Tensor, batch: Batch) -> None:
        """There is nothing to prepare: each call reads the lengths."""

    def describe(self) -> list[str]:
        if self._spec.batch_invariant:
            return ["one token at a time, for batch invariance"]
        return ["one request at a time; fused SDPA unless the call has a softcap, sinks, ALiBi or an LSE"]

    @torch.inference_mode()  # outside it, PyTorch refuses to write to results that were made in it
    def attend(self, workspace: torch.Tensor, batch: Batch, call: Call) -> None:
        # PyTorch could take any layout, but then code would break on reaching a GPU.
        for name, tensor in {"q": call.q, "cache.k": call.k.stored, "cache.v": call.v.stored, "out": call.out}.items():
            require_aligned(name, tensor)
        if call.out.untyped_storage().data_ptr() == call.q.untyped_storage().data_ptr():  # out may be q itself
            call = replace(call, q=call.q.clone())
        call.out.zero_()
        if call.lse is not None:
            call.lse.fill_(-math.inf)
        with torch.autocast(call.q.device.type, enabled=False):  # which no kernel obeys
            self._attend_requests(batch, call)

    def _attend_requests(self, batch: Batch, call: Call) -> None:
        tokens, (pages, page_size, _, _) = call.q.shape[0], call.k.stored.shape
        capacity = batch.block_table.shape[1] * page_size if pages else 0
        edges = batch.cu_seqlens_q.clamp(0, tokens).tolist()
        lengths = batch.seq_lens.clamp(min=0).tolist()
        kv_starts = [0] * len(lengths) if batch.kv_starts is None else batch.kv_starts.clamp(min=0).tolist()
        key_stops = [0] * tokens if batch.key_stops is None else batch.key_stops.tolist()

        for request, (length, kv_start) in enumerate(zip(lengths, kv_starts, strict=True)):
            rows = range(edges[request], edges[request + 1])
            positions = range(length - len(rows), length)
            stops = [max(position + 1, key_stops[row]) for row, position in zip(rows, positions, strict=True)]
            queries = _Queries(rows, positions, stops)
            keys = self._visible(queries, range(min(length, capacity - kv_start)))
            slots = range(kv_start + keys.start, kv_start + keys.stop)
            k, v = (
                _gather(pool.stored, batch.block_table[request], slots).to(call.q.dtype) for pool in (call.k, call.v)
            )
            step = max(16, _SCORES_AT_ONCE // (self._spec.q_heads * max(len(keys), 1)))
            if self._spec.batch_invariant:  # PyTorch chooses its order of summation by shapes, strides and alignment
                step = 1
            for first in range(0, len(rows), step):
                chunk = queries.part(slice(first, first + step))
                seen = self._visible(chunk, keys)
                part = slice(seen.start - keys.start, seen.stop - keys.start)
                self._attend_rows(call, chunk, seen, k[:, part], v[:, part])

    def _visible(self, queries: _Queries, keys: range) -> range:
        """Those of ``keys`` that any of the queries sees."""
        spec, positions = self._spec, queries.positions
        start = max(keys.start, positions.start + 1 - spec.window) if spec.window else keys.start
        stop = min(keys.stop, max(queries.stops, default=0)) if spec.causal else keys.stop
        return range(start, max(start, stop) if positions else start)

    def _attend_rows(self, call: Call, queries: _Queries, keys: range, k: torch.Tensor, v: torch.Tensor) -> None:
        """``k`` and ``v`` are [kv_heads, keys, head_dim]."""
        rows, positions, stops = queries
        spec, here = self._spec, slice(rows.start, rows.stop)
        q = call.q[here].unflatten(1, (spec.kv_heads, spec.group)).permute(1, 2, 0, 3)  # [kv_heads, group, rows, dim]
        distance = _arange(positions, q.device)[:, None] - _arange(keys, q.device)
        visible = None
        if spec.causal and len(rows) > 1:
            visible = _arange(keys, q.device) < torch.tensor(stops, device=q.device)[:, None]
            visible = visible & (distance < spec.window) if spec.window else visible
        scale = call.scale * float(call.k.factor)

        if spec.batch_invariant:
            q, k, v = (part.new_empty(part.shape, dtype=torch.float32).copy_(part) for part in (q, k, v))
        is_plain = not (spec.softcap or spec.sinks or spec.alibi or spec.batch_invariant)
        if keys and scale > 0 and is_plain and call.lse is None:
            out = _fused(q, k, v, visible, scale)
        else:
            scores = (q.float().flatten(1, 2) @ k.float().mT).unflatten(1, q.shape[1:3]) * scale
            if spec.softcap:
                scores = spec.softcap * torch.tanh(scores / spec.softcap)
            if call.slopes is not None:
                scores -= call.slopes.view(spec.kv_heads, -1, 1, 1) * distance.abs()
            if visible is not None:
                scores.masked_fill_(~visible, -math.inf)
            weights, lse = _softmax(scores, None if call.sinks is None else call.sinks.view(spec.kv_heads, -1, 1))
            out = (weights.flatten(1, 2) @ v.float()).unflatten(1, q.shape[1:3])
            if call.lse is not None:
                call.lse[here] = lse.flatten(0, 1).T
        call.out[here] = (out * call.v.factor).flatten(0, 1).transpose(0, 1)


def _softmax(scores: torch.Tensor, sinks: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, which are zeros for a row that sees nothing, and the LSE."""
    lse = scores.logsumexp(-1) if sinks is None else torch.logaddexp(scores.logsumexp(-1), sinks)
    shift = lse.masked_fill(lse == -math.inf, 0)
    weights = (scores - shift[..., None]).exp_()
    # The LSE of large scores is rounded too coarsely for these to add up to 1 already.
    total = weights.sum(-1) if sinks is None else weights.sum(-1) + (sinks - shift).exp()
    return weights.div_(total.masked_fill(total == 0, 1)[..., None]), lse


def _fused(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor | None, scale: float
) -> torch.Tensor:
    if visible is None:  # the group's rows are all alike, so they share one pass over the keys
        out = scaled_dot_product_attention(q.flatten(1, 2)[None], k[None], v[None], scale=scale)
        return out.reshape(*q.shape[:3], v.shape[-1])
    k, v = (part[:, None].expand(-1, q.shape[1], -1, -1) for part in (k, v))
    # Some of PyTorch's kernels turn a mask of bools into a finite penalty, which a large score overcomes.
    bias = q.new_zeros(visible.shape).masked_fill_(~visible, -math.inf)
    out = scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)
    return out.masked_fill(~visible.any(-1, keepdim=True), 0)


def _gather(pool: torch.Tensor, pages: torch.Tensor, slots: range) -> torch.Tensor:
    """[kv_heads, len(slots), head_dim]: a view if the slots lie in one page, else a copy of their pages."""
    if not slots:
        return pool.new_empty(pool.shape[2], 0, pool.shape[3])
    page_size = pool.shape[1]
    first, last = slots[0] // page_size, slots[-1] // page_size
    pages = pages[first : last + 1].clamp(0, len(pool) - 1)
    held = pool[int(pages)] if first == last else pool[pages].flatten(0, 1)
    return held[slots.start % page_size :][: len(slots)].transpose(0, 1)


def _arange(values: range, device: torch.device) -> torch.Tensor:
    return torch.arange(values.start, values.stop, device=device)
