"""Which class serves a layer's attention, where the flag names one of our backends.

vLLM has one class for a name, and that is either for MLA or not. So a layer of MLA is sent on to a name of its own.
"""

import functools
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from surefoot.integrations.vllm import WHOLE, is_ours

MLA = "SUREFOOT_MLA"
_logger = init_logger("vllm.surefoot")


@functools.cache
def install() -> None:
    choose = current_platform.get_attn_backend_cls
    for_mla = AttentionBackendEnum.register(MLA, "surefoot.integrations.vllm.mla.MlaBackend")

    def choose_or_leave(backend: Any, attn_selector_config: Any, **options: Any) -> Any:
        """vLLM stops if the backend that was named refuses a layer. With no name it chooses one of its own."""
        named = for_mla if is_ours(backend) and attn_selector_config.use_mla else backend
        try:
            return choose(named, attn_selector_config, **options)
        except ValueError as refusal:
            if getattr(backend, "name", None) != WHOLE:
                raise
            _logger.info_once("Surefoot leaves a kind of attention to vLLM: %s", str(refusal).rpartition(": ")[2])
            return choose(None, attn_selector_config, **options)

    current_platform.get_attn_backend_cls = choose_or_leave
