"""Reads a file of prompts, one to a line."""

import codecs
import re
import sys
from pathlib import Path

from surefoot.errors import InputError

MAX_BYTES = 16 << 20

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompts(path: Path) -> list[str]:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Blank lines and the spaces around a prompt are dropped."""
    try:
        with open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"--prompts: {path} cannot be read: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"--prompts: {path} is larger than {MAX_BYTES >> 20} MiB. Split it.")

    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_lines(content[: error.start].decode(encoding, "replace")))
        raise InputError(f"--prompts: line {line} of {path} is not {encoding.upper()}. Save it as UTF-8.") from None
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
