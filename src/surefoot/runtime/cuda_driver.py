"""The CUDA driver, through ctypes: its library, its contexts and its errors."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surefoot.errors import SurefootError


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver knows, as in (12, 8)."""
    version = ctypes.c_int()
    check(library().cuDriverGetVersion(ctypes.byref(version)), "Asking for the driver's version")
    return version.value // 1000, version.value % 1000 // 10


@functools.cache
def library() -> ctypes.CDLL:
    torch.cuda.init()
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def primary_context(index: int) -> ctypes.c_void_p:
    """The context that PyTorch uses too."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    check(library().cuDeviceGet(ctypes.byref(device), index), f"Finding GPU {index}")
    check(library().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), f"Opening GPU {index}")
    return context


@contextmanager
def entered(context: ctypes.c_void_p) -> Iterator[None]:
    check(library().cuCtxPushCurrent_v2(context), "Entering the GPU's context")
    try:
        yield
    finally:
        library().cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))


def check(status: int, action: str, error: type[SurefootError] = SurefootError) -> None:
    if status:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        raise error(f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}.")
