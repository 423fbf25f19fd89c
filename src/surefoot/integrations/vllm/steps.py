"""One plan a step, and one workspace, for all the layers of a spec."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.forward_context import get_forward_context

from surefoot.attention.batch import Batch
from surefoot.attention.kernels.arguments import LONGEST
from surefoot.attention.server import PagedAttention
from surefoot.attention.spec import AttentionSpec, Limits


@dataclass(eq=False)
class Metadata:
    """A step of one of vLLM's groups of layers. Groups have their own block tables, and mostly the same lengths."""

    batch: Batch
    revision: int = 0  # counts the times that a drafter has changed the lengths in place


class Planner:
    """Plans at the first layer of each forward pass, and again only for a layer with other lengths."""

    def __init__(self, spec: AttentionSpec, limits: Limits, device: torch.device) -> None:
        self.attention = PagedAttention(spec, limits, device=device)
        self._pass: object = None
        self._metadata: Metadata | None = None
        self._lengths: tuple[int, ...] = ()
        self._sinks: list[torch.Tensor] = []
        self._float_sinks: list[torch.Tensor] = []

    def as_float32(self, sinks: torch.Tensor) -> torch.Tensor:
        """A copy that each plan refreshes, since weights are loaded later and can be replaced while serving."""
        self._sinks.append(sinks)
        self._float_sinks.append(torch.zeros(sinks.shape, dtype=torch.float32, device=self.attention.device))
        return self._float_sinks[-1]

    def ready_for(self, metadata: Metadata) -> PagedAttention:
        batch, forward_pass = metadata.batch, get_forward_context()
        lengths = batch.cu_seqlens_q.data_ptr(), batch.seq_lens.data_ptr(), len(batch.seq_lens), metadata.revision
        if forward_pass is not self._pass or lengths != self._lengths:
            if self._sinks:
                torch._foreach_copy_(self._float_sinks, [sinks.detach() for sinks in self._sinks])
            self.attention.plan(batch)
        elif metadata is not self._metadata:
            self.attention._use_pages_of(batch)
        self._pass, self._metadata, self._lengths = forward_pass, metadata, lengths
        return self.attention


def planners_of(vllm_config: Any) -> list[Planner]:
    """Those of the layers built so far, a draft model's included."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    found = (getattr(getattr(layer, "impl", None), "planner", None) for layer in layers)
    return list(dict.fromkeys(planner for planner in found if isinstance(planner, Planner)))


def planner_for(spec: AttentionSpec, vllm_config: Any) -> Planner:
    """vLLM builds its layers before it measures free memory, so it counts the workspace."""
    limits = _limits(vllm_config)
    for planner in planners_of(vllm_config):
        if (planner.attention.spec, planner.attention.limits) == (spec, limits):
            return planner
    return Planner(spec, limits, vllm_config.device_config.device)


def _limits(vllm_config: Any) -> Limits:
    scheduler, model = vllm_config.scheduler_config, vllm_config.model_config
    requests, tokens = scheduler.max_num_seqs, scheduler.max_num_batched_tokens
    if chunk := model.attention_chunk_size:  # as in Llama 4: vLLM passes each chunk as a request
        requests = 2 * requests + tokens // chunk
    padded = max(tokens, vllm_config.compilation_config.max_cudagraph_capture_size or 0)
    # vLLM may still change its max_model_len to suit the memory, and the workspace does not depend on it.
    return Limits(max_requests=requests, max_tokens=padded, max_context=LONGEST)
