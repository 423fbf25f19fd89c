"""vLLM's masks that are not causal, as `Batch.key_stops`."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from surefoot.ops.attention.exports import AttentionSpec, Batch, Step, batch_of_ragged

_NO_WINDOW = 1 << 30  # past any request's last key


class ImageStops:
    """For each token of a step, where its image ends. The tensor is always the same one, for the sake of graphs."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self._stops = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self._ranges = np.empty((max_tokens, 2), np.int32)  # first and last, or -1 for text
        self._written = 0

    def of(self, step: Any) -> Tensor:
        lengths = step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
        tokens = fill_mm_prefix_query_ranges(self._ranges, step.mm_req_doc_ranges, *lengths)
        if tokens:
            async_tensor_h2d(self._ranges[:tokens, 1] + 1, out=self._stops[:tokens])
        if self._written > tokens:
            self._stops[tokens : self._written] = 0
        self._written = tokens
        return self._stops


@dataclass(eq=False)
class GroupStep(Step):
    """What vLLM passes to each layer of a group. Those may differ in their windows, and in whether they mind images."""

    causal: bool | Tensor = True  # or for each request
    #: From `ImageStops`. vLLM 0.35 clears an attribute of this name for the layers of Gemma 4 that stay causal.
    mm_prefix_range_tensor: Tensor | None = None
    _pass: object = None
    _by_kind: dict[tuple[object, ...], Step] = field(default_factory=dict)

    def for_layer(self, spec: AttentionSpec, tokens: int, minds_images: bool, forward_pass: object) -> Step:
        """The stops are worked out in the forward pass, so that a graph that holds it is right for any batch."""
        images = self.mm_prefix_range_tensor if minds_images else None
        is_encoder = spec.page_size is None  # its keys are in no cache, and vLLM may still call its step causal
        causal = False if is_encoder else self.causal
        if causal is True and images is None:
            return self
        if forward_pass is not self._pass:
            self._pass, self._by_kind = forward_pass, {}
        kind = is_encoder, spec.causal, spec.window, images is None
        if kind not in self._by_kind:
            batch, stops = self.batch, images
            if is_encoder:
                batch = batch_of_ragged(batch.cu_seqlens_q, batch.cu_seqlens_q, batch.max_query_len)
            if spec.causal and causal is not True:
                ahead = _stops_ahead(batch, tokens, spec.window, causal)
                stops = ahead if images is None else ahead.maximum(images[:tokens])
            mask = images is None, causal if isinstance(causal, bool) else id(causal)
            self._by_kind[kind] = Step(replace(batch, key_stops=stops), self.revision, mask)
        return self._by_kind[kind]


def _stops_ahead(batch: Batch, tokens: int, window: int | None, causal: bool | Tensor) -> Tensor:
    """A query sees as far ahead as it sees back, unless its request is causal."""
    ends = batch.cu_seqlens_q[1:]
    token = torch.arange(tokens, dtype=torch.int32, device=ends.device)
    request = torch.searchsorted(ends[:-1], token, right=True)
    stops = token + (batch.seq_lens - ends)[request] + min(window or _NO_WINDOW, _NO_WINDOW)
    return stops if isinstance(causal, bool) else stops.masked_fill(causal[request].bool(), 0)
