"""Surefoot under vLLM, which calls `register` in each of its processes.

``--attention-backend CUSTOM`` is our attention and sampler. ``SUREFOOT`` is those and the rest of the decoder, which
`takeover` holds.
"""

import functools
import os
from typing import Any

BACKEND = "surefoot.integrations.vllm.backend.SurefootBackend"
WHOLE, WHOLE_BACKEND = "SUREFOOT", "surefoot.integrations.vllm.backend.WholeBackend"
_UNCOMPILED = "_surefoot_needs_no_compiling"


def register() -> None:
    """Names the backends. No operator is imported, and nothing behaves otherwise, unless a flag or a setting asks."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if not AttentionBackendEnum.CUSTOM.is_overridden():  # by another plugin, whose users must not notice us
            register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
        _whole_backend()
        _watch_for_the_flag()
    except (ImportError, AttributeError):
        pass  # a vLLM without these has no such flag, and must still start
    if os.environ.get("SUREFOOT_VLLM_SAMPLER"):
        from surefoot import settings

        if settings.VLLM_SAMPLER.get() == "always":
            from surefoot.integrations.vllm import sampler

            sampler.install()


def wants_whole(vllm_config: Any) -> bool:
    return getattr(vllm_config.attention_config.backend, "name", None) == WHOLE


def is_ours(backend: Any) -> bool:
    """Of a member of vLLM's list of backends, or None. Another plugin may have taken CUSTOM."""
    name = getattr(backend, "name", None)
    return name == WHOLE or (name == "CUSTOM" and backend.is_overridden() and backend.get_path() == BACKEND)


@functools.cache
def _whole_backend() -> Any:
    """A spawned process unpickles its config before it loads plugins, so unpickling the name must register it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    member = AttentionBackendEnum.register(WHOLE, WHOLE_BACKEND)
    member.__reduce_ex__ = lambda protocol: (_whole_backend, ())
    return member


@functools.cache
def _watch_for_the_flag() -> None:
    """vLLM imports a backend only while it builds the model, which is too late for its defaults and its layers."""
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase

    is_uncompiled, construct = VllmConfig._uses_breakable_cudagraph_by_default, WorkerBase.__init__

    def is_uncompiled_by_default(config: Any) -> bool:
        # vLLM asks again for a drafter's copy of the config, which shares this part and may name another backend.
        remembered = vars(config.compilation_config)
        if wants_whole(config) and _UNCOMPILED not in remembered:
            from surefoot.integrations.vllm.takeover.defaults import needs_no_compiling

            remembered[_UNCOMPILED] = needs_no_compiling(config)
        return bool(remembered.get(_UNCOMPILED) or is_uncompiled(config))

    @functools.wraps(construct)
    def construct_worker(worker: Any, *arguments: Any, **options: Any) -> None:
        construct(worker, *arguments, **options)
        if is_ours(worker.vllm_config.attention_config.backend):
            from surefoot.integrations.vllm import selection

            selection.install()
        if wants_whole(worker.vllm_config):
            from surefoot.integrations.vllm.takeover import worker as hooks

            hooks.install(worker.vllm_config)

    VllmConfig._uses_breakable_cudagraph_by_default, WorkerBase.__init__ = is_uncompiled_by_default, construct_worker
