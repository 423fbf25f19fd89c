"""The prompts of `surefoot generate`: its arguments, and a file with one to a line."""

import json
import re
from pathlib import Path

from surefoot.errors import InputError

MAX_BYTES = 16 << 20  # of the file
MAX_CHARACTERS = 1 << 20  # of a prompt. A tokenizer takes about 200 bytes for each, before the context can be checked

_STDIN = 0


def gather_prompts(arguments: list[str], file: Path | None) -> list[str]:
    texts = arguments + (_read(file) if file else [])
    if not texts:
        raise InputError('There is no prompt. Give one, as in surefoot generate "Hello", or use --prompts FILE.')
    for number, text in enumerate(texts, 1):
        if not text:
            raise InputError(f"Prompt {number} is empty; give it some text.")
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"Prompt {number} has {len(text):,} characters; shorten it to {MAX_CHARACTERS:,}.")
        if re.search(r"[\ud800-\udfff]", text):
            raise InputError(f"Prompt {number} is not valid UTF-8; check the terminal's encoding.")
    return texts


def _read(path: Path) -> list[str]:
    """UTF-8, UTF-16 or UTF-32, from a file or a pipe. Blank lines and the spaces around a prompt are dropped."""
    try:
        with open(_STDIN, "rb", closefd=False) if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"--prompts: {path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"--prompts: {path} is larger than {MAX_BYTES >> 20} MiB. Split it.")

    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_lines(error.object[: error.start].decode(encoding, "replace")))
        name = error.encoding.upper()
        raise InputError(f"--prompts: line {line} of {path} is not {name}. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"--prompts: {path} holds NUL bytes, so it is not plain text. Save it as UTF-8.")

    # Files that were joined have a mark in the middle, and DOS ends one with Ctrl-Z.
    lines = (line.lstrip("\ufeff").strip() for line in _lines(text.removesuffix("\x1a")))
    prompts = [line for line in lines if line]
    if not prompts:
        raise InputError(f"--prompts: {path} holds no prompts. Put one on each line.")
    return prompts


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)
