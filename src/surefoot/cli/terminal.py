"""Writing text that came from a user or a model, so that it stays text, to streams that may be full or closed."""

import errno
import json
import os
import sys
from contextlib import suppress
from typing import TextIO

from surefoot.errors import SurefootError, printable


def write(text: str) -> None:
    try:
        _put(text, sys.stdout)
    except BrokenPipeError:  # the reader has had enough, and Typer exits quietly
        raise
    except OSError as error:
        raise SurefootError(f"The output cannot be written: {error.strerror}.") from None


def write_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def log(line: str) -> None:
    """The work goes on if nobody can be told of it."""
    with suppress(OSError):
        _put(line + "\n", sys.stderr)


def drop_unwritten() -> None:
    """Otherwise Python tries again as it exits, and reports the failure in its own words."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def _put(text: str, stream: TextIO | None) -> None:
    """Control characters, and those that the stream cannot encode, are spelt out."""
    if stream is None:
        raise OSError(errno.EBADF, "it is closed")
    encoding = stream.encoding or "utf-8"
    stream.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
