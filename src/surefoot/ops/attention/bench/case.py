"""The tensors of an attention case, and the check of a result against float64."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, count

import torch
from torch import Tensor

from surefoot.ops.attention.bench.workloads import AttentionWorkload
from surefoot.ops.benchmark import Contender
from surefoot.runtime.variant import ceil_div

_CYCLE_BYTES = 256 << 20  # read between two uses of a layer's cache: several times any L2
_CHECKED_TOKENS = 8  # at each end of each request


class AttentionCase:
    """Random data, in shuffled pages or ragged. Each layer has its own cache, so no call finds its keys in the L2.

    Ragged K and V are one page, in which the requests follow each other. ``random`` makes a tensor, given its sizes.
    """

    def __init__(
        self,
        workload: AttentionWorkload,
        device: str = "cuda",
        layers: int | None = None,
        random: Callable[..., Tensor] | None = None,
    ) -> None:
        self.workload, self.lengths = workload, workload.lengths
        self.q_heads, self.kv_heads, self.head_dim = workload.heads
        self.layers = layers or _layers(workload, least=4)
        self.max_query_len, self.max_seq_len = map(max, zip(*self.lengths, strict=True))
        # Scores have unit variance, in MLA too. A model's larger scale takes an fp8 query's error towards the limit.
        self.scale = self.head_dim**-0.5

        self.edges = [0, *accumulate(new for new, _ in self.lengths)]
        self.key_edges = [0, *accumulate(total for _, total in self.lengths)]
        integers = partial(torch.tensor, device=device, dtype=torch.int32)
        self.cu_seqlens_q, self.cu_seqlens_k = integers(self.edges), integers(self.key_edges)
        self.seq_lens = integers([total for _, total in self.lengths])

        self.page_size = workload.page_size or self.key_edges[-1]
        self.page_counts = [ceil_div(total, self.page_size) for _, total in self.lengths]
        if workload.page_size is None:
            self.pages, self.block_table = integers([0]), integers([[0]] * len(self.lengths))
        else:
            self.pages = torch.randperm(sum(self.page_counts), device=device, dtype=torch.int32)
            table = torch.nn.utils.rnn.pad_sequence(list(self.pages.split(self.page_counts)), batch_first=True)
            self.block_table = torch.nn.functional.pad(table, (0, -table.shape[1] % 16))

        random = random or partial(torch.randn, device=device, dtype=torch.bfloat16)
        self.q = random(self.edges[-1], self.q_heads, self.head_dim)
        self.out = self.q.new_empty(self.edges[-1], self.q_heads, workload.value_dim)
        self.k, self.v = self._caches(random)
        self._rows, self._expected = self._reference()

    def reset(self) -> None:
        """Nothing to restore: no contender writes to its inputs."""

    def check(self, run: Contender, is_ours: bool = True) -> tuple[float, bool]:
        """The relative error, and whether it is only rounding. A rival may round the query to the cache's fp8."""
        self.out.fill_(math.nan)
        out = run(0)
        error = float((out[self._rows].double() - self._expected).norm() / self._expected.norm())
        return error, bool(out.isfinite().all()) and error < (0.06 if self.workload.has_fp8_cache else 0.005)

    def _caches(self, random: Callable[..., Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's K and V, as ``[pages, page_size, kv_heads, columns]``."""
        workload, head_dim = self.workload, self.head_dim

        def layers(*shape: int) -> list[Tensor]:
            return [random(len(self.pages), *shape).to(workload.kv_dtype) for _ in range(self.layers)]

        if workload.like_vllm and not workload.latent:  # head-major, with K and then V in each row
            both = layers(self.kv_heads, self.page_size, head_dim + workload.value_dim)
            both = [layer.transpose(1, 2) for layer in both]
            return [layer[..., :head_dim] for layer in both], [layer[..., head_dim:] for layer in both]
        k = layers(self.page_size, self.kv_heads, head_dim)
        if workload.latent:
            return k, [layer[..., : workload.value_dim] for layer in k]
        wide = layers(self.page_size, self.kv_heads, workload.v_offset + workload.value_dim)
        return k, [layer[..., workload.v_offset :] for layer in wide]

    def _of_request(self, cache: Tensor, request: int) -> Tensor:
        if self.workload.page_size is None:
            return cache[0, self.key_edges[request] : self.key_edges[request + 1]]
        pages = self.block_table[request, : self.page_counts[request]]
        return cache[pages].flatten(0, 1)[: self.lengths[request][1]]

    def _reference(self) -> tuple[list[int], Tensor]:
        rows, results, device = [], [], self.q.device
        for request, (new, total) in enumerate(self.lengths):
            tokens = [token for token in range(new) if min(token, new - 1 - token) < _CHECKED_TOKENS]
            rows += [self.edges[request] + token for token in tokens]
            k, v = (self._of_request(layers[0], request).double() for layers in (self.k, self.v))
            q = self.q[rows[-len(tokens) :]].double().unflatten(1, (self.kv_heads, -1))
            distance = torch.tensor(tokens, device=device)[:, None] + (total - new) - torch.arange(total, device=device)
            hidden = (distance < 0) | (distance >= (self.workload.window or total))
            scores = torch.einsum("thgd,khd->hgtk", q, k) * self.scale
            if self.workload.causal:
                scores.masked_fill_(hidden, -math.inf)
            results.append(torch.einsum("hgtk,khd->thgd", scores.softmax(-1), v).flatten(1, 2))
        return rows, torch.cat(results)


class SweepCases:
    """Makes cases that reuse the memory and the values of those before, so that none has to allocate gigabytes."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._kept: dict[int, Tensor] = {}  # by a tensor's place among those of its case

    def __call__(self, workload: AttentionWorkload) -> AttentionCase:
        places = count()

        def random(*shape: int) -> Tensor:
            place, size = next(places), math.prod(shape)
            if len(self._kept.get(place, ())) < size:
                # Every case starts from the same global seed, which would give two places the same values.
                generator = torch.Generator(self._device).manual_seed(1 + place)
                self._kept[place] = torch.randn(size, device=self._device, dtype=torch.bfloat16, generator=generator)
            return self._kept[place][:size].view(shape)

        return AttentionCase(workload, self._device, _layers(workload, least=2), random)


def _layers(workload: AttentionWorkload, least: int) -> int:
    return max(least, min(64, ceil_div(_CYCLE_BYTES, workload.bytes_moved)))
