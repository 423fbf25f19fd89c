"""What of vLLM's own still compiles, autotunes or downloads under ``--attention-backend SUREFOOT``, and its switches.

It follows vLLM 0.36 on NVIDIA's GPUs.
"""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from surefoot import checks, settings
from surefoot.deploy.config_file import FILE_NAME, local_path
from surefoot.deploy.servers import is_covered, why_four_bits_stay, why_mla_stays
from surefoot.devices import GPUS, Gpu
from surefoot.errors import SettingsError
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
_FP8_CAPABILITY, _HOPPER = 89, GPUS["h100"]
_FOUR_BIT = Weights.FLOAT4, Weights.INT4
_NOT_SERVED = "Surefoot does not serve their format"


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
    for kinds, setting in (
        (model.architecture.linear, settings.LINEAR),
        (model.architecture.experts, settings.EXPERTS),
    ):
        if kinds.intersection(_FOUR_BIT) and (backend := _named_backend(setting)):
            environment.append(f"{setting.name}={backend}")
    environment += dict.fromkeys(each for source in sources for each in source.environment)
    flags = [*_options(model, tp), *dict.fromkeys(each for one in sources for each in one.flags)]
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
    if reason := why_mla_stays(model, gpu or _HOPPER):
        yield _mla(reason, gpu or _HOPPER)
    if left := _experts_left(model, gpu):
        yield _experts(left, model, gpu)
    if parts.has_mamba:
        yield Source("Mamba layers", "Triton compiles their kernels. The plugin turns off its autotuner for them.")
    if parts.has_gdn:
        yield Source(
            "GDN layers",
            "FlashInfer compiles their prefill. Triton's kernels can take its place, and would be autotuned.",
            (_FIRST_CONFIG,),
            ("--gdn-prefill-backend triton",),
        )
    if left := _linear_layers_left(model, gpu):
        yield _linear_layers(left, model, gpu)
    if tp > 1 and not model.batch_invariant:  # under which vLLM does not use it
        explanation = "FlashInfer compiles it. vLLM's own and NCCL's are prebuilt."
        yield Source("All-reduce", explanation, ("VLLM_ALLREDUCE_USE_FLASHINFER=0",))
    if parts.model_type in _QWEN3_5:
        explanation = "vLLM's code for this model calls FlashInfer's norms and fused all-reduce, which it compiles."
        yield Source("Qwen3.5", f"{explanation} No switch stops that.", (_NO_DOWNLOAD,), (_NO_AUTOTUNER,))


def _mla(reason: str, gpu: Gpu) -> Source:
    explanation = f"It stays vLLM's, unless with batch invariance or --attention-backend CUSTOM: {reason}."
    if gpu.arch == _HOPPER.arch:
        return Source("MLA", f"{explanation} FlashAttention and FlashMLA are prebuilt.")
    explanation += " vLLM may give it to FlashInfer, which compiles, autotunes and downloads."
    return Source("MLA", explanation, (_NO_DOWNLOAD,), (_NO_AUTOTUNER,))


def _named_backend(setting: settings.Setting[str]) -> str | None:
    """`doctor` reports a wrong name by itself."""
    with suppress(SettingsError):
        return None if setting.get() == "auto" else setting.get()
    return None


def _left_in_any_shape(
    kinds: frozenset[Weights], setting: settings.Setting[str], model: Model, gpu: Gpu | None
) -> dict[Weights, str]:
    """The kinds of layer that stay vLLM's, each with the reason."""
    is_asked_for = model.batch_invariant or bool(_named_backend(setting))
    major = ((gpu and gpu.capability) or _HOPPER.capability) // 10
    reasons = {kind: why_four_bits_stay(kind is Weights.FLOAT4, major, is_asked_for) for kind in _FOUR_BIT}
    return {kind: why for kind, why in (reasons | {Weights.OTHER: _NOT_SERVED}).items() if why and kind in kinds}


def _experts_left(model: Model, gpu: Gpu | None) -> dict[Weights, str]:
    """Where a config leaves out a size, 16-bit experts almost surely are ours. Others may be cut inside a group."""
    kinds, ours = model.architecture.experts, {Weights.DENSE, *(Weights.of(each.format) for each in model.experts)}
    left_out = {kind: "Surefoot leaves them out" for kind in Weights if kind in kinds - ours}
    return left_out | _left_in_any_shape(kinds, settings.EXPERTS, model, gpu)


def _linear_layers_left(model: Model, gpu: Gpu | None) -> dict[Weights, str]:
    cut = {Weights.of(each.format): "Some rows end inside a group" for each in model.linear if each.cuts_a_group}
    return cut | _left_in_any_shape(model.architecture.linear, settings.LINEAR, model, gpu)


def _experts(left: Mapping[Weights, str], model: Model, gpu: Gpu | None) -> Source:
    """vLLM stops if the backend that is named cannot serve, so one is named only where it surely can."""
    lacks_fp8 = gpu is not None and 0 < gpu.capability < _FP8_CAPABILITY
    kinds = model.architecture.experts | {Weights.of(each.format) for each in model.experts}
    if kinds - {Weights.DENSE} == {Weights.FP8} and not lacks_fp8:
        flags, remains = ["--moe-backend triton"], "Triton's experts are only compiled"
    elif len(kinds) == 1 and not kinds & {Weights.INT4, Weights.OTHER} and not model.batch_invariant:
        flags, remains = ["--moe-backend marlin"], "Marlin's experts are prebuilt"
    else:
        flags, remains = [], "With the switches they are only compiled"
    explanation = (
        f"{_reasons(left)}. vLLM may give them to FlashInfer, which compiles, autotunes and downloads, or to DeepGEMM "
        f"or Humming, which compile. {remains}. The router's kernels may be compiled too."
    )
    return Source("MoE layers", explanation, (_NO_DOWNLOAD,), (*flags, _NO_AUTOTUNER))


def _linear_layers(left: Mapping[Weights, str], model: Model, gpu: Gpu | None) -> Source:
    """A backend that is named gets every 4-bit layer, so none is named where Surefoot takes some."""
    kinds = model.architecture.linear - {Weights.DENSE}
    if kinds == {Weights.FLOAT4} and _left_in_any_shape(kinds, settings.LINEAR, model, gpu):
        flags = ["--linear-backend marlin"]
        remains = "to FlashInfer, which compiles and autotunes, or to Humming, which compiles. Marlin is prebuilt"
    else:
        flags = []
        remains = "to CUTLASS, Machete or Marlin, which are prebuilt, or to Humming or FlashInfer, which compile"
    explanation = f"{_reasons(left)}. vLLM may give them {remains}."
    return Source("Linear layers", explanation, (_NO_DOWNLOAD,), (*flags, _NO_AUTOTUNER))


def _reasons(left: Mapping[Weights, str]) -> str:
    return ". ".join(reason[0].upper() + reason[1:] for reason in dict.fromkeys(left.values()))
