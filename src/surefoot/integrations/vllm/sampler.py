"""Puts `sample` under vLLM's sampler. vLLM has no interface for that, so all use of its private code is here.

vLLM still applies its logit processors, and computes logprobs. Temperature, the filters and the draw are ours.
"""

import copy
import functools
import inspect
import operator
from typing import Any

import numpy
import torch
from torch import Tensor
from vllm import envs
from vllm.logger import init_logger

from surefoot import settings
from surefoot.integrations.vllm import wants_whole
from surefoot.integrations.vllm.planners import planners_of
from surefoot.integrations.vllm.start_up import log_start_up
from surefoot.ops.sampling.exports import backend_for, filter_logits, sample

_logger = init_logger("vllm.surefoot")

_BATCH = "self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos "
_SIGNATURES = {
    "add_request": "self req_idx sampling_params",
    "sample": _BATCH + "seq_lens_upper_bound_np return_logprobs",
    "apply_sampling_params": _BATCH + "seq_lens_upper_bound_np skip_top_k_top_p",
}
_ATTRIBUTES = (
    *("needs_logits_processing", "may_mask_logits", "logprobs_mode", "return_sampling_mask"),
    *("sampling_states.add_request", "sampling_states.masks_logits"),
)
_FILTERS = {"temperature": torch.float32, "top_k": torch.int32, "top_p": torch.float32, "min_p": torch.float32}
_STAGES = {"apply_staged_writes", "apply_temperature", "apply_min_p", "apply_top_k_top_p"}  # another would be skipped

#: What draws for the engine that was started last.
in_use = {"sampler": "vLLM's"}


@functools.cache
def install() -> None:
    """From now on, each sampler that vLLM makes gets our draw, where `settings.VLLM_SAMPLER` asks for that."""
    try:
        from vllm.v1.worker.gpu.sample.sampler import Sampler
    except ImportError as error:
        if settings.VLLM_SAMPLER.get() != "off":
            _keep_theirs(str(error))
        return
    construct = Sampler.__init__

    @functools.wraps(construct)
    def construct_and_take_over(self: Any, *arguments: Any, **options: Any) -> None:
        construct(self, *arguments, **options)
        config = inspect.signature(construct).bind(self, *arguments, **options).arguments.get("vllm_config")
        in_use["sampler"] = "vLLM's"
        wanted, is_alone = settings.VLLM_SAMPLER.get(), config is not None and not planners_of(config)
        if wanted == "off" or (is_alone and wanted != "always" and not wants_whole(config)):
            return
        if reason := unsupported_reason(self, Sampler) if config else "Sampler takes no vllm_config":
            _keep_theirs(reason)
        else:
            in_use["sampler"] = Draw(self, config).backend
        if is_alone:  # otherwise the backend logs it, once the workspaces are known
            log_start_up(config, in_use["sampler"])

    Sampler.__init__ = construct_and_take_over


def unsupported_reason(theirs: Any, known: Any) -> str | None:
    """Why we cannot draw for this sampler, or None if all that `Draw` relies on is there."""
    if type(theirs) is not known:
        return f"it is a {type(theirs).__name__}, which draws in its own way"
    try:
        for method, expected in _SIGNATURES.items():
            if (found := " ".join(inspect.signature(getattr(known, method)).parameters)) != expected:
                return f"Sampler.{method} takes {found}"
        states = theirs.sampling_states
        if stages := {name for name in dir(states) if name.startswith("apply_")} ^ _STAGES:
            return f"its stages differ in {', '.join(sorted(stages))}"
        for name, dtype in (*_FILTERS.items(), ("seeds", torch.int64)):
            if (getattr(states, name).gpu.dtype, type(getattr(states, name).np)) != (dtype, numpy.ndarray):
                return f"its {name} is not {dtype}"
        operator.attrgetter(*_ATTRIBUTES)(theirs)
        return "--use-fp64-gumbel asks for its own draw" if theirs.use_fp64_gumbel else None
    except AttributeError as error:
        return str(error)


def _keep_theirs(reason: str) -> None:
    _logger.warning("Surefoot keeps vLLM's sampler: %s. Set %s=off to choose that.", reason, settings.VLLM_SAMPLER.name)


class Draw:
    """Replaces two methods of one of vLLM's samplers. Speculative verification calls neither, and stays vLLM's."""

    def __init__(self, theirs: Any, vllm_config: Any) -> None:
        self._theirs, self._states = theirs, theirs.sampling_states
        # Their sampler, blind to temperature and the filters. What it still does to the logits, we leave to it.
        self._processors = copy.copy(theirs)
        self._processors.sampling_states = _NoFilters()
        self._processors.needs_logits_processing = numpy.zeros_like(theirs.needs_logits_processing)
        theirs.add_request, theirs.sample = self.add_request, self.sample

        model, device = vllm_config.model_config, self._states.seeds.gpu.device
        self.backend = backend_for(model.get_vocab_size(), device)
        for dtype in (model.head_dtype, torch.float32):  # so that nothing is loaded while serving
            logits = torch.zeros(1, model.get_vocab_size(), dtype=dtype, device=device)
            sample(logits, seeds=0)
            if self._wants_kept(return_logprobs=True):
                filter_logits(logits)

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        self._processors.add_request(req_idx, sampling_params)
        has_filters = self._states.add_request(req_idx, sampling_params)
        self._theirs.needs_logits_processing[req_idx] = has_filters or self._processors.needs_logits_processing[req_idx]
        self._theirs.may_mask_logits[req_idx] |= self._states.masks_logits(req_idx)

    def sample(self, logits: Tensor, *batch: Any, return_logprobs: bool = False) -> tuple[Tensor, Tensor]:
        """The tokens, and the logits that they were drawn from if anything will read those."""
        by_row, _, requests, positions, *_ = batch
        logits = self._processors.apply_sampling_params(logits, *batch, skip_top_k_top_p=True)
        if envs.VLLM_BATCH_INVARIANT:  # a batch-mate's penalty makes them float32, which selects other kernels
            logits = logits.float()
        filters = {name: _per_row(getattr(self._states, name), requests, by_row) for name in _FILTERS}
        tokens = sample(logits, **filters, seeds=self._states.seeds.gpu[by_row], positions=positions)
        if self._wants_kept(return_logprobs):
            temperature = self._states.temperature.gpu[by_row]  # vLLM leaves a greedy row whole
            logits = filter_logits(logits, **filters | {"temperature": temperature.masked_fill(temperature == 0, 1)})
        return tokens.clamp_(min=0), logits  # a row of NaN gives -1, which vLLM would look up as a token

    def _wants_kept(self, return_logprobs: bool) -> bool:
        is_processed = return_logprobs and self._theirs.logprobs_mode.startswith("processed")
        return bool(is_processed or self._theirs.return_sampling_mask)


class _NoFilters:
    def _no(self, *arguments: object) -> bool:
        return False

    add_request = masks_logits = apply_temperature = apply_min_p = _no


def _per_row(values: Any, requests: Any, by_row: Tensor) -> Any:
    """A number where the requests agree, which saves a launch."""
    on_host = values.np[requests]
    return on_host[0].item() if len(on_host) and (on_host == on_host[0]).all() else values.gpu[by_row]
