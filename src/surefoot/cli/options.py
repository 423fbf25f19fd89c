"""The options that say how a model will be served, shared by the commands that read its config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli.terminal import log
from surefoot.errors import InputError

if TYPE_CHECKING:
    import torch

    from surefoot.deploy.servers import Server
    from surefoot.devices import Gpu
    from surefoot.ops.model import Model

MODEL_HELP = "A Hugging Face id, a model folder or its config.json."

Tp = Annotated[int, typer.Option("--tp", min=1, help="The GPUs that share each layer's heads.")]
Dtype = Annotated[str, typer.Option("--dtype", help="bfloat16, float16 or float32; auto follows the config.")]
KvDtype = Annotated[str, typer.Option("--kv-dtype", help="fp8 (e4m3) or fp8_e5m2; auto is what vLLM would pick.")]
PageSize = Annotated[
    int, typer.Option("--page-size", min=1, help="Tokens in a page of the cache. Under vLLM it is always 16.")
]
ServerName = Annotated[
    str | None, typer.Option("--server", help="vllm, or library for any other program that calls Surefoot.")
]
BatchInvariant = Annotated[bool, typer.Option("--batch-invariant", help="The server uses batch invariance.")]
MaxRequests = Annotated[int, typer.Option("--max-requests", min=1, help="The most requests in a step.")]
MaxTokens = Annotated[int, typer.Option("--max-tokens", min=1, help="The most new tokens in a step.")]
MaxContext = Annotated[int, typer.Option("--max-context", min=1, help="The most keys in a request.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

_FLOATS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "half": "float16"}
_FP8 = {"fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def parse_dtype(option: str, text: str, names: dict[str, str] = _FLOATS) -> "torch.dtype | None":
    """None for "auto"."""
    import torch

    name = names.get(text.lower(), text.lower())
    if name not in ("auto", *names.values()):
        raise InputError(f"{option} is {text!r}; it must be one of auto, {', '.join(dict.fromkeys(names.values()))}.")
    return None if name == "auto" else getattr(torch, name)


def parse_server(text: str) -> "Server":
    from surefoot.deploy.servers import Server

    try:
        return Server(text.lower())
    except ValueError:
        raise InputError(f"--server is {text!r}; it must be {' or '.join(each.value for each in Server)}.") from None


def model_from(
    name: str,
    tp: int,
    dtype: str,
    kv_dtype: str,
    page_size: int,
    batch_invariant: bool = False,
    servers: "Sequence[Server]" = (),
) -> "Model":
    """With no ``servers`` named it is for all of them, so that a bundle suits whichever loads it."""
    from surefoot.deploy.model import read_model
    from surefoot.deploy.servers import Server

    model = read_model(
        name,
        tp=tp,
        dtype=parse_dtype("--dtype", dtype),
        kv_dtype=parse_dtype("--kv-dtype", kv_dtype, _FP8 | _FLOATS),
        page_size=page_size,
        batch_invariant=batch_invariant,
        servers=servers or list(Server),
    )
    for note in model.notes:
        log(f"warning: {name}: {note}")
    return model


def refuse_without_model(tp: int, dtype: str, kv_dtype: str, page_size: int, batch_invariant: bool) -> None:
    if (tp, dtype, kv_dtype, page_size, batch_invariant) != (1, "auto", "auto", 16, False):
        raise InputError(
            "--tp, --dtype, --kv-dtype, --page-size and --batch-invariant need a MODEL to apply to. "
            "Name one, or drop them."
        )


def parse_folder(name: str, text: str) -> Path:
    if not text.strip():
        raise InputError(f"{name} is empty; it must name a folder.")
    return Path(os.path.expanduser(text))


def parse_target(text: str) -> "Gpu":
    from surefoot.devices import ARCHITECTURES, GPUS, named

    if (gpu := named(text)) is None:
        raise InputError(
            f"--target is {text!r}; it must be one of {', '.join(GPUS)}, "
            f"or an architecture: {', '.join(ARCHITECTURES)}."
        )
    return gpu


def bundle_target(gpu: "Gpu") -> "Gpu":
    from surefoot.devices import target_of

    if (target := target_of(gpu)) is None:
        raise InputError(f"No bundle can be built for {gpu.name} ({gpu.arch}); it must compile into its cache.")
    return target


def local_gpu() -> "Gpu | None":
    import torch

    from surefoot.devices import find_gpu

    return find_gpu("cuda") if torch.cuda.is_available() else None
