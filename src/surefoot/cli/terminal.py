"""Writing text that came from a user or a model, so that it stays text."""

import re
import sys
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # all but tab and newline; bidi


def write(text: str, stream: TextIO | None = None) -> None:
    """Control characters, and those that the stream cannot encode, are spelt out."""
    stream = stream or sys.stdout
    shown = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    stream.write(shown.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def log(line: str) -> None:
    write(line + "\n", sys.stderr)
