"""What the benchmarks add to vLLM's worker, which imports this before it loads the model."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_DEVIATION, _INPUT_SCALE = 0.02, 0.02
_E4M3_DEVIATION, _E2M1_DEVIATION = 50, 2.9  # of the codes
_NVFP4_SCALE, _MXFP4_SCALES = 256, (119, 121)


def randomise(name: str, weight: Tensor) -> None:
    """vLLM's dummy weights make all logits nearly equal, and all tokens choose the same experts."""
    if "weight_scale" in name:
        _randomise_scales(name, weight)
    elif "input_scale" in name:
        weight.fill_(_INPUT_SCALE)
    elif weight.dtype == torch.uint8:
        weight.random_(256)
    elif weight.dtype == torch.float8_e4m3fn:
        weight.copy_(torch.empty_like(weight, dtype=torch.bfloat16).normal_(0, _E4M3_DEVIATION))
    elif weight.ndim > 1:
        weight.normal_(0, 1 if "embed" in name else _DEVIATION)
    elif "norm" in name:
        weight.normal_(1, _DEVIATION)


def _randomise_scales(name: str, scales: Tensor) -> None:
    if scales.dtype == torch.uint8:
        scales.random_(*_MXFP4_SCALES)
    elif scales.dtype == torch.float8_e4m3fn:
        scales.copy_(torch.empty_like(scales, dtype=torch.bfloat16).uniform_(_NVFP4_SCALE / 2, _NVFP4_SCALE * 3 / 2))
    else:
        scales.fill_(_DEVIATION / (_E2M1_DEVIATION * _NVFP4_SCALE if name.endswith("_2") else _E4M3_DEVIATION))


def _load_random_weights(loader: Any, model: torch.nn.Module, model_config: Any) -> None:
    """While they are laid out as in a checkpoint, since each engine then repacks them in its own way."""
    _load_dummy_weights(loader, model, model_config)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        randomise(name, parameter.data)


_load_dummy_weights, DummyModelLoader.load_weights = DummyModelLoader.load_weights, _load_random_weights


class WorkerExtension:
    """vLLM mixes this into its worker."""

    def watch_gpu(self) -> None:
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def gpu_seconds(self) -> float:
        """For how long some kernel has run since `watch_gpu`. Kernels overlap, so their times do not add up."""
        self._profile.stop()
        spans = (event.time_range for event in self._profile.events() if event.device_time_total)
        busy = end = 0.0
        for start, stop in sorted((span.start, span.end) for span in spans):
            busy, end = busy + max(0, stop - max(start, end)), max(end, stop)
        return busy / 1e6
