"""Describes a tensor to Hopper's copy engine."""

import ctypes
from collections.abc import Sequence

from surefoot.runtime.cuda_driver import check, entered, library, primary_context

_UNSIGNED_TYPES = {1: 0, 2: 1}  # of CUtensorMapDataType, by size
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # of CUtensorMapSwizzle, by width
_NOT_INTERLEAVED = _FILL_WITH_ZEROS = 0
_L2_PROMOTION = 2  # 128 bytes


def encode_tensor_map(
    device: int, address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """A TMA descriptor. ``strides`` count elements and leave out the last, which is 1.

    Outside ``shape`` it reads zeros. A row of the box is 32, 64 or 128 bytes, and is swizzled at that width.
    """
    rank, buffer = len(shape), ctypes.create_string_buffer(256)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 128
    sizes, counts = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    with entered(primary_context(device)):
        status = library().cuTensorMapEncodeTiled(
            ctypes.c_void_p(aligned),
            _UNSIGNED_TYPES[itemsize],
            rank,
            ctypes.c_void_p(address),
            sizes(*reversed(shape)),
            sizes(*(stride * itemsize for stride in reversed(strides))),
            counts(*reversed(box)),
            counts(*[1] * rank),
            _NOT_INTERLEAVED,
            _SWIZZLES[box[-1] * itemsize],
            _L2_PROMOTION,
            _FILL_WITH_ZEROS,
        )
    check(status, f"Describing a tensor of shape {list(shape)} and strides {list(strides)} to the GPU")
    return ctypes.string_at(aligned, 128)
