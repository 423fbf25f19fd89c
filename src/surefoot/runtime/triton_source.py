"""Hands a declared variant to Triton's compiler. Run as a program, it is the worker that `compiler` starts."""

import importlib
import os
import pickle
import sys
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource

from surefoot.errors import BundleError
from surefoot.runtime import lifetime
from surefoot.runtime.amending import amended_cubin, amended_ptx
from surefoot.runtime.store import Binary
from surefoot.runtime.variant import Variant

_TENSOR_MEMORY_COLUMNS = 512  # of an SM, from sm100 on


def jit_function(variant: Variant) -> Any:
    return getattr(importlib.import_module(variant.module), variant.function)


def compile_here(variant: Variant, arch: str) -> Any:
    """Triton's CompiledKernel for a GPU such as "sm90" or "gfx942", which need not be present."""
    function = jit_function(variant)
    if [name for name, _ in variant.parameters] != function.arg_names[:-1]:
        raise TypeError(f"the kernel takes {', '.join(function.arg_names)}, and its variant declares other names")
    types = [parameter._make(argument.name for argument in parameter) for _, parameter in variant.parameters]
    types.append(variant.constants._make("constexpr" for _ in variant.constants))
    constants = {(len(variant.parameters), field): value for field, value in enumerate(variant.constants)}
    promises = {
        (position, field): [["tt.divisibility", argument.multiple_of]]
        for position, (_, parameter) in enumerate(variant.parameters)
        for field, argument in enumerate(parameter)
        if argument.multiple_of > 1
    }
    kind = GluonASTSource if function.is_gluon() else ASTSource
    source = kind(function, dict(zip(function.arg_names, types, strict=True)), constants, promises)
    options = {"num_warps": variant.warps, "num_stages": variant.stages, "enable_fp_fusion": not variant.strict}
    if variant.registers:
        options["maxnreg"] = variant.registers
    return triton.compile(source, target=_target(arch), options=options)


def _target(arch: str) -> GPUTarget:
    if arch.startswith("sm"):
        return GPUTarget("cuda", int(arch[2:]), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def compile_for_driver(variant: Variant, arch: str) -> Any:
    """It changes Triton's global settings. Every option that decides a stored kernel is set here, and so is hashed."""
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # line tables hold paths, and triple a cubin's size
    if arch == "sm90":
        # Triton 3.9 would use its CUDA 13 ptxas, which spills registers in the attention loops. It ships 12 as well.
        os.environ.setdefault("TRITON_PTXAS_BLACKWELL_PATH", triton.knobs.nvidia.ptxas.path)
    return compile_here(variant, arch)


def binary_of(kernel: Any) -> bytes:
    source, image, metadata = kernel.asm.get("ptx", ""), kernel.kernel, kernel.metadata
    if (ptx := amended_ptx(source)) != source:
        image = make_backend(metadata.target).make_cubin(ptx, metadata._asdict(), metadata, metadata.target.arch)
    return amended_cubin(bytes(image), ptx)


def _build(variant: Variant, arch: str) -> Binary:
    kernel = compile_for_driver(variant, arch)
    metadata = kernel.metadata
    toolchain = {"triton": triton.__version__}
    if arch.startswith("sm"):
        from triton.backends.nvidia.compiler import get_ptxas

        toolchain["ptxas"] = get_ptxas(metadata.target.arch).version
        if metadata.global_scratch_size or metadata.profile_scratch_size:
            raise BundleError("the kernel wants scratch memory, which the launcher does not provide")
        if (columns := metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:  # Triton checks only when it launches
            raise BundleError(
                f"the kernel needs {columns:,} columns of tensor memory, and {arch} has {_TENSOR_MEMORY_COLUMNS}"
            )
    return Binary(binary_of(kernel), metadata.name, metadata.num_warps, metadata.shared, toolchain)


if __name__ == "__main__":
    lifetime.end_with(int(sys.argv[2]))
    lifetime.bind_children()  # ptxas
    # Triton would hash all its own files, for up to seconds, to key a cache that this process throws away.
    triton.runtime.cache.triton_key = lambda: triton.__version__
    try:
        Path(sys.argv[1]).write_bytes(pickle.dumps(_build(*pickle.load(sys.stdin.buffer))))
    except BundleError as refusal:
        sys.exit(str(refusal))
