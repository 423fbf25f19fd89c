"""Reading files that may hold anything, and writing those of a store, which may be shared between hosts."""

import json
import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

MAX_BYTES = 32 << 20
MAX_DEPTH = 64  # of JSON's lists and objects
_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_PAUSES = (0.01, 0.1)  # seconds before each further try


class LimitError(ValueError):
    """The message completes "the file is ..."."""


def read(path: Path, max_bytes: int = MAX_BYTES) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for a writer
        raise LimitError("not a regular file")
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise LimitError(f"larger than {max_bytes >> 20} MiB")
    return content


def parse_json(content: str | bytes, **options: Any) -> Any:
    """The result is shallow enough to be printed, compared or written again, all of which recurse."""
    try:
        value = json.loads(content, **options)
    except RecursionError:
        raise LimitError(_TOO_DEEP) from None
    except ValueError as error:
        if type(error) is not ValueError:  # only Python's limit on digits has no class of its own
            raise
        raise LimitError("spoilt by an integer with thousands of digits") from None
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        members = (member for each in level for member in (each.values() if isinstance(each, dict) else each))
        level = [member for member in members if isinstance(member, (dict, list))]
    if level:
        raise LimitError(_TOO_DEEP)
    return value


def read_json(path: Path) -> Any:
    """Raises only OSError and ValueError."""
    return parse_json(read(path))


def write_json(path: Path, value: object) -> None:
    """Equal values give equal bytes."""
    write(path, json.dumps(value, indent=1, sort_keys=True).encode() + b"\n")


def write(path: Path, content: bytes) -> None:
    """Atomically. On NFS a rename fails now and then, sometimes after it has happened, so it is all done again."""
    for pause in _PAUSES:
        try:
            return _write_once(path, content)
        except OSError:
            time.sleep(pause)
    return _write_once(path, content)


def lock(path: Path, **options: Any) -> AbstractContextManager[object]:
    from filelock import FileLock  # only for writers: importing some releases writes in the temporary folder

    return FileLock(path, **options)


@contextmanager
def locked_if_possible(path: Path, seconds: float = -1) -> Iterator[None]:
    """For work that is only repeated where the file system has no locks, or another holds one past ``seconds``."""
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            held.enter_context(lock(path, timeout=seconds))
        yield


def drafts(folder: Path) -> Iterator[Path]:
    """What killed writers left behind."""
    return folder.glob(".surefoot-*.tmp")


def reason(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or str(error)[:200]


def _write_once(path: Path, content: bytes) -> None:
    draft = path.with_name(f".surefoot-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
