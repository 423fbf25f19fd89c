"""Reading and writing the files of a store, which may be shared between hosts."""

import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

MAX_BYTES = 32 << 20
_PAUSES = (0.01, 0.1)  # seconds before each further try


def read(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for a writer
        raise ValueError("not a regular file")
    if status.st_size > MAX_BYTES:
        raise ValueError(f"larger than {MAX_BYTES >> 20} MiB")
    return path.read_bytes()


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
