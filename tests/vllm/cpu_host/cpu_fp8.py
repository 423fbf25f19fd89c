"""vLLM's fp8 layers on a CPU: its own rounding of inputs and handling of scales, with PyTorch for the products."""

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum


class _Anywhere:
    is_supported = can_implement = classmethod(lambda cls, *_: (True, None))
    supports_batch_invariance = classmethod(lambda cls: True)


class Channels(_Anywhere, linear.Fp8LinearKernel):
    def apply_scaled_mm(self, *, A, B, out_dtype, As, Bs, bias, output_shape):
        sums = (A.float() @ B.float()) * As * Bs.flatten()
        return (sums if bias is None else sums + bias).to(out_dtype).view(output_shape)


class Blocks(_Anywhere, linear.Fp8BlockLinearKernel):
    def apply_block_scaled_mm(self, A, B, As, Bs):
        weight = B.float() * Bs.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(B), : B.shape[1]]
        return (A.float() * As.repeat_interleave(128, 1)) @ weight.T


def _scaled_fp8_quant(x, scale):
    scale = x.abs().max().float()[None] / 448 if scale is None else scale
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


linear._POSSIBLE_FP8_KERNELS[PlatformEnum.CPU] = [Channels]
linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [Blocks]
_custom_ops.scaled_fp8_quant = _scaled_fp8_quant
