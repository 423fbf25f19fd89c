"""The hooks in a worker's process. They act only for an engine that has the flag."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import vllm
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.warmup import kernel_warmup
from vllm.triton_utils import force_first_config
from vllm.v1.sample.ops import topk_topp_sampler

from surefoot import settings
from surefoot.integrations.vllm import sampler, wants_whole
from surefoot.integrations.vllm.takeover import model
from surefoot.integrations.vllm.takeover.report import log_first_configs

_FIRST_CONFIG = "VLLM_TRITON_FORCE_FIRST_CONFIG"


class _Engine:
    """The one that this process started last."""

    config: Any = None
    may_autotune = False  # as vLLM and the user left it
    has_kernels_to_tune = False  # in any of its models, a drafter's included


def install(vllm_config: Any) -> None:
    _Engine.config, _Engine.has_kernels_to_tune = vllm_config, False
    _Engine.may_autotune = vllm_config.kernel_config.enable_flashinfer_autotune
    _hook_once()


@functools.cache
def _hook_once() -> None:
    sampler.install()
    _take_over_new_models()
    _skip_the_filters_warm_up()
    _skip_the_gates_warm_up()


def _take_over_new_models() -> None:
    create = BaseModelLoader.create_model

    @functools.wraps(create)
    def create_and_take_over(*arguments: Any, **options: Any) -> Any:
        named = inspect.signature(create).bind(*arguments, **options).arguments
        with _choosing_4_bit_layers(config := named["vllm_config"], named["model_config"]):
            built = create(*arguments, **options)
        if wants_whole(config):
            report = model.take_over(built, config)
            report.log(type(built).__name__)
            _Engine.has_kernels_to_tune |= report.may_use_flashinfer
            if report.has_mamba and _FIRST_CONFIG not in os.environ:
                force_first_config.install()
                log_first_configs(_FIRST_CONFIG)
        else:
            _Engine.has_kernels_to_tune = True
        # The stages of a pipeline hold different layers, and must all enter the autotuner or all stay out.
        if _Engine.config.parallel_config.pipeline_parallel_size == 1:
            _Engine.config.kernel_config.enable_flashinfer_autotune = (
                _Engine.may_autotune and _Engine.has_kernels_to_tune
            )
        return built

    BaseModelLoader.create_model = create_and_take_over


def _choosing_4_bit_layers(vllm_config: Any, model_config: Any) -> AbstractContextManager[None]:
    """Before 0.36 vLLM builds them in another way, and keeps them."""
    if not wants_whole(vllm_config) or vllm.__version_tuple__[:2] == (0, 35):
        return nullcontext()
    from surefoot.integrations.vllm.takeover.packed import choice

    return choice.choosing(vllm_config, model_config)


def _skip_the_filters_warm_up() -> None:
    """vLLM compiles its top-k and top-p kernels for 40 s. With our sampler, only drafts and watermarks use them."""
    warm_up = topk_topp_sampler.register_top_k_top_p_warmups

    def warm_up_if_used() -> None:
        config = get_current_vllm_config_or_none() or _Engine.config
        is_ours = (
            wants_whole(config) and settings.VLLM_SAMPLER.get() != "off" and not config.model_config.use_fp64_gumbel
        )
        if not is_ours or config.speculative_config or config.watermark_config:
            warm_up()

    topk_topp_sampler.register_top_k_top_p_warmups = warm_up_if_used


def _skip_the_gates_warm_up() -> None:
    """vLLM would compile the routers' products that `routing.keep_prebuilt` turns off."""
    for owner, name in (
        (kernel_warmup, "_warmup_ll_bf16_router_gemm"),
        (GateLinear, "_register_ll_fp32w_warmup"),
        (GateLinear, "_register_sm90_bf16x3_warmup"),
    ):
        setattr(owner, name, _unless_whole(getattr(owner, name)))


def _unless_whole(function: Callable[[Any], None]) -> Callable[[Any], None]:
    def call(argument: Any) -> None:
        if not wants_whole(get_current_vllm_config_or_none() or _Engine.config):
            function(argument)

    return call
