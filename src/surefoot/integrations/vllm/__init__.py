"""Surefoot as vLLM's ``--attention-backend CUSTOM``. vLLM calls `register` in each of its processes."""

BACKEND = "surefoot.integrations.vllm.backend.SurefootBackend"


def register() -> None:
    """Only names the backend: nothing else is imported or changed unless vLLM is told to use it."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        if not AttentionBackendEnum.CUSTOM.is_overridden():  # by another plugin, whose users must not notice us
            register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
    except (ImportError, AttributeError):
        pass  # a vLLM without this registry has no such flag, and must still start
