"""A layer's matrix, in the format of its checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.linear.kernels.arguments import SCALE_BLOCK
from surefoot.ops.linear.spec import E4M3
from surefoot.runtime.variant import ceil_div

_SCALE_TYPES = (*checks.FLOATS, torch.float64)


class Stored(NamedTuple):
    """A weight's tensors. A dense one has no scales, and an fp8 one has one of the two kinds."""

    values: torch.Tensor  # [..., n, k]
    channel_scales: torch.Tensor | None = None  # float32 [..., n]; a single scale has a stride of 0
    block_scales: torch.Tensor | None = None  # float32 [..., n / 128, k / 128], rounded up

    def dequantize(self, rows: slice = slice(None)) -> torch.Tensor:
        """A new float32 tensor."""
        values = self.values[..., rows, :].to(torch.float32, copy=True)
        if self.channel_scales is not None:
            values *= self.channel_scales[..., rows, None]
        if self.block_scales is not None:
            blocks = torch.arange(self.values.shape[-2], device=values.device)[rows] // SCALE_BLOCK
            values *= self.block_scales[..., blocks, :].repeat_interleave(SCALE_BLOCK, -1)[..., : values.shape[-1]]
        return values


class Weight:
    """A real matrix ``[n, k]``, or one for each expert, ``[experts, n, k]``. Make it with `dense` or `fp8`.

    It keeps the tensors that it is given and copies none, so what is later written to them is what a layer computes
    with. The exception is a scale that is not float32, of which it keeps a float32 copy.
    """

    def __init__(self, _stored: Stored) -> None:
        if not isinstance(_stored, Stored):
            raise InputError("Make a Weight with Weight.dense(matrix) or Weight.fp8(codes, scales).")
        self._stored = _stored

    @classmethod
    def dense(cls, matrix: torch.Tensor) -> "Weight":
        """Of bfloat16, float16 or float32."""
        if isinstance(matrix, torch.Tensor) and matrix.dtype == E4M3:
            raise InputError("matrix is float8_e4m3fn; use Weight.fp8(codes, scales) for that.")
        return cls(Stored(_matrix("matrix", matrix, checks.FLOATS)))

    @classmethod
    def fp8(cls, codes: torch.Tensor, scales: float | torch.Tensor, block: Sequence[int] | None = None) -> "Weight":
        """``codes * scales``, with codes of ``torch.float8_e4m3fn``.

        ``scales`` is one number, or ``[n]``. With ``block=(128, 128)`` it has one for each block of that size, where
        the last blocks may be partial. With experts it has their axis first, and a single scale is one for each.
        """
        if isinstance(codes, torch.Tensor) and codes.dtype == torch.uint8:
            raise InputError("codes is uint8; if its bytes are e4m3, pass codes.view(torch.float8_e4m3fn).")
        codes = _matrix("codes", codes, (E4M3,))
        if block is None:
            return cls(Stored(codes, channel_scales=_channel_scales(scales, codes)))
        if not isinstance(block, Sequence) or tuple(block) != (SCALE_BLOCK, SCALE_BLOCK):
            raise InputError(f"block is {block!r}; it must be ({SCALE_BLOCK}, {SCALE_BLOCK}) or None.")
        *experts, n, k = codes.shape
        shape = *experts, ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
        if isinstance(scales, torch.Tensor) and scales.shape == (*shape[:-1], 1, shape[-1], 1):  # as ModelOpt has them
            scales = scales.squeeze((-3, -1))
        return cls(Stored(codes, block_scales=float32_scales("scales", scales, shape, codes.device)))

    @property
    def shape(self) -> torch.Size:
        return self._stored.values.shape

    @property
    def device(self) -> torch.device:
        return self._stored.values.device

    def dequantize(self) -> torch.Tensor:
        """The matrix, as a new float32 tensor."""
        return self._stored.dequantize()

    def __repr__(self) -> str:
        values, _, block_scales = self._stored
        blocks = "" if block_scales is None else ", block scales"
        return f"Weight({list(self.shape)}, {checks.dtype_name(values.dtype)}{blocks}, {self.device})"


def float32_scales(name: str, scales: float | torch.Tensor, shape: Sequence[int], device: torch.device) -> torch.Tensor:
    checks.tensor(name, scales, shape, _SCALE_TYPES, device)
    return torch.as_tensor(scales).detach().float()


def single_scale(name: str, scale: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A number, or a tensor of one element, as a float32 tensor with no axes."""
    if not isinstance(scale, torch.Tensor):
        return torch.full((), checks.number(name, scale), dtype=torch.float32, device=device)
    return float32_scales(name, scale.squeeze() if scale.numel() == 1 else scale, (), device)


def _matrix(name: str, matrix: torch.Tensor, dtypes: Sequence[torch.dtype]) -> torch.Tensor:
    has_experts = isinstance(matrix, torch.Tensor) and matrix.dim() > 2
    checks.tensor(name, matrix, ("experts", "n", "k") if has_experts else ("n", "k"), dtypes)
    if not matrix.numel():
        raise InputError(f"{name} has shape {list(matrix.shape)}; it must not be empty.")
    return matrix.detach()


def _channel_scales(scales: float | torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Checkpoints often give them a last axis of one."""
    shape = codes.shape[:-1]
    if not isinstance(scales, torch.Tensor) or scales.numel() == 1:
        return single_scale("scales", scales, codes.device).expand(shape)
    for wanted in (shape, shape[:-1]):
        ones = scales.shape[len(wanted) :]
        if scales.shape[: len(wanted)] == wanted and ones.numel() == 1:
            checked = float32_scales("scales", scales.reshape(wanted), wanted, codes.device)
            return checked if wanted == shape else checked[:, None].expand(shape)
    single = "one number" if len(shape) == 1 else f"{list(shape[:-1])}"
    advice = (
        f"For a scale for each block, pass block=({SCALE_BLOCK}, {SCALE_BLOCK})."
        if scales.dim() > len(shape)
        else "If they are those of fused matrices, repeat each over its matrix's rows."
    )
    raise InputError(f"scales has shape {list(scales.shape)}; it must be {single} or {list(shape)}. {advice}")
