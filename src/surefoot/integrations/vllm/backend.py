"""What vLLM may ask of the backend, and the metadata that it passes to each step."""

from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder

from surefoot.deploy.servers import VLLM_PAGE_SIZE, why_attention_stays
from surefoot.devices import gpu_of, resolve
from surefoot.integrations.vllm import WHOLE, sampler, wants_whole
from surefoot.integrations.vllm.layer import ATTENTION_TYPES, CACHE_DTYPES, SurefootImpl
from surefoot.integrations.vllm.masks import GroupStep, ImageStops
from surefoot.integrations.vllm.planners import can_be_captured, limits_of
from surefoot.integrations.vllm.start_up import log_start_up
from surefoot.ops.attention.exports import MAX_HEAD_DIM, AttentionSpec, Batch


def slower_than_vllm(kind: str, spec: AttentionSpec) -> list[str]:
    """As reasons to refuse a layer. Only ``SUREFOOT`` has any, since it alone can leave one to vLLM."""
    config = get_current_vllm_config()
    reason = wants_whole(config) and why_attention_stays(spec, gpu_of(resolve(config.device_config.device)))
    return [f"for {kind}, {reason}"] if reason else []


class Claims:
    """What holds for MLA too. vLLM's base class refuses the rest by name: cross-attention, context parallelism."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[int]:
        """vLLM cuts larger blocks into these, so the kernels are known when the model is built, and suit any bundle."""
        return [VLLM_PAGE_SIZE]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class SurefootBackend(Claims, AttentionBackend):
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

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(8, MAX_HEAD_DIM + 1, 8))

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ATTENTION_TYPES

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


class WholeBackend(SurefootBackend):
    """The same attention, under the name that also hands us the rest of the decoder."""

    @staticmethod
    def get_name() -> str:
        return WHOLE

    @classmethod
    def validate_configuration(cls, head_size: int, dtype: torch.dtype, **asked: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(head_size, dtype, **asked)
        if reasons or asked["attn_type"] == "decoder":
            return reasons
        options = {"page_size": None, "dtype": dtype, "batch_invariant": asked["use_batch_invariant"]}
        return slower_than_vllm("an encoder", AttentionSpec(q_heads=1, kv_heads=1, head_dim=head_size, **options))


class SurefootBuilder(AttentionMetadataBuilder):
    """It only copies the ends of images. The plan is made in the forward pass, where a CUDA graph can hold it."""

    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._images = ImageStops(limits_of(vllm_config).max_tokens, device)
        log_start_up(vllm_config, sampler.in_use["sampler"])  # the model and the sampler exist by now

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        return AttentionCGSupport.ALWAYS if can_be_captured(vllm_config) else AttentionCGSupport.NEVER

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> GroupStep:
        step = common_attn_metadata
        table = step.block_table_tensor[: step.seq_lens.shape[0]]
        batch = Batch(step.query_start_loc, step.seq_lens, table, max_query_len=step.max_query_len)
        # A graph is captured on a batch with no images, and must still read their stops.
        has_images = self.vllm_config.model_config.is_mm_prefix_lm or step.mm_req_doc_ranges is not None
        return GroupStep(
            batch, causal=step.causal, mm_prefix_range_tensor=self._images.of(step) if has_images else None
        )

    def update_draft_decode_metadata(self, metadata: GroupStep) -> None:
        metadata.revision += 1
