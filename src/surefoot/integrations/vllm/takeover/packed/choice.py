"""Which 4-bit layers are ours. vLLM asks for each layer's method as it builds the model, and we answer first."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm import envs
from vllm.model_executor.layers import linear as their_linear
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.quantization.base_config import resolve_quant_method
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform

from surefoot import settings
from surefoot.deploy.schemes import INT4_GROUP_MULTIPLE
from surefoot.deploy.servers import why_four_bits_stay
from surefoot.integrations.vllm.takeover import linear as any_linear
from surefoot.integrations.vllm.takeover.packed import experts, linear, methods
from surefoot.integrations.vllm.takeover.packed.layouts import INT4, Layout
from surefoot.integrations.vllm.takeover.packed.unbound import replaced, without_kernels
from surefoot.integrations.vllm.takeover.report import Verdict

#: Packages of ``vllm.models`` whose own code reads a 4-bit layer's tensors.
_BOUND_TO_LAYOUTS = (
    *("deepseek_v4", "deepseek_v41", "ergo", "flint", "glm5next", "hy_v4", "inkling", "inkling2", "kimi_k3"),
    *("minimax_m3", "muse_spark", "nemotron_shortcut", "step5", "zaya"),
)


@contextmanager
def choosing(vllm_config: Any, model_config: Any) -> Iterator[None]:
    """Each 4-bit layer that is built meanwhile gets a `Verdict`."""

    def resolve(config: Any, layer: Any, prefix: str) -> Any:
        if config.get_name() not in methods.CONFIGS or config.online_quantization_config is not None:
            return resolve_quant_method(config, layer, prefix)
        with without_kernels():
            method = config.get_quant_method(layer, prefix)
        if found := methods.describe(method, layer):
            layout, group = found
            reason = _why_not_here(layer, layout, vllm_config) or _why_not(layer, layout, group, vllm_config)
            layer.surefoot_verdict = Verdict(layout.format, reason or _why_bound(model_config, prefix))
            if not layer.surefoot_verdict.reason:
                _take_over(method, layout, layer)
                return method
        return resolve_quant_method(config, layer, prefix)

    with ExitStack() as stack:
        for module in (their_linear, vocab_parallel_embedding, routed_experts):
            stack.enter_context(replaced(module, "resolve_quant_method", resolve))
        yield


def _take_over(method: Any, layout: Layout, layer: Any) -> None:
    if _has_experts(layer):
        experts.take_over(method, layout, layer)
    else:
        linear.take_over(method, layout)


def _has_experts(layer: Any) -> bool:
    return isinstance(layer, routed_experts.RoutedExperts)


def _why_not_here(layer: Any, layout: Layout, vllm_config: Any) -> str | None:
    if vllm_config.device_config.device.type == "cpu":
        return None
    major = current_platform.get_device_capability().major if current_platform.is_cuda() else 0
    setting, is_float = settings.EXPERTS if _has_experts(layer) else settings.LINEAR, layout.format != INT4
    reason = why_four_bits_stay(is_float, major, envs.VLLM_BATCH_INVARIANT or setting.get() != "auto")
    can_be_asked_for = reason and not why_four_bits_stay(is_float, major, is_asked_for=True)
    return f"{reason}; {setting.name}=triton uses them" if can_be_asked_for else reason


def _why_not(layer: Any, layout: Layout, group: int | None, vllm_config: Any) -> str | None:
    if vllm_config.load_config.load_format in ("ipc_cache", "model_share"):
        return "its 4-bit weights come repacked from another process"
    if _has_experts(layer):
        reason = any_linear.why_offloaded(vllm_config) or experts.why_not(layer, layout)
        columns = [layer.hidden_size, experts.width_of(layer, layout)]
    else:
        named = vllm_config.kernel_config.linear_backend
        reason = f"--linear-backend is {named}" if named != "auto" else any_linear.why_not(layer, vllm_config)
        columns = [any_linear.columns_of(layer)]
    if reason or group is None:
        return reason
    if group % INT4_GROUP_MULTIPLE if layout.format == INT4 else group != methods.FP4_GROUPS[layout.format]:
        return f"it has no kernel for {layout.format} in groups of {group}"
    return next((f"its rows of {k} end inside a group of {group}" for k in columns if k % group), None)


def _why_bound(model_config: Any, prefix: str) -> str | None:
    package = get_model_cls(model_config).__module__.removeprefix("vllm.models.").partition(".")[0]
    is_bound = package in _BOUND_TO_LAYOUTS or prefix.endswith("markov_w2")  # DSpark gathers that layer's rows
    return "the model's code depends on vLLM's own kernels" if is_bound else None
