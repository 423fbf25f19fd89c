"""vLLM's own CPU platform, less the compiled extension, and choosing its attention backend as it does on a GPU."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum, DeviceCapability
from vllm.v1.attention.backends.registry import AttentionBackendEnum


class Platform(CpuPlatform):
    import_kernels = classmethod(lambda cls: None)
    uses_standalone_cpu_model_runner = classmethod(lambda cls: False)
    get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.X86)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "cpu_worker.Worker"
        config.compilation_config.custom_ops = ["none"]
        if os.environ.get("CPU_HOST_NO_HYBRID"):
            type(config.model_config).is_hybrid = False
        scheduler, cache = config.scheduler_config, config.cache_config
        asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(config)
        if config.model_config.use_mla:  # its own kernels for MLA cannot do these
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config  # which imports this module

        named = get_current_vllm_config().attention_config.mla_prefill_backend
        return named.get_class() if named else super().get_mla_prefill_backend_cls(mla_selector_config)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend or AttentionBackendEnum.TRITON_ATTN
        asked = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        if reasons := backend.get_class().validate_configuration(**asked):
            raise ValueError(f"{backend} is not valid for this configuration: {reasons}")
        return backend.get_path()
