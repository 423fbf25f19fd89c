"""Surefoot's errors and warnings. A message names the argument or setting, what was found, and what is needed.

It may quote a path or a file's contents, and end up on a terminal, so its control characters are spelt out.
"""

import re
import warnings

# Controls but tab and newline, those that reorder text, and lone surrogates, which no stream can encode.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class SurefootError(Exception):
    """The base of every error that Surefoot raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(SurefootError, ValueError):
    """An argument is wrong, or asks for something that cannot be served."""


class WorkspaceError(SurefootError):
    """A workspace, or the ceiling on its size, is too small or unusable."""


class BundleError(SurefootError):
    """A kernel cannot be found, built or loaded."""


class SettingsError(SurefootError):
    """An environment variable has a value that cannot be used."""


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def warn(message: str, stacklevel: int = 2) -> None:
    """``stacklevel`` counts from the caller, as if it had called `warnings.warn` itself."""
    warnings.warn(printable(message), stacklevel=stacklevel + 1)


def failure(error: Exception) -> str:
    """Another library's error, on one line. CUDA's messages begin with their point, and a compiler's end with it."""
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    text = " ".join(str(error).split())
    if len(text) > 300:
        text = f"{text[:100]} ... {text[-200:]}"
    return f"{type(error).__name__}: {text}".removesuffix(": ")
