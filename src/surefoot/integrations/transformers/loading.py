"""Loads a language model that runs on Surefoot, and its tokenizer. No code from the model's folder is run."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from surefoot.deploy.config_file import MAX_BYTES, first_line, local_path, not_loaded
from surefoot.errors import InputError, SurefootError
from surefoot.integrations.transformers import NAME, register
from surefoot.integrations.transformers.layers import swap_layers
from surefoot.integrations.transformers.memory import is_out_of_memory
from surefoot.runtime import files

_JSON_FILES = "config.json", "tokenizer_config.json", "tokenizer.json"


class LanguageModel(NamedTuple):
    model: Any
    tokenizer: Any


def load(
    name: str, device: torch.device, dtype: torch.dtype | None = None, *, batch_invariant: bool = False
) -> LanguageModel:
    """``name`` is a Hugging Face id, a folder or its config.json. By default a GPU keeps the model's dtype."""
    register(batch_invariant=batch_invariant)
    try:
        loaded = _read(name, device, dtype)
        if device.type == "cuda":
            swap_layers(loaded.model, batch_invariant=batch_invariant)
    except Exception as error:
        if is_out_of_memory(error):
            raise SurefootError(f"Memory ran out while loading {name!r}. Use a smaller model or dtype.") from error
        raise
    return loaded


def _read(name: str, device: torch.device, dtype: torch.dtype | None) -> LanguageModel:
    path = local_path(name)
    source = name if path is None else str(path.parent if path.is_file() else path)
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder model, and only decoder-only ones are supported")
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            attn_implementation=NAME,
            dtype=dtype or (torch.float32 if device.type == "cpu" else "auto"),
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"its files lack {len(missing)} of a language model's weights, such as {missing[0]}")
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        return LanguageModel(model.to(device).eval(), tokenizer)
    except Exception as error:  # Transformers, the hub and the weight readers share no error type
        if is_out_of_memory(error):
            raise
        if isinstance(error, KeyError) and error.args == (NAME,):
            raise not_served(name) from None
        raise not_loaded(name, first_line(error) + "".join(_marked_files(Path(source)))) from error


def _marked_files(folder: Path) -> Iterator[str]:
    """Transformers reads these itself, and calls such a file invalid without saying why."""
    for name in _JSON_FILES:
        with suppress(OSError, files.LimitError):
            if files.read(folder / name, MAX_BYTES).startswith(codecs.BOM_UTF8):
                yield f" {name} starts with a byte-order mark, which Transformers cannot read; save it as plain UTF-8."


def not_served(name: str) -> InputError:
    return InputError(
        f"The model {name!r} does not use Transformers' attention interface, so Surefoot cannot serve it."
    )
