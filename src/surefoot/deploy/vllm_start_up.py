"""What of vLLM's own still compiles, autotunes or downloads under ``--attention-backend SUREFOOT``, and its switches.

It follows vLLM 0.36 on NVIDIA's GPUs.
"""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from surefoot import checks
from surefoot.deploy.config_file import FILE_NAME, local_path
from surefoot.deploy.servers import is_covered
from surefoot.devices import Gpu
from surefoot.ops.model import Model, Weights

# vLLM's code for these is never compiled by default, and calls FlashInfer's norms and fused all-reduce itself.
_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_CACHE_NAMES = {
    torch.float8_e4m3fn: "fp8",
    torch.float8_e5m2: "fp8_e5m2",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
}
_FIRST_CONFIG, _NO_DOWNLOAD = "VLLM_TRITON_FORCE_FIRST_CONFIG=1", "FLASHINFER_NO_DOWNLOAD=1"
_NO_AUTOTUNER = "--no-enable-flashinfer-autotune"
_FP8_CAPABILITY = 89


@dataclass(frozen=True)
class Source:
    """One thing that takes time at start-up, with what stops it from autotuning or downloading."""

    name: str
    explanation: str
    environment: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class StartUp:
    torch_compile: bool  # without the switches
    sources: tuple[Source, ...]
    command: str  # for a POSIX shell


def start_up_of(name: str, model: Model, tp: int, gpu: Gpu | None) -> StartUp:
    """``name`` is the MODEL that ``model`` was read from."""
    sources = tuple(_sources(model, tp, gpu))
    environment = ["VLLM_BATCH_INVARIANT=1"] * model.batch_invariant
    environment += dict.fromkeys(each for source in sources for each in source.environment)
    flags = [*_options(model, tp), *model.vllm_flags, *dict.fromkeys(each for one in sources for each in one.flags)]
    words = *environment, "vllm serve", shlex.quote(_as_vllm_takes(name)), "--attention-backend SUREFOOT", *flags
    return StartUp(_is_compiled(model), sources, " ".join(words))


def _is_compiled(model: Model) -> bool:
    model_type = model.architecture.model_type
    return model_type not in _QWEN3_5 and not is_covered(model_type, model.dtype)


def _as_vllm_takes(name: str) -> str:
    """It takes a folder and no config file, and the shell expands no ``~`` in quotes."""
    path = local_path(name)
    if path is None:
        return name
    if not os.path.isdir(path):
        if path.name != FILE_NAME:
            return "MODEL_FOLDER"
        path = path.parent
    return f"./{path}" if str(path).startswith("-") else str(path)


def _options(model: Model, tp: int) -> Iterator[str]:
    """vLLM reads from the config whatever the user did not give."""
    if tp > 1:
        yield f"--tensor-parallel-size {tp}"
    if model.dtype_source == "--dtype":
        yield f"--dtype {checks.dtype_name(model.dtype)}"
    if model.kv_dtype_source == "--kv-dtype" and model.kv_dtype in _CACHE_NAMES:
        yield f"--kv-cache-dtype {_CACHE_NAMES[model.kv_dtype]}"


def _sources(model: Model, tp: int, gpu: Gpu | None) -> Iterator[Source]:
    parts = model.architecture
    yield Source(
        "Triton",
        "vLLM compiles small kernels that prepare inputs and process logits. Keep TRITON_CACHE_DIR between starts, and "
        "no Triton kernel is compiled twice.",
    )
    if _is_compiled(model):
        yield Source(
            "Inductor",
            "It compiles and autotunes the model. Without it, only steps of decodes run in CUDA graphs.",
            flags=("-cc.mode=0",),
        )
    if parts.experts and not _has_our_experts(model):
        yield _experts(parts.experts, model.batch_invariant, gpu)
    if parts.has_mamba:
        yield Source("Mamba layers", "Triton compiles their kernels. The plugin turns off its autotuner for them.")
    if parts.has_gdn:
        yield Source(
            "GDN layers",
            "FlashInfer compiles their prefill. Triton's kernels can take its place, and would be autotuned.",
            (_FIRST_CONFIG,),
            ("--gdn-prefill-backend triton",),
        )
    if parts.linear in (Weights.FLOAT4, Weights.OTHER):
        yield _linear_layers(parts.linear)
    if tp > 1 and not model.batch_invariant:  # under which vLLM does not use it
        explanation = "FlashInfer compiles it. vLLM's own and NCCL's are prebuilt."
        yield Source("All-reduce", explanation, ("VLLM_ALLREDUCE_USE_FLASHINFER=0",))
    if parts.model_type in _QWEN3_5:
        explanation = "vLLM's code for this model calls FlashInfer's norms and fused all-reduce, which it compiles."
        yield Source("Qwen3.5", f"{explanation} No switch stops that.", (_NO_DOWNLOAD,), (_NO_AUTOTUNER,))


def _has_our_experts(model: Model) -> bool:
    """Where a config leaves out a size, 16-bit experts almost surely are. fp8 ones may be cut inside a block."""
    return bool(model.experts) or model.architecture.experts is Weights.DENSE


def _experts(weights: Weights, batch_invariant: bool, gpu: Gpu | None) -> Source:
    """vLLM stops if the backend that is named cannot serve, so one is named only where it surely can."""
    lacks_fp8 = gpu is not None and 0 < gpu.capability < _FP8_CAPABILITY
    if weights is Weights.FP8 and not lacks_fp8:
        flags, remains = ["--moe-backend triton"], "Triton's experts are only compiled"
    elif weights is not Weights.OTHER and not batch_invariant:
        flags, remains = ["--moe-backend marlin"], "Marlin's experts are prebuilt"
    else:
        flags, remains = [], "With the switches they are only compiled"
    explanation = (
        "vLLM may give them to FlashInfer, which compiles, autotunes and downloads, or to DeepGEMM or Humming, which "
        f"compile. {remains}. The router's kernels may be compiled too."
    )
    return Source("MoE layers", explanation, (_NO_DOWNLOAD,), (*flags, _NO_AUTOTUNER))


def _linear_layers(weights: Weights) -> Source:
    if weights is Weights.FLOAT4:
        flags = ["--linear-backend marlin"]
        remains = "to FlashInfer, which compiles and autotunes, or to Humming, which compiles. Marlin is prebuilt"
    else:
        flags = []
        remains = "to CUTLASS, Machete or Marlin, which are prebuilt, or to Humming or FlashInfer, which compile"
    explanation = f"Surefoot does not serve their format. vLLM may give them {remains}."
    return Source("Linear layers", explanation, (_NO_DOWNLOAD,), (*flags, _NO_AUTOTUNER))
