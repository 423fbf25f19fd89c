"""A layer's matrix, in the format of its checkpoint."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.linear import packing
from surefoot.ops.linear.kernels.arguments import MXFP4, NVFP4, PACKED_COLUMNS, SCALE_BLOCK
from surefoot.ops.linear.packing import INT4_GROUPS, NVFP4_HEADROOM, PACKINGS, Packing
from surefoot.ops.linear.spec import E4M3
from surefoot.runtime.variant import ceil_div

_SCALE_TYPES = (*checks.FLOATS, torch.float64)
_DEFAULT_ZERO, _MOST_ZERO = 8, 16  # GPTQ stores one less, in four bits


class Stored(NamedTuple):
    """A weight's tensors. A dense one has no scales, and an fp8 one has one of the two kinds.

    A 4-bit one has the codes and the scales of `packing` as its values and its block scales.
    """

    values: torch.Tensor  # [..., n, k]
    channel_scales: torch.Tensor | None = None  # float32 [..., n]; a single scale has a stride of 0
    block_scales: torch.Tensor | None = None  # float32 [..., n / 128, k / 128], rounded up
    packing: Packing | None = None
    packed_k: int = 0  # before padding

    @property
    def tensors(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        return self.values, self.channel_scales, self.block_scales

    @property
    def shape(self) -> torch.Size:
        shape = self.values.shape
        return torch.Size((*shape[:-3], shape[-2], self.packed_k)) if self.packing else shape

    def as_kernels_read(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """`tensors`, but that a 4-bit weight's are views ``[..., n, steps]`` of each step's first word."""
        if self.packing and self.block_scales is not None:
            return self.values.view(torch.int32)[..., 0].mT, self.channel_scales, self.block_scales[..., 0].mT
        return self.tensors

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Stored":
        values, *scales = self.tensors
        channel_scales, block_scales = (each if each is None else change(each) for each in scales)
        return Stored(change(values), channel_scales, block_scales, self.packing, self.packed_k)

    def regrouped(self, finer: Packing) -> "Stored":
        """Of int4, with each group's words repeated."""
        if self.packing == finer or self.block_scales is None:
            return self
        words = self.block_scales.repeat_interleave(finer.words // self.block_scales.shape[-1], -1)
        return self._replace(block_scales=words, packing=finer)

    def of_expert(self, expert: int) -> "Stored":
        return self.map(lambda tensor: tensor[expert])

    def dequantize(self, rows: slice = slice(None)) -> torch.Tensor:
        """A new float32 tensor."""
        if self.packing and self.block_scales is not None:
            codes, words = self.values[..., rows, :], self.block_scales[..., rows, :]
            by_row = None if self.channel_scales is None else self.channel_scales[..., rows]
            return packing.unpack(self.packing, codes, words, by_row)[..., : self.packed_k].contiguous()
        values = self.values[..., rows, :].to(torch.float32, copy=True)
        if self.channel_scales is not None:
            values *= self.channel_scales[..., rows, None]
        if self.block_scales is not None:
            blocks = torch.arange(self.values.shape[-2], device=values.device)[rows] // SCALE_BLOCK
            values *= self.block_scales[..., blocks, :].repeat_interleave(SCALE_BLOCK, -1)[..., : values.shape[-1]]
        return values


class Weight:
    """A real matrix ``[n, k]``, or one for each expert, ``[experts, n, k]``. Each format has a constructor.

    `dense` and `fp8` keep the tensors that they are given, so what is later written to them is what a layer computes
    with. The exception is a scale that is not float32, of which they keep a float32 copy.

    The 4-bit ones repack, and keep none of the tensors that they are given. Their ``codes`` are uint8 ``[n, k / 2]``,
    with the even column in a byte's low four bits.
    """

    def __init__(self, _stored: Stored) -> None:
        if not isinstance(_stored, Stored):
            raise InputError("Make a Weight with Weight.dense(matrix), or with fp8, nvfp4, mxfp4 or int4.")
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
            return cls(Stored(codes, channel_scales=_channel_scales("scales", scales, codes)))
        if not isinstance(block, Sequence) or tuple(block) != (SCALE_BLOCK, SCALE_BLOCK):
            raise InputError(f"block is {block!r}; it must be ({SCALE_BLOCK}, {SCALE_BLOCK}) or None.")
        *experts, n, k = codes.shape
        shape = *experts, ceil_div(n, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
        if isinstance(scales, torch.Tensor) and scales.shape == (*shape[:-1], 1, shape[-1], 1):  # as ModelOpt has them
            scales = scales.squeeze((-3, -1))
        return cls(Stored(codes, block_scales=_float32_scales("scales", scales, shape, codes.device)))

    @classmethod
    def nvfp4(cls, codes: torch.Tensor, scales: torch.Tensor, global_scale: float | torch.Tensor) -> "Weight":
        """``e2m1(code) * scale * global_scale``, with a scale of ``torch.float8_e4m3fn`` for each 16 columns.

        ``global_scale`` is one number, or ``[n]``. With experts it has their axis first.
        """
        codes, form = _four_bit_codes(codes, torch.float4_e2m1fn_x2), PACKINGS[NVFP4]
        scales = _group_scales(scales, codes, form, (E4M3,))
        by_row = _channel_scales("global_scale", global_scale, codes).contiguous() * NVFP4_HEADROOM
        return cls._packed(form, by_row, packing.encode_nvfp4, codes, scales)

    @classmethod
    def mxfp4(cls, codes: torch.Tensor, scales: torch.Tensor) -> "Weight":
        """``e2m1(code) * 2 ** (scale - 127)``, with a uint8 scale for each 32 columns. A scale of 255 is NaN."""
        codes, form = _four_bit_codes(codes, torch.float4_e2m1fn_x2), PACKINGS[MXFP4]
        scales = _group_scales(scales, codes, form, (torch.uint8, torch.float8_e8m0fnu)).view(torch.uint8)
        shifts = packing.mxfp4_shifts(scales)
        return cls._packed(
            form, shifts.double().exp2().float().contiguous(), packing.encode_mxfp4, codes, scales, shifts[..., None]
        )

    @classmethod
    def int4(cls, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None) -> "Weight":
        """``(code - zero) * scale``. ``scales`` are ``[n, groups]``, and so are ``zeros``, of uint8 and 8 by default.

        A group is a multiple of 32 columns, or a whole row.
        """
        codes = _four_bit_codes(codes)
        checks.tensor("scales", scales, (*codes.shape[:-1], "groups"), checks.FLOATS, codes.device)
        k, groups = 2 * codes.shape[-1], scales.shape[-1]
        if groups != 1 and (not groups or k % (groups * INT4_GROUPS[0])):
            raise InputError(
                f"scales has {groups:,} groups for {k:,} columns; a group must be a multiple of {INT4_GROUPS[0]} "
                "columns, or a whole row."
            )
        if zeros is None:
            zeros = codes.new_full((), _DEFAULT_ZERO).expand(scales.shape)
        checks.tensor("zeros", zeros, scales.shape, (torch.uint8,), codes.device)
        if not zeros.is_meta and (most := int(zeros.max())) > _MOST_ZERO:
            raise InputError(f"zeros holds {most}; each must be from 0 to {_MOST_ZERO}, in a byte of its own.")
        form = packing.int4_packing(k // groups if groups > 1 else PACKED_COLUMNS, scales.dtype == torch.float32)
        return cls._packed(form, None, partial(packing.encode_int4, form), codes, scales.detach(), zeros)

    @classmethod
    def _packed(
        cls, form: Packing, by_row: torch.Tensor | None, encode: packing.Encoder, *tensors: torch.Tensor
    ) -> "Weight":
        codes, words = packing.repack(form, encode, *tensors)
        return cls(Stored(codes, by_row, words, form, 2 * tensors[0].shape[-1]))

    @property
    def shape(self) -> torch.Size:
        return self._stored.shape

    @property
    def device(self) -> torch.device:
        return self._stored.values.device

    def dequantize(self) -> torch.Tensor:
        """The matrix, as a new float32 tensor."""
        return self._stored.dequantize()

    def __repr__(self) -> str:
        values, _, block_scales, form, _ = self._stored
        kind = form.name if form else checks.dtype_name(values.dtype) + ", block scales" * (block_scales is not None)
        return f"Weight({list(self.shape)}, {kind}, {self.device})"


def packed_alike(first: Weight, second: Weight) -> tuple[Weight, Weight]:
    """If both are int4, in the shorter groups. A row that is a single group is packed as a long one."""
    one, other = first._stored.packing, second._stored.packing
    if not (one and other and one.decoder == other.decoder and one.has_wide_scales == other.has_wide_scales):
        return first, second
    finer = one if one.words > other.words else other
    return Weight(first._stored.regrouped(finer)), Weight(second._stored.regrouped(finer))


def format_of(weight: Weight, fp8_inputs: bool) -> dict[str, Any]:
    """As the fields of a spec."""
    values, _, block_scales, form, _ = weight._stored
    return {
        "weight_dtype": values.dtype,
        "packing": form and form.name,
        "block_scales": block_scales is not None and not form,
        "fp8_inputs": checks.switch("fp8_inputs", fp8_inputs) and values.dtype == E4M3,
    }


def _float32_scales(
    name: str, scales: float | torch.Tensor, shape: Sequence[int], device: torch.device
) -> torch.Tensor:
    checks.tensor(name, scales, shape, _SCALE_TYPES, device)
    return torch.as_tensor(scales).detach().float()


def single_scale(name: str, scale: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A number, or a tensor of one element, as a float32 tensor with no axes."""
    if not isinstance(scale, torch.Tensor):
        return torch.full((), checks.number(name, scale), dtype=torch.float32, device=device)
    return _float32_scales(name, scale.squeeze() if scale.numel() == 1 else scale, (), device)


def _matrix(name: str, matrix: torch.Tensor, dtypes: Sequence[torch.dtype]) -> torch.Tensor:
    has_experts = isinstance(matrix, torch.Tensor) and matrix.dim() > 2
    checks.tensor(name, matrix, ("experts", "n", "k") if has_experts else ("n", "k"), dtypes)
    if not matrix.numel():
        raise InputError(f"{name} has shape {list(matrix.shape)}; it must not be empty.")
    return matrix.detach()


def _four_bit_codes(codes: torch.Tensor, *other_dtypes: torch.dtype) -> torch.Tensor:
    if isinstance(codes, torch.Tensor) and codes.dtype == torch.int32:
        raise InputError("codes is int32, in a checkpoint's own order; unpack it to uint8 [n, k / 2], two to a byte.")
    return _matrix("codes", codes, (torch.uint8, *other_dtypes)).view(torch.uint8)


def _group_scales(
    scales: torch.Tensor, codes: torch.Tensor, form: Packing, dtypes: Sequence[torch.dtype]
) -> torch.Tensor:
    if isinstance(scales, torch.Tensor) and scales.dtype == torch.uint8 and torch.uint8 not in dtypes:
        raise InputError("scales is uint8; if its bytes are e4m3, pass scales.view(torch.float8_e4m3fn).")
    groups, left = divmod(2 * codes.shape[-1], form.group)
    if left:
        raise InputError(f"codes has {2 * codes.shape[-1]:,} columns; {form.name} needs a multiple of {form.group}.")
    checks.tensor("scales", scales, (*codes.shape[:-1], groups), dtypes, codes.device)
    return scales.detach()


def _channel_scales(name: str, scales: float | torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Checkpoints often give them a last axis of one."""
    shape = codes.shape[:-1]
    if not isinstance(scales, torch.Tensor) or scales.numel() == 1:
        return single_scale(name, scales, codes.device).expand(shape)
    for wanted in (shape, shape[:-1]):
        ones = scales.shape[len(wanted) :]
        if scales.shape[: len(wanted)] == wanted and ones.numel() == 1:
            checked = _float32_scales(name, scales.reshape(wanted), wanted, codes.device)
            return checked if wanted == shape else checked[:, None].expand(shape)
    single = "one number" if len(shape) == 1 else f"{list(shape[:-1])}"
    advice = (
        f"For a scale for each block, pass block=({SCALE_BLOCK}, {SCALE_BLOCK})."
        if scales.dim() > len(shape) and codes.dtype == E4M3
        else "If they are those of fused matrices, repeat each over its matrix's rows."
    )
    raise InputError(f"{name} has shape {list(scales.shape)}; it must be {single} or {list(shape)}. {advice}")
