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
from surefoot.runtime.variant import Grid, Type, Variant, share_arguments

_CODES = {"i32": "i", "i64": "q", "fp32": "f"}  # anything else is a pointer
_SCRATCH_POINTERS = 2
_ZERO_BYTES = 8
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _PREFERRED_SHARED_MEMORY_CARVEOUT = 8, 9  # of CUfunction_attribute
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


class CudaKernel:
    """One cubin in one device's primary context."""

    def __init__(self, variant: Variant, binary: Binary, device: int) -> None:
        self.variant, self.binary, self.function = variant, binary, ctypes.c_void_p()
        module, driver = ctypes.c_void_p(), library()
        with entered(primary_context(device)):
            status = (
                driver.cuModuleLoadData(ctypes.byref(module), binary.image)
                or driver.cuModuleGetFunction(ctypes.byref(self.function), module, binary.symbol.encode())
                or driver.cuFuncSetAttribute(self.function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared_bytes)
            )
            if variant.max_carveout:
                status = status or driver.cuFuncSetAttribute(self.function, _PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
        check(status, f"Loading {variant.describe()}, built with {binary.toolchain},", BundleError)


class _Launch:
    """One kernel's launch, built once over the addresses of its arguments."""

    def __init__(self, kernel: CudaKernel, addresses: Sequence[int]) -> None:
        constants, threads = kernel.variant.constants, 32 * kernel.binary.warps
        # A launch takes none of these, the first, or both: a GPU with clusters has PDL.
        attributes = (_LaunchAttribute * 2)(
            _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)), _LaunchAttribute(_CLUSTER_DIMENSION, (1, 1, 1))
        )
        self._cluster = attributes[1].value if getattr(constants, "CLUSTERS", False) else None
        self._config = _LaunchConfig(
            1, 1, 1, threads, 1, 1, kernel.binary.shared_bytes, None, attributes, constants.PDL
        )
        table = (ctypes.c_void_p * len(addresses))(*addresses)
        self.run = functools.partial(
            library().cuLaunchKernelEx, ctypes.byref(self._config), kernel.function, table, None
        )

    def configure(self, grid: Grid, stream: int) -> None:
        config = self._config
        config.grid_x, config.grid_y, config.stream = *grid, stream
        if self._cluster is not None:
            self._cluster[1], config.attribute_count = grid[1], 1 + (grid[1] > 1)


class CudaLauncher:
    """A `loader.Launcher`. Every look-up is done ahead, and a call only refills one buffer. Safe from any thread."""

    def __init__(self, kernels: Sequence[CudaKernel], device: int) -> None:
        self.variants = tuple(kernel.variant for kernel in kernels)
        types, picks = share_arguments(self.variants)
        layout = struct.Struct("".join(map(_code, types)) + "0q")
        self._buffer = ctypes.create_string_buffer(layout.size + _ZERO_BYTES)
        self._pack = functools.partial(layout.pack_into, memoryview(self._buffer), 0)
        self._launches = [_Launch(*each) for each in zip(kernels, _addresses(types, picks, self._buffer), strict=True)]
        self._runs = [launch.run for launch in self._launches]
        self._grids: tuple[Grid, ...] = ()
        self._stream: int | None = None

        self._device, self._context = device, primary_context(device)
        self._current, self._handle = ctypes.c_void_p(), self._context.value
        self._read_current = functools.partial(library().cuCtxGetCurrent, ctypes.byref(self._current))
        self._stream_of, self._lock = torch._C._cuda_getCurrentRawStream, threading.Lock()

    def __call__(self, grids: tuple[Grid, ...], values: Sequence[Any]) -> None:
        stream = self._stream_of(self._device)
        with self._lock:
            self._pack(*values)
            if grids != self._grids or stream != self._stream:
                self._configure(grids, stream)
            self._read_current()
            if self._current.value == self._handle:
                for run in self._runs:
                    if status := run():
                        break
            else:  # another device is current, or this thread has not used CUDA yet
                with entered(self._context):
                    status = next(filter(None, (run() for run in self._runs)), 0)
        if status:
            check(status, f"Launching {' and '.join(variant.function for variant in self.variants)}")

    def _configure(self, grids: tuple[Grid, ...], stream: int) -> None:
        for launch, grid in zip(self._launches, grids, strict=True):
            launch.configure(grid, stream)
        self._grids, self._stream = grids, stream


def _code(kind: Type) -> str:
    """For `struct`."""
    return "128s" if kind.map_rank else _CODES.get(kind.name, "P")


def _addresses(types: list[Type], picks: list[list[int]], buffer: ctypes.Array[ctypes.c_char]) -> list[list[int]]:
    """Of each parameter of each cubin, in the buffer of arguments.

    Triton follows a tensor map with its shape and strides, and ends with two scratch pointers. Our kernels use none of
    those, so they all point at a zero past the arguments.
    """
    start, codes, by_value = ctypes.addressof(buffer), "", []
    zero = start + len(buffer) - _ZERO_BYTES
    for kind in types:
        codes += _code(kind)
        by_value.append([start + struct.calcsize(codes) - struct.calcsize(_code(kind))] + [zero] * 2 * kind.map_rank)
    return [[each for place in own for each in by_value[place]] + [zero] * _SCRATCH_POINTERS for own in picks]
