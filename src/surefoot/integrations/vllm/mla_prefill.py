"""MLA's prefill under vLLM, which decompresses the keys and merges the results.

A prompt's new tokens attend to each other, and then to the cached ones before them, a chunk at a time.
"""

import functools
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from surefoot import checks
from surefoot.integrations.vllm import WHOLE
from surefoot.integrations.vllm.planners import planner_for
from surefoot.ops.attention.exports import AttentionSpec, KVCache, Step, StepPlanner, batch_of_ragged, head_sizes


def make_default(vllm_config: Any) -> None:
    """A prefill backend that the user names stands."""
    attention = vllm_config.attention_config
    attention.mla_prefill_backend = attention.mla_prefill_backend or _registered()


@functools.cache
def _registered() -> Any:
    return MLAPrefillBackendEnum.register(WHOLE, f"{__name__}.{MlaPrefill.__name__}")


class MlaPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(checks.FLOATS)

    @staticmethod
    def get_name() -> str:
        return WHOLE

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        config, heads = self.vllm_config, self.num_heads
        sizes = head_sizes(self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim)
        spec = AttentionSpec(q_heads=heads, kv_heads=heads, page_size=None, dtype=config.model_config.dtype, **sizes)
        self._for_new_tokens = planner_for(spec, config)
        self._for_context = planner_for(replace(spec, causal=False), config)

    def prepare_metadata(self, prefill: Any) -> None:
        edges, chunks = prefill.query_start_loc, prefill.chunked_context.chunks if prefill.chunked_context else ()
        self._new_tokens = Step(batch_of_ragged(edges, edges))
        self._chunks = {each.index: Step(batch_of_ragged(each.query_start_loc, each.cu_seq_lens)) for each in chunks}

    def run_prefill_new_tokens(self, q: Tensor, k: Tensor, v: Tensor, return_softmax_lse: bool, **unused: None) -> Any:
        """vLLM passes an output and its scale only to backends that claim to take them."""
        return self._attend(self._for_new_tokens, self._new_tokens, q, KVCache(k[None], v[None]), return_softmax_lse)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, **unused: None) -> Any:
        return self._attend(self._for_context, self._chunks[chunk.index], q, KVCache(k[None], v[None]), True)

    def _attend(self, planner: StepPlanner, step: Step, q: Tensor, cache: KVCache, with_lse: bool) -> Any:
        """vLLM's LSE is ``[heads, tokens]``."""
        lse = q.new_empty(q.shape[:2], dtype=torch.float32) if with_lse else None
        out = planner.ready_for(step, get_forward_context())(q, cache, lse=lse, scale=self.scale)
        return out if lse is None else (out, lse.T.contiguous())
