"""A random step as FlashInfer describes it, with the answer that it should give."""

import math
from itertools import accumulate

import torch

from tests.attention import reference
from tests.support import DEVICE, HALF, ints


def randn(*shape, dtype=HALF):
    return torch.randn(shape, device=DEVICE).to(dtype)


def tiny_workspace():
    return torch.empty(1, dtype=torch.uint8, device=DEVICE)


class Step:
    """``requests`` are (queries, keys) pairs. K and V are kept ragged, and in shuffled pages among ``junk``."""

    def __init__(self, requests, *, heads=(4, 2), dim=64, page_size=16, kv_dtype=HALF, junk=math.nan, pages=None):
        self.requests, self.heads, self.dim, self.page_size = requests, heads, dim, page_size
        queries, keys = ([request[side] for request in requests] for side in (0, 1))
        counts = [-(-length // page_size) for length in keys]
        self.qo_indptr, self.kv_indptr, self.indptr = (ints([0, *accumulate(x)]) for x in (queries, keys, counts))
        self.lengths, self.last = ints(keys), ints([(length - 1) % page_size + 1 for length in keys])
        pages = pages or sum(counts) + 2
        self.indices = torch.randperm(pages, device=DEVICE)[: sum(counts)].int()
        self.q = randn(sum(queries), heads[0], dim)
        self.k, self.v = randn(2, sum(keys), heads[1], dim, dtype=kv_dtype)

        pool = torch.full((pages, 2, page_size, heads[1], dim), float(junk), device=DEVICE)
        for own, k, v in zip(self.indices.split(counts), self.k.split(keys), self.v.split(keys), strict=True):
            places = torch.arange(len(k), device=DEVICE)
            pool[own[places // page_size], :, places % page_size] = torch.stack([k.float(), v.float()], dim=1)
        self.pool = pool.to(kv_dtype)
        self.types = {"q_data_type": HALF, "kv_data_type": kv_dtype}

    def cache(self, layout="NHD", paired=False):
        pool = self.pool if layout == "NHD" else self.pool.transpose(2, 3).contiguous()
        return tuple(half.contiguous() for half in pool.unbind(1)) if paired else pool

    def ragged(self, layout="NHD"):
        return [x if layout == "NHD" else x.transpose(0, 1).contiguous() for x in (self.k, self.v)]

    def plan_decode(self, wrapper, **options):
        wrapper.plan(
            self.indptr, self.indices, self.last, *self.heads, self.dim, self.page_size, **self.types | options
        )
        return wrapper

    def plan_prefill(self, wrapper, **options):
        lists = self.qo_indptr, self.indptr, self.indices, self.last
        wrapper.plan(*lists, *self.heads, self.dim, self.page_size, **self.types | options)
        return wrapper

    def plan_ragged(self, wrapper, **options):
        wrapper.plan(self.qo_indptr, self.kv_indptr, *self.heads, self.dim, **self.types | options)
        return wrapper

    def expected(self, k_scale=1.0, v_scale=1.0, **options):
        """The LSE is a natural logarithm."""
        queries, keys = ([request[side] for request in self.requests] for side in (0, 1))
        k, v = (self.k.double() * k_scale).split(keys), (self.v.double() * v_scale).split(keys)
        parts = [reference.attention(*one, **options) for one in zip(self.q.split(queries), k, v, strict=True)]
        return [torch.cat(side) for side in zip(*parts, strict=True)]

    def assert_matches(self, out, lse_in_base_2=None, **options):
        expected_out, expected_lse = self.expected(**options)
        assert out.dtype == HALF
        reference.assert_close(out, expected_out)
        if lse_in_base_2 is not None:
            reference.assert_lse_close(lse_in_base_2, expected_lse / math.log(2))
