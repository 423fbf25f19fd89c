"""The `StepPlanner`s of an engine: one for all the layers of a spec, sized from vLLM's own limits."""

from typing import Any

from surefoot.deploy.servers import vllm_requests
from surefoot.ops.attention.exports import AttentionSpec, StepPlanner
from surefoot.ops.limits import Limits, limits_for_any_context


def planners_of(vllm_config: Any) -> list[StepPlanner]:
    """Those of the layers built so far, a draft model's included."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    holders = (getattr(layer, name, None) for layer in layers for name in ("impl", "prefill_backend"))
    found = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return list(dict.fromkeys(planner for planner in found if isinstance(planner, StepPlanner)))


def can_be_captured(vllm_config: Any) -> bool:
    return all(planner.attention.backend != "torch" for planner in planners_of(vllm_config))


def planner_for(spec: AttentionSpec, vllm_config: Any) -> StepPlanner:
    """vLLM builds its layers before it measures free memory, so it counts the workspace."""
    limits = limits_of(vllm_config)
    for planner in planners_of(vllm_config):
        if (planner.attention.spec, planner.attention.limits) == (spec, limits):
            return planner
    return StepPlanner(spec, limits, vllm_config.device_config.device)


def limits_of(vllm_config: Any) -> Limits:
    scheduler, model = vllm_config.scheduler_config, vllm_config.model_config
    tokens = scheduler.max_num_batched_tokens
    requests = vllm_requests(scheduler.max_num_seqs, tokens, model.attention_chunk_size)
    padded = max(tokens, vllm_config.compilation_config.max_cudagraph_capture_size or 0)
    # vLLM may still change its max_model_len to suit the memory, and the workspace does not depend on it.
    return limits_for_any_context(requests, padded)
