"""Loads and launches cubins through the CUDA driver, with no Triton and no C compiler."""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import torch

from surefoot.errors import BundleError
from surefoot.runtime.cuda_driver import check, entered, library, primary_context
from surefoot.runtime.store import Binary
from surefoot.runtime.variant import Grid, Type, Variant

_CODES = {"i32": "i", "i64": "q", "fp32": "f"}  # anything else is a pointer
_SCRATCH_POINTERS = 2
_ZERO_BYTES = 8
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # of CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # of CUlaunchAttributeID


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", ctypes.c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint) for name in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared")),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


class _Launch:
    """One function's launch, built once over a buffer of arguments. Its owner refills that, and holds the lock."""

    def __init__(self, kernel: "CudaKernel", buffer: ctypes.Array[ctypes.c_char]) -> None:
        constants, threads = kernel.variant.constants, 32 * kernel.binary.warps
        # A launch takes none of these, the first, or both: a GPU with clusters has PDL.
        attributes = (_LaunchAttribute * 2)(
            _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)), _LaunchAttribute(_CLUSTER_DIMENSION, (1, 1, 1))
        )
        self._cluster = attributes[1].value if getattr(constants, "CLUSTERS", False) else None
        self._config = _LaunchConfig(
            1, 1, 1, threads, 1, 1, kernel.binary.shared_bytes, None, attributes, constants.PDL
        )
        self.aim: tuple[Grid, int] | None = None

        offsets, start = _offsets(kernel.variant, zero=len(buffer) - _ZERO_BYTES), ctypes.addressof(buffer)
        table = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.run = functools.partial(
            library().cuLaunchKernelEx, ctypes.byref(self._config), kernel.function, table, None
        )

    def aim_at(self, grid: Grid, stream: int) -> None:
        self.aim, config = (grid, stream), self._config
        config.grid_x, config.grid_y, config.stream = *grid, stream
        if self._cluster is not None:
            self._cluster[1], config.attribute_count = grid[1], 1 + (grid[1] > 1)


class _Launcher:
    """What launching needs of a device, with each look-up done ahead. Safe to use from any thread."""

    def __init__(self, variant: Variant, device: int) -> None:
        layout = struct.Struct("".join(map(_code, variant.types)) + "0q")
        self._buffer = ctypes.create_string_buffer(layout.size + _ZERO_BYTES)
        self._pack = functools.partial(layout.pack_into, memoryview(self._buffer), 0)
        self._name, self._device, self._context = variant.function, device, primary_context(device)
        self._current, self._handle = ctypes.c_void_p(), self._context.value
        self._read_current = functools.partial(library().cuCtxGetCurrent, ctypes.byref(self._current))
        self._stream_of, self._lock = torch._C._cuda_getCurrentRawStream, threading.Lock()

    def _run_in_context(self, *launches: _Launch) -> int:
        """For when another device is current, or this thread has not used CUDA yet."""
        with entered(self._context):
            return next(filter(None, (launch.run() for launch in launches)), 0)


class CudaKernel(_Launcher):
    """One cubin in one device's primary context."""

    def __init__(self, variant: Variant, binary: Binary, device: int) -> None:
        super().__init__(variant, device)
        self.variant, self.binary, self.function = variant, binary, self._load(variant, binary)
        self._launch = _Launch(self, self._buffer)

    def __call__(self, grid: Grid, *arguments: tuple[Any, ...]) -> None:
        launch, stream = self._launch, self._stream_of(self._device)
        with self._lock:
            self._pack(*sum(arguments, ()))
            if launch.aim != (grid, stream):
                launch.aim_at(grid, stream)
            self._read_current()
            status = launch.run() if self._current.value == self._handle else self._run_in_context(launch)
        if status:
            check(status, f"Launching {self._name}")

    def _load(self, variant: Variant, binary: Binary) -> ctypes.c_void_p:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with entered(self._context):
            status = (
                library().cuModuleLoadData(ctypes.byref(module), binary.image)
                or library().cuModuleGetFunction(ctypes.byref(function), module, binary.symbol.encode())
                or library().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            )
        check(status, f"Loading {variant.describe()}, built with {binary.toolchain},", BundleError)
        return function


class CudaPair(_Launcher):
    """A `Pair` whose launches read one buffer."""

    def __init__(self, first: CudaKernel, second: CudaKernel, device: int) -> None:
        super().__init__(second.variant, device)
        self._name = f"{first.variant.function} and {second.variant.function}"
        self._launches = _Launch(first, self._buffer), _Launch(second, self._buffer)

    def __call__(self, first_grid: Grid, second_grid: Grid, values: Sequence[Any]) -> None:
        (first, second), stream = self._launches, self._stream_of(self._device)
        with self._lock:
            self._pack(*values)
            if first.aim != (first_grid, stream) or second.aim != (second_grid, stream):
                first.aim_at(first_grid, stream)
                second.aim_at(second_grid, stream)
            self._read_current()
            is_current = self._current.value == self._handle
            status = first.run() or second.run() if is_current else self._run_in_context(first, second)
        if status:
            check(status, f"Launching {self._name}")


def _code(kind: Type) -> str:
    """For `struct`."""
    return "128s" if kind.map_rank else _CODES.get(kind.name, "P")


def _offsets(variant: Variant, zero: int) -> list[int]:
    """Of each parameter of the cubin, in the buffer of arguments.

    Triton follows a tensor map with its shape and strides, and ends with two scratch pointers. Our kernels use none of
    those, so they all point at a zero past the arguments.
    """
    codes, offsets = "", []
    for kind in variant.types:
        codes += _code(kind)
        offsets += [struct.calcsize(codes) - struct.calcsize(_code(kind))] + [zero] * 2 * kind.map_rank
    return offsets + [zero] * _SCRATCH_POINTERS
