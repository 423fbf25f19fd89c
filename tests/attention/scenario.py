"""A random batch in a paged cache, with the answer that it should give."""

import math
import re
from itertools import accumulate

import pytest
import torch

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.ops.attention.backends import BACKENDS
from surefoot.ops.attention.spec import head_sizes
from tests.attention import reference
from tests.support import DEVICE, HALF, ints


def least_size(spec, device, **limits):
    """The smallest workspace that works, as the refusal of a smaller one names it."""
    with pytest.raises(sf.WorkspaceError) as refusal:
        sf.workspace_bytes(spec, sf.Limits(max_workspace_bytes=0, **limits), device=device)
    return int(re.search(r"is (\d+) bytes\. Raise", str(refusal.value))[1])


class Scenario:
    """``requests`` are (queries, keys) pairs. Every slot and table entry that is not in use holds ``junk`` or -1.

    With ``latent``, V is the first ``v_dim`` columns of K.
    """

    def __init__(
        self,
        requests,
        *,
        heads=(4, 2),
        dim=64,
        v_dim=None,
        latent=False,
        page_size=16,
        dtype=HALF,
        kv_dtype=None,
        scales=(None, None),
        kv_starts=None,
        key_stops=None,
        padding=0,
        junk=math.nan,
        batch_invariant=False,
        **options,
    ):
        self.requests, self.options, self.page_size = requests, options, page_size
        self.batch_invariant, self.latent = batch_invariant, latent
        edges = [0, *accumulate(queries for queries, _ in requests)]
        self.q = torch.randn(edges[-1] + padding, heads[0], dim, device=DEVICE).to(dtype)
        starts = kv_starts or [0] * len(requests)
        ends = [start + keys for start, (_, keys) in zip(starts, requests, strict=True)]
        page_size = page_size or 1 + max(ends, default=0)
        counts = [-(-end // page_size) for end in ends]
        pages = (torch.randperm(sum(counts)) + 1).split(counts)
        table = torch.full((len(requests), max(counts, default=0) + 2 if self.page_size else 1), -1, dtype=torch.int32)
        slots = []
        for row, (start, (queries, keys)) in enumerate(zip(starts, requests, strict=True)):
            places = torch.arange(start, start + keys)
            slots.append(pages[row][places // page_size] * page_size + places % page_size)
            unseen = max(0, keys - queries + 1 - options["window"]) if options.get("window") else 0
            first_page = (start + unseen) // page_size
            table[row, first_page : counts[row]] = pages[row][first_page:].int()
            slots[-1][:unseen] = -1

        joined = torch.cat([torch.empty(0, dtype=torch.int64), *slots])
        used = joined[joined >= 0].to(DEVICE)

        def pool(dim):
            values = torch.full(((sum(counts) + 1) * page_size, heads[1], dim), junk, device=DEVICE)
            values[used] = torch.randn(len(used), heads[1], dim, device=DEVICE)
            return values.to(kv_dtype or dtype).view(-1, page_size, heads[1], dim)

        self.slots, self.edges = joined.to(DEVICE).split([keys for _, keys in requests]), edges
        k = pool(dim)
        self.cache = sf.KVCache(
            k, k[..., :v_dim] if latent else pool(v_dim or dim), k_scale=scales[0], v_scale=scales[1]
        )
        lengths = ints([keys for _, keys in requests])
        key_stops = None if key_stops is None else ints([*key_stops, *[0] * padding])
        self.batch = sf.Batch(
            ints(edges), lengths, table.to(DEVICE), kv_starts=kv_starts and ints(kv_starts), key_stops=key_stops
        )

    def keys_and_values(self, request):
        slots, cache = self.slots[request], self.cache
        return [
            (stored.flatten(0, 1)[slots].double() * scale).masked_fill((slots < 0)[:, None, None], 0)
            for stored, scale in ((cache.k, cache.k_scale), (cache.v, cache.v_scale))
        ]

    def expected(self):
        out = self.q.new_zeros(*self.q.shape[:2], self.cache.v.shape[3], dtype=torch.float64)
        lse = out.new_full(out.shape[:2], -math.inf)
        for request in range(len(self.requests)):
            rows = slice(self.edges[request], self.edges[request + 1])
            options = self.options | ({} if self.batch.key_stops is None else {"key_stops": self.batch.key_stops[rows]})
            out[rows], lse[rows] = reference.attention(self.q[rows], *self.keys_and_values(request), **options)
        return out, lse

    def skip_unless_covered(self, backend):
        if backend == "hopper" and (reason := BACKENDS["hopper"].fit(self.spec(), GPUS["h100"]).unsupported_reason):
            pytest.skip(reason)

    def run(self, backend, **extra):
        return sf.paged_attention(self.q, self.cache, self.batch, backend=backend, **self.options, **extra)

    def assert_matches(self, out, lse=None):
        expected_out, expected_lse = self.expected()
        assert out.dtype == self.q.dtype
        reference.assert_close(out, expected_out)
        if lse is not None:
            reference.assert_lse_close(lse, expected_lse)

    def check(self, backend):
        self.skip_unless_covered(backend)
        self.assert_matches(*self.run(backend, return_lse=True))
        if backend == "torch":  # without an LSE it takes another path
            self.assert_matches(self.run(backend))

    def spec(self):
        return sf.AttentionSpec(
            q_heads=self.q.shape[1],
            kv_heads=self.cache.k.shape[2],
            **head_sizes(self.q.shape[2], self.cache.v.shape[3]),
            page_size=self.page_size,
            dtype=self.q.dtype,
            kv_dtype=self.cache.k.dtype,
            sinks="sinks" in self.options,
            batch_invariant=self.batch_invariant,
            alibi="alibi_slopes" in self.options,
            **{name: self.options[name] for name in ("causal", "window", "softcap") if name in self.options},
        )

    def limits(self, **overrides):
        tight = {"max_requests": max(1, len(self.requests)), "max_tokens": max(1, len(self.q))}
        return sf.Limits(**(tight | overrides))

    def server(self, backend="triton", limits=None, **arguments):
        attention = sf.PagedAttention(self.spec(), limits or self.limits(), device=DEVICE, backend=backend, **arguments)
        attention.plan(self.batch)
        return attention
