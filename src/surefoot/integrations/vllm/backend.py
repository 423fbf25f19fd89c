"""What vLLM may ask of the backend, and the metadata that it passes to each step."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder

from surefoot.deploy.servers import VLLM_PAGE_SIZE
from surefoot.errors import InputError
from surefoot.integrations.vllm import WHOLE, sampler
from surefoot.integrations.vllm.layer import CACHE_DTYPES, SurefootImpl
from surefoot.integrations.vllm.planners import planners_of
from surefoot.integrations.vllm.start_up import log_start_up
from surefoot.ops.attention.exports import MAX_HEAD_DIM, Batch, Step


class SurefootBackend(AttentionBackend):
    """The base class refuses what is not claimed here, by name: MLA, encoders, image masks, context parallelism."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_DTYPES)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[SurefootImpl]:
        return SurefootImpl

    @staticmethod
    def get_builder_cls() -> type["SurefootBuilder"]:
        return SurefootBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        """vLLM cuts larger blocks into these, so the kernels are known when the model is built, and suit any bundle."""
        return [VLLM_PAGE_SIZE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, MAX_HEAD_DIM + 1, 8))

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class WholeBackend(SurefootBackend):
    """The same attention, under the name that also hands us the rest of the decoder."""

    @staticmethod
    def get_name() -> str:
        return WHOLE


class SurefootBuilder(AttentionMetadataBuilder):
    """It launches nothing. The plan is made in the forward pass, where a CUDA graph can hold it."""

    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        log_start_up(vllm_config, sampler.in_use["sampler"])  # the model and the sampler exist by now

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        waits = any(planner.attention.backend == "torch" for planner in planners_of(vllm_config))
        return AttentionCGSupport.NEVER if waits else AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        step = common_attn_metadata
        if step.causal is not True:
            raise InputError("vLLM asked for attention that is not causal. Use another --attention-backend.")
        table = step.block_table_tensor[: step.seq_lens.shape[0]]
        return Step(Batch(step.query_start_loc, step.seq_lens, table, max_query_len=step.max_query_len))

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        metadata.revision += 1
