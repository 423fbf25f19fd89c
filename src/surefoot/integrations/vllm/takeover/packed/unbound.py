"""Builds vLLM's 4-bit methods, and their weights, with no kernel behind them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection


class _NoKernel:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    @staticmethod
    def supports_batch_invariance() -> bool:
        return True


@contextmanager
def without_kernels() -> Iterator[None]:
    """vLLM has a switch for that, which its int4 linear layers ignore."""
    with skip_checkpoint_backend_selection(), ExitStack() as stack:
        for module in (auto_awq, auto_gptq, compressed_tensors_wNa16):
            stack.enter_context(replaced(module, "choose_mp_linear_kernel", lambda *_: _NoKernel))
        # This method allows a scale for a whole row only if it has Marlin.
        for name, answer in (
            ("select_wna16_moe_backend", (WNA16MoEBackend.MARLIN, _NoKernel)),
            ("check_moe_marlin_supports_config", True),
        ):
            stack.enter_context(replaced(compressed_tensors_moe_wna16, name, lambda *_, answer=answer, **__: answer))
        yield


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
