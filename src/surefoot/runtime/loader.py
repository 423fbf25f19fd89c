"""Turns declared variants into kernels that can be launched, once per process and device."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from surefoot.devices import INTERPRETER, Gpu, gpu_of
from surefoot.errors import BundleError
from surefoot.runtime import finder
from surefoot.runtime.cache import writable_cache_dir
from surefoot.runtime.cuda_driver import driver_version
from surefoot.runtime.cuda_launch import CudaKernel, CudaPair
from surefoot.runtime.variant import Grid, Kernel, Pair, Variant

_kernels: dict[tuple[Variant, torch.device], Kernel] = {}
_counts = {"loaded": 0, "compiled": 0, "trials": 0}
_lock = threading.Lock()


def stats() -> dict[str, int]:
    """This process's counts of kernels ``loaded``, kernels ``compiled`` and tuning ``trials``."""
    return dict(_counts)


def count_trial() -> None:
    with _lock:
        _counts["trials"] += 1


def load(variants: Sequence[Variant], device: torch.device) -> list[Kernel]:
    """The kernels for ``variants``. Those that must be compiled are compiled in parallel."""
    if any((variant, device) not in _kernels for variant in variants):
        with _lock:
            missing = [variant for variant in dict.fromkeys(variants) if (variant, device) not in _kernels]
            gpu = gpu_of(device)
            kernels = (_through_driver if gpu.capability else _through_triton)(missing, device, gpu)
            _kernels.update(((variant, device), kernel) for variant, kernel in zip(missing, kernels, strict=True))
            _counts["loaded"] += len(missing)
    return [_kernels[variant, device] for variant in variants]


def load_pair(first: Variant, second: Variant, device: torch.device) -> Pair:
    one, other = load([first, second], device)
    if isinstance(one, CudaKernel) and isinstance(other, CudaKernel):
        return CudaPair(one, other, device.index)

    def launch(first_grid: Grid, second_grid: Grid, values: Sequence[Any]) -> None:
        one(first_grid, tuple(values[: len(first.types)]))
        other(second_grid, tuple(values))

    return launch


def _through_driver(variants: list[Variant], device: torch.device, gpu: Gpu) -> list[Kernel]:
    results = finder.find(variants, gpu, driver_version()[0])
    kernels: list[Kernel] = []
    for variant, (binary, compiled) in zip(variants, results, strict=True):
        _counts["compiled"] += compiled
        if binary.shared_bytes > gpu.shared_bytes:  # Triton compiles such a kernel without complaint
            raise BundleError(
                f"{variant.describe()} needs {binary.shared_bytes:,} bytes of shared memory, and {gpu.name} has "
                f"{gpu.shared_bytes:,}. Use backend='torch'."
            )
        kernels.append(CudaKernel(variant, binary, device.index))
    return kernels


def _through_triton(variants: list[Variant], device: torch.device, gpu: Gpu) -> list[Kernel]:
    if gpu is not INTERPRETER and (obstacle := finder.compiler_obstacle()):
        raise BundleError(f"{gpu.name} needs the compiler, and {obstacle}. {finder.how_to_build(gpu, [])}")

    from surefoot.runtime.triton_launch import InterpretedKernel, TritonKernel

    if gpu is INTERPRETER:
        return [InterpretedKernel(variant) for variant in variants]
    kernels: list[Kernel] = []
    for variant in variants:
        kernels.append(TritonKernel(variant, gpu.arch, device, writable_cache_dir()))
        _counts["compiled"] += 1
    return kernels
