"""Where vLLM with the plugin runs a model otherwise than a program that calls the library does."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import torch

from surefoot import checks
from surefoot.deploy.deployment import layers_of, towers_of
from surefoot.deploy.errors import NotServedError
from surefoot.deploy.latent import over_the_latent
from surefoot.devices import Gpu
from surefoot.errors import InputError
from surefoot.ops import operator_of
from surefoot.ops.limits import Limits
from surefoot.ops.model import Model

if TYPE_CHECKING:
    from surefoot.ops.attention.exports import AttentionSpec

VLLM_PAGE_SIZE = 16  # whatever its --block-size: it cuts larger blocks up
_HOPPER, _FIRST_WITH_FP4 = 9, 10
# vLLM never picks float16 for these, by the config's outermost model_type.
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
# Of the families, vLLM's code for these surely applies a softcap. For the others that depends on its release.
_SOFTCAPPED = ("gemma2",)
#: By the config's outermost model_type. With ``--attention-backend SUREFOOT`` our operators leave torch.compile nothing
#: to gain in such a model's decoder, so by default vLLM does not compile it.
UNCOMPILED_FAMILIES = frozenset(
    (
        *("gemma", "gemma2", "gemma3_text", "llama", "mistral", "phi3", "qwen2", "qwen3"),
        *("glm4_moe", "gpt_oss", "mixtral", "nemotron_h", "qwen3_moe"),
        *("deepseek_v2", "deepseek_v3", "kimi_k2"),
    )
)


class Server(StrEnum):
    VLLM = "vllm"
    LIBRARY = "library"  # Transformers, or any program that makes its own specs


def is_covered(model_type: str, dtype: torch.dtype) -> bool:
    """Whether such a model can do without torch.compile. In float32 its linear layers stay vLLM's."""
    return model_type in UNCOMPILED_FAMILIES and dtype != torch.float32


def why_four_bits_stay(is_float: bool, major: int, is_asked_for: bool) -> str | None:
    """Why the plugin leaves 4-bit layers to vLLM on a GPU of this major capability.

    Only sm90 has kernels of its own. The portable ones are not known to beat vLLM's, so they must be asked for: by
    naming their backend, or by batch invariance.
    """
    if is_float and major >= _FIRST_WITH_FP4:
        return "this GPU has tensor cores for FP4"
    return None if major == _HOPPER or is_asked_for else "Surefoot's 4-bit kernels are not tuned for this GPU"


def why_attention_stays(spec: "AttentionSpec", gpu: Gpu) -> str | None:
    """Why ``--attention-backend SUREFOOT`` leaves this spec, of MLA, an encoder or a tower, to vLLM."""
    if spec.batch_invariant or gpu.capability // 10 < _HOPPER:
        return None
    if operator_of(spec).backends["hopper"].fit(spec, gpu).unsupported_reason:
        return "vLLM's kernel is made for this GPU, and ours for these head sizes is the portable one"
    if spec.value_dim < spec.head_dim and spec.cache_dtype.itemsize == 1:
        return "vLLM's kernel is faster over an fp8 latent, since it rounds the queries to fp8 too"
    return None


def why_mla_stays(model: Model, gpu: Gpu) -> str | None:
    """``model`` is vLLM's reading, whose first spec is the latent's."""
    if not model.latent:
        return None
    spec: Any = next(iter(layers_of(model)))
    return why_attention_stays(spec, gpu)


def why_tower_stays(model: Model, gpu: Gpu) -> str | None:
    specs: list[Any] = list(towers_of(model))
    return why_attention_stays(specs[0], gpu) if specs else None


def vllm_dtype(model_type: str, stated: torch.dtype) -> torch.dtype:
    """What its ``--dtype auto`` makes of the config's, on every GPU that the plugin takes."""
    return stated if stated == torch.float16 and model_type not in _OVERFLOW_IN_FLOAT16 else torch.bfloat16


def as_run_by(servers: Sequence[Server], model: Model, auto_dtype: torch.dtype, softcap: float | None) -> Model:
    """The first server's reading, with any others in ``also``.

    ``model`` is the library's reading, ``auto_dtype`` is vLLM's, and ``softcap`` is the config's, in any family.
    """
    if Server.VLLM in servers and (reason := why_not_under_vllm(model)):
        if Server.LIBRARY not in servers:
            raise NotServedError(f"{reason}. For Transformers or a program of your own, give --server library.")
        servers, note = [Server.LIBRARY], f"This is not for vLLM: {reason}."
        model = replace(model, notes=(*model.notes, note))
    readings = [
        reading
        for server in servers
        for reading in (_under_vllm(model, auto_dtype, softcap) if server is Server.VLLM else [model])
    ]
    # A 16- or 32-bit cache must be of the model's dtype, so naming one rules out the servers that use another.
    possible = [each for each in readings if each.kv_dtype not in checks.FLOATS or each.kv_dtype == each.dtype]
    readings = possible or [model]
    first, *others = (each for index, each in enumerate(readings) if each not in readings[:index])
    return replace(first, also=tuple(others), notes=(*model.notes, *_notes(model, first, others)))


def why_not_under_vllm(model: Model) -> str | None:
    """Why the plugin does not get the attention of a model that the library serves."""
    if model.latent is None:
        layer = next((each for each in model.attention if each.value_dim != each.head_dim), None)
        return layer and (
            f"its v_head_dim is {layer.value_dim} and its head_dim is {layer.head_dim}, and where they differ vLLM "
            "picks an attention backend of its own"
        )
    try:
        layers_of(over_the_latent(Model(model.family, model.attention, model.vocab), model.latent))
    except InputError as error:
        return (
            f"vLLM attends over the latent (kv_lora_rank and qk_rope_head_dim), where {str(error).partition('. ')[0]}"
        )
    return None


def _under_vllm(model: Model, dtype: torch.dtype, softcap: float | None) -> list[Model]:
    model = replace(model, page_size=VLLM_PAGE_SIZE)
    if dtype != model.dtype:
        stated = checks.dtype_name(model.dtype)
        model = replace(model, dtype=dtype, dtype_source=f"vLLM's choice for a config that says {stated}")
    if model.latent:
        return [over_the_latent(model, model.latent)]
    if softcap is None or model.family in _SOFTCAPPED:
        return [model]
    layers = model.attention.items()
    return [
        replace(model, attention={layer._replace(softcap=cap): count for layer, count in layers})
        for cap in (softcap, None)
    ]


def _notes(stated: Model, first: Model, others: Sequence[Model]) -> list[str]:
    notes = []
    page_sizes, dtypes = ({getattr(each, name) for each in (first, *others)} for name in ("page_size", "dtype"))
    if page_sizes != {stated.page_size}:
        notes.append(
            f"Under vLLM the pages are of {VLLM_PAGE_SIZE} tokens, whatever --block-size is. "
            f"This is for pages of {' and '.join(map(str, sorted(page_sizes)))}."
        )
    if dtypes == {torch.float32} and stated.dtype_source != "--dtype":
        notes.append(
            "The config's dtype is float32. vLLM runs such a model in 16 bits; for that, give --dtype bfloat16."
        )
    elif dtypes != {stated.dtype}:
        names = " and ".join(sorted(map(checks.dtype_name, dtypes)))
        notes.append(
            f"The config's dtype is {checks.dtype_name(stated.dtype)}, but vLLM runs it in bfloat16. "
            f"This is for {names}; --dtype chooses one."
        )
    return notes


def limits_under(server: Server, model: Model, limits: Limits) -> Limits:
    if server is not Server.VLLM:
        return limits
    return replace(limits, max_requests=vllm_requests(limits.max_requests, limits.max_tokens, model.chunk))


def vllm_requests(requests: int, tokens: int, chunk: int | None) -> int:
    """With chunked attention, as in Llama 4, vLLM passes each chunk of a request as a request of its own."""
    return 2 * requests + tokens // chunk if chunk else requests
