"""cuBLAS, through PyTorch, for the large 16-bit products at which it is fastest."""

import functools
import threading

import torch

from surefoot.ops.linear.backends.base import Layer
from surefoot.ops.linear.spec import LinearSpec

#: Tokens. With more, a 16-bit product is bound by arithmetic, for which cuBLAS is tuned on every GPU. On an H200 it
#: then beats the Hopper kernel too, in the mean over the cliffs.
FASTER_ABOVE = 64
_SETTINGS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}
_lock = threading.Lock()


def serves(spec: LinearSpec) -> bool:
    """The result's rows must be aligned to 16 bytes, or with a bias it is not the float32 sum rounded once."""
    is_dense = spec.weight_dtype == spec.dtype and spec.dtype in _SETTINGS
    return is_dense and not spec.batch_invariant and spec.has_aligned_results


def takes(layer: Layer) -> bool:
    """With nothing converted or copied."""
    values, bias = layer.weight.values, layer.bias
    return values.is_contiguous() and (bias is None or (bias.dtype == values.dtype and bias.is_contiguous()))


class Cublas:
    """By default PyTorch lets it add the splits of k in 16 bits, and on request all of a sum in float16. Those are
    settings for the whole process, so they are turned off for just the length of a call."""

    def __init__(self, layer: Layer) -> None:
        self._transposed, self._bias = layer.weight.values.T, layer.bias
        setting = _SETTINGS[self._transposed.dtype]
        self._get, self._set = (getattr(torch._C, f"_{verb}_cublas_{setting}") for verb in ("get", "set"))
        _start(self._transposed.device, self._transposed.dtype, threading.get_ident())

    def __call__(self, x: torch.Tensor, out: torch.Tensor) -> None:
        with _lock, torch._C._InferenceMode(True):
            reduced, splits_k = self._get()
            sums_in_float16 = torch._C._get_cublas_allow_fp16_accumulation()
            self._set(False, splits_k)
            torch._C._set_cublas_allow_fp16_accumulation(False)
            try:
                if self._bias is None:
                    torch.mm(x, self._transposed, out=out)
                else:
                    torch.addmm(self._bias, x, self._transposed, out=out)
            finally:
                self._set(reduced, splits_k)
                torch._C._set_cublas_allow_fp16_accumulation(sums_in_float16)


@functools.cache
def _start(device: torch.device, dtype: torch.dtype, thread: int) -> None:
    """A thread's first product makes its handle and takes a workspace, so it must not be one in a CUDA graph."""
    zeros = torch.zeros(16, 16, dtype=dtype, device=device)
    torch.addmm(zeros[0], zeros, torch.mm(zeros, zeros))
