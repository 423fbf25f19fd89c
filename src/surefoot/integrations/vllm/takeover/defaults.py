"""Where the flag changes one of vLLM's defaults, while its config is being made."""

from typing import Any

from vllm.config.vllm import OptimizationLevel

from surefoot.deploy.servers import is_covered


def needs_no_compiling(vllm_config: Any) -> bool:
    """Then vLLM captures its CUDA graphs from the eager model. Whatever the user says of compiling stands."""
    model, compilation = vllm_config.model_config, vllm_config.compilation_config
    passes = (value for name, value in vars(compilation.pass_config).items() if name.startswith(("fuse_", "enable_")))
    asks_for_compiling = (
        compilation.compile_sizes or compilation.inductor_passes or any(each is True for each in passes)
    )
    is_default = not isinstance(compilation.mode, int) and vllm_config.optimization_level == OptimizationLevel.O2
    return (
        is_default
        and not asks_for_compiling
        and model is not None
        and is_covered(model.hf_config.model_type, model.dtype)
        and vllm_config.lora_config is None
    )
