"""The steps that attention is tuned on, in scratch tensors, each with the answer that it should give."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from surefoot.devices import gpu_of
from surefoot.ops.accuracy import require_close
from surefoot.ops.attention.backends.base import AttentionBackend, Call
from surefoot.ops.attention.backends.tensors import Scaled
from surefoot.ops.attention.backends.tiles import head_blocks
from surefoot.ops.attention.backends.torch_backend import TorchBackend
from surefoot.ops.attention.backends.workspace import lay_out
from surefoot.ops.attention.batch import Batch
from surefoot.ops.attention.spec import AttentionSpec
from surefoot.ops.limits import Limits
from surefoot.runtime.variant import ceil_div

Step = Sequence[tuple[int, int, int]]  # a count of requests, and the new and total tokens of each

LIMITS = Limits(max_requests=64, max_tokens=4096)
STEPS: dict[str, list[Step]] = {
    "decode": [
        [(1, 1, 1024)],
        [(8, 1, 2048)],
        [(1, 1, 32768)],
        [(20, 1, 3000)],
        [(64, 1, 1024)],
        [(30, 1, 300), (1, 1, 20000), (8, 1, 4000)],
    ],
    "prefill": [
        [(1, 512, 512)],
        [(1, 4096, 4096)],
        [(1, 1024, 8192)],
        [(6, 130, 130), (2, 700, 700)],
        [(32, 1, 1500), (1, 512, 4096)],
    ],
}
#: Checked but not timed, unless the device is too slow for the others: nothing in it fills a tile or a page.
AWKWARD: Step = [(1, 1, 77), (1, 37, 150), (1, 2, 2)]

_POOL_KEYS, _POOL_BYTES = 1 << 16, 256 << 20  # the steps shrink where the keys would take more
_MOST_LAYERS = 8
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}  # both sides round, in each token


class Probe:
    """Each layer of a step has keys of its own, as far as the pool goes, so that it does not find them in the L2."""

    def __init__(self, spec: AttentionSpec, step: Step, device: torch.device, hint: int | None = None) -> None:
        """A ``hint`` of 1 sends any step to the decode kernel."""
        is_latent = head_blocks(spec).is_latent
        width = spec.head_dim + (0 if is_latent else spec.value_dim)
        shrink = max(1, _POOL_KEYS * spec.kv_heads * width * spec.cache_dtype.itemsize // _POOL_BYTES)
        news = [new for count, new, _ in step for _ in range(count)]
        totals = [max(new, total // shrink) for count, new, total in step for _ in range(count)]
        taken = accumulate(ceil_div(total, spec.page_size or 1) * (spec.page_size or 1) for total in totals)
        fitting = max(1, sum(keys <= 2 * _POOL_KEYS // shrink for keys in taken))  # large pages may not
        news, totals = news[:fitting], totals[:fitting]
        ints = functools.partial(torch.tensor, dtype=torch.int32, device=device)
        if spec.page_size:
            counts = [ceil_div(total, spec.page_size) for total in totals]
            pages = torch.randperm(sum(counts), dtype=torch.int32, device=device).split(counts)
            table, starts = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True), None
            shape = sum(counts), spec.page_size
        else:
            table, starts, shape = ints([[0]] * len(news)), ints([0, *accumulate(totals[:-1])]), (1, sum(totals))
        self.batch = Batch(
            ints([0, *accumulate(news)]), ints(totals), table, kv_starts=starts, max_query_len=hint or max(news)
        )
        self.layers = max(1, min(_MOST_LAYERS, _POOL_KEYS // shrink // math.prod(shape))) if device.type != "cpu" else 1

        random = functools.partial(torch.randn, dtype=spec.dtype, device=device)
        q = random(sum(news), spec.q_heads, spec.head_dim)
        self._out, self._tolerance = q.new_empty(*q.shape[:2], spec.value_dim), _TOLERANCES[spec.dtype]
        sinks, slopes = (torch.rand(spec.q_heads, device=device) / 8 if on else None for on in (spec.sinks, spec.alibi))
        self._calls = []
        for _ in range(self.layers):
            k = random(*shape, spec.kv_heads, spec.head_dim).to(spec.cache_dtype)
            v = k[..., : spec.value_dim] if is_latent else random(*k.shape[:3], spec.value_dim).to(k.dtype)
            cache = Scaled(k, 1.0, None), Scaled(v, 1.0, None)
            self._calls.append(Call(q, *cache, self._out, None, spec.head_dim**-0.5, sinks, slopes))
        self.bind(TorchBackend(lay_out(spec, LIMITS, gpu_of(device)), device), 0)(0)
        self._expected = self._out.clone()

    def bind(self, backend: AttentionBackend, workspace_bytes: int) -> Callable[[int], None]:
        """Plans the step, and returns the call for a layer."""
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=self._out.device)
        backend.plan(workspace, self.batch)
        return lambda layer: backend.attend(workspace, self.batch, self._calls[layer])

    def check(self, attend: Callable[[int], None]) -> None:
        self._out.fill_(math.nan)
        attend(0)
        require_close(self._out, self._expected, self._tolerance)
