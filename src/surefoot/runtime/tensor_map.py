"""Describes a tensor to Hopper's copy engine."""

import ctypes
import functools
import struct
from collections.abc import Sequence

from surefoot.runtime.cuda_driver import check, entered, library, primary_context

_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # of CUtensorMapDataType, by size
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # of CUtensorMapSwizzle, by width
_NOT_INTERLEAVED = _FILL_WITH_ZEROS = 0
_L2_PROMOTION = 2  # 128 bytes
_MAP_BYTES = 128  # and its alignment
_Room = ctypes.c_char * (2 * _MAP_BYTES)


def encode_tensor_map(
    device: int, address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """A TMA descriptor. ``strides`` count elements and leave out the last, which is 1.

    Outside ``shape`` it reads zeros and writes nothing. A row of the box is 32, 64 or 128 bytes, and is swizzled at
    that width.
    """
    rank, room = len(shape), _Room()
    sizes, counts, ones = _arrays(rank)
    offset = -ctypes.addressof(room) % _MAP_BYTES
    arguments = (
        ctypes.byref(room, offset),
        _UNSIGNED_TYPES[itemsize],
        rank,
        ctypes.c_void_p(address),
        sizes.pack(*shape[::-1]),
        sizes.pack(*[stride * itemsize for stride in strides[::-1]], 0),
        counts.pack(*box[::-1]),
        ones,
        _NOT_INTERLEAVED,
        _SWIZZLES[box[-1] * itemsize],
        _L2_PROMOTION,
        _FILL_WITH_ZEROS,
    )
    encode = library().cuTensorMapEncodeTiled
    if encode(*arguments):  # perhaps only because this thread has no context, and entering one is slow
        with entered(primary_context(device)):
            status = encode(*arguments)
        check(status, f"Describing a tensor of shape {list(shape)} and strides {list(strides)} to the GPU")
    return room.raw[offset : offset + _MAP_BYTES]


@functools.cache
def _arrays(rank: int) -> tuple[struct.Struct, struct.Struct, bytes]:
    """Of 64-bit and of 32-bit numbers, and a 1 for each axis. ctypes takes longer to build its own."""
    counts = struct.Struct(f"{rank}I")
    return struct.Struct(f"{rank}Q"), counts, counts.pack(*[1] * rank)
