"""Loads and launches cubins through the CUDA driver, with no Triton and no C compiler."""

import ctypes
import functools
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from surefoot.errors import BundleError, SurefootError
from surefoot.runtime.store import Binary
from surefoot.runtime.variant import Grid, Variant

_CODES = {"i32": "i", "i64": "q", "fp32": "f"}  # anything else is a pointer
_SCRATCH_POINTERS = 2
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # of CUlaunchAttributeID
_UNSIGNED_TYPES = {1: 0, 2: 1}  # of CUtensorMapDataType, by size
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # of CUtensorMapSwizzle, by width
_NOT_INTERLEAVED = _FILL_WITH_ZEROS = 0
_L2_PROMOTION = 2  # 128 bytes


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint) for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared")),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


class CudaKernel:
    """One cubin in one device's primary context. Safe to launch from any thread."""

    def __init__(self, variant: Variant, binary: Binary, device: int) -> None:
        self._name, self._device = variant.function, device
        self._driver, self._context = _driver(), _primary_context(device)
        self._function = self._load(variant, binary)

        # The driver takes a table of pointers to the arguments. It is built once, over a buffer that a launch refills.
        layout, offsets = _lay_out(variant)
        self._pack = struct.Struct(layout).pack_into
        self._buffer = ctypes.create_string_buffer(max(offsets) + 8)
        self._table = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(self._buffer) + at for at in offsets))

        overlap = ctypes.pointer(_LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))
        self._config = _LaunchConfig(
            1, 1, 1, 32 * binary.warps, 1, 1, binary.shared_bytes, None, overlap, int(variant.constants.PDL)
        )
        self._current = ctypes.c_void_p()
        self._get_context, self._current_address = self._driver.cuCtxGetCurrent, ctypes.byref(self._current)
        self._context_handle = self._context.value
        launch = self._driver.cuLaunchKernelEx
        self._launch = functools.partial(launch, ctypes.byref(self._config), self._function, self._table, None)
        self._lock = threading.Lock()

    def __call__(self, grid: Grid, *arguments: tuple[Any, ...]) -> None:
        config = self._config
        with self._lock:
            self._pack(self._buffer, 0, *sum(arguments, ()))
            config.grid_x, config.grid_y = grid
            config.stream = torch._C._cuda_getCurrentRawStream(self._device)
            self._get_context(self._current_address)
            if self._current.value == self._context_handle:
                status = self._launch()
            else:  # another device is current, or this thread has not used CUDA yet
                with _entered(self._context):
                    status = self._launch()
        if status:
            _check(status, f"Launching {self._name}")

    def _load(self, variant: Variant, binary: Binary) -> ctypes.c_void_p:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with _entered(self._context):
            status = (
                self._driver.cuModuleLoadData(ctypes.byref(module), binary.image)
                or self._driver.cuModuleGetFunction(ctypes.byref(function), module, binary.symbol.encode())
                or self._driver.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            )
        _check(status, f"Loading {variant.describe()}, built with {binary.toolchain},", BundleError)
        return function


def _lay_out(variant: Variant) -> tuple[str, list[int]]:
    """The arguments' `struct` format, and the offset of each parameter of the cubin.

    Triton follows a tensor map with its shape and strides, and ends with two scratch pointers. Our kernels use none of
    those, so they all point at a zero past the arguments.
    """
    codes = ["128s" if kind.map_rank else _CODES.get(kind.name, "P") for kind in variant.types]
    zero, offsets = struct.calcsize("".join(codes) + "0q"), []
    for index, kind in enumerate(variant.types):
        offsets += [struct.calcsize("".join(codes[: index + 1])) - struct.calcsize(codes[index])]
        offsets += [zero] * 2 * kind.map_rank
    return "".join(codes), offsets + [zero] * _SCRATCH_POINTERS


def encode_tensor_map(
    device: int, address: int, itemsize: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
) -> bytes:
    """A TMA descriptor. ``strides`` count elements and leave out the last, which is 1.

    Outside ``shape`` it reads zeros. A row of the box is 32, 64 or 128 bytes, and is swizzled at that width.
    """
    rank, buffer = len(shape), ctypes.create_string_buffer(256)
    aligned = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % 128
    sizes, counts = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    with _entered(_primary_context(device)):
        status = _driver().cuTensorMapEncodeTiled(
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
    _check(status, f"Describing a tensor of shape {list(shape)} and strides {list(strides)} to the GPU")
    return ctypes.string_at(aligned, 128)


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver knows, as in (12, 8)."""
    version = ctypes.c_int()
    _check(_driver().cuDriverGetVersion(ctypes.byref(version)), "Asking for the driver's version")
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def _driver() -> ctypes.CDLL:
    torch.cuda.init()
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that PyTorch uses too."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_driver().cuDeviceGet(ctypes.byref(device), index), f"Finding GPU {index}")
    _check(_driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), f"Opening GPU {index}")
    return context


@contextmanager
def _entered(context: ctypes.c_void_p) -> Iterator[None]:
    _check(_driver().cuCtxPushCurrent_v2(context), "Entering the GPU's context")
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def _check(status: int, action: str, error: type[SurefootError] = SurefootError) -> None:
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise error(f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}.")
