"""Every environment variable that Surefoot reads. An empty value counts as unset."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Generic, TypeVar

from surefoot.errors import SettingsError, warn

T = TypeVar("T")

ATTENTION_BACKENDS = ("auto", "hopper", "triton", "torch")
SAMPLER_BACKENDS = ELEMENTWISE_BACKENDS = ("auto", "triton", "torch")
LINEAR_BACKENDS = EXPERTS_BACKENDS = ("auto", "hopper", "triton", "torch")

_SWITCHES = dict.fromkeys(("1", "on", "true", "yes"), True) | dict.fromkeys(("0", "off", "false", "no"), False)
_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d{1,20})?)\s*(?:(?P<prefix>[kmgt])(?P<suffix>ib?|b)?|b)?", re.ASCII)


@dataclass(frozen=True)
class Setting(Generic[T]):
    """One variable. ``parse`` raises ValueError with a description of what it expects."""

    name: str
    parse: Callable[[str], T]
    default: T
    fallback: str | None = None  # another library's variable, read when ours is unset

    def source(self) -> str | None:
        """The variable that gives the value, or None where the default applies."""
        for name in (self.name, self.fallback):
            if name and os.environ.get(name, "").strip():
                return name
        return None

    def get(self) -> T:
        name = self.source()
        if name is None:
            return self.default
        text = os.environ[name].strip()
        try:
            return self.parse(text)
        except ValueError as expected:
            raise SettingsError(f"{name} is {text[:200]!r}; set it to {expected}, or unset it.") from None

    def show(self) -> str:
        value = self.get()
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, tuple):
            return os.pathsep.join(map(str, value)) or "none"
        return "none" if value is None else str(value)


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError("one of 1/0, on/off, true/false, yes/no")
    return _SWITCHES[text.lower()]


def _switch_or_always(text: str) -> str:
    if text.lower() == "always":
        return "always"
    try:
        return "on" if _switch(text) else "off"
    except ValueError as expected:
        raise ValueError(f"always, or {expected}") from None


def _choice(names: tuple[str, ...]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return text.lower()

    return parse


def _size(text: str) -> int:
    """Bytes. M and MiB are powers of 1024; MB is a power of 1000."""
    match = _SIZE.fullmatch(text.lower())
    if match is None or ("." in match["number"] and not match["prefix"]):
        raise ValueError("a size such as 412090368, 384MiB or 1.5GiB")
    base = 1000 if match["suffix"] == "b" else 1024
    power = " kmgt".index(match["prefix"] or " ")
    return int(Fraction(match["number"]) * base**power)


def _path(text: str) -> Path:
    try:
        return Path(os.path.abspath(os.path.expanduser(text)))
    except OSError:
        raise ValueError("an absolute path, since the current folder is gone") from None


def _paths(text: str) -> tuple[Path, ...]:
    return tuple(_path(part.strip()) for part in text.split(os.pathsep) if part.strip())


#: The backend that ``backend="auto"`` stands for.
ATTENTION = Setting("SUREFOOT_ATTENTION", _choice(ATTENTION_BACKENDS), "auto")
SAMPLER = Setting("SUREFOOT_SAMPLER", _choice(SAMPLER_BACKENDS), "auto")
LINEAR = Setting("SUREFOOT_LINEAR", _choice(LINEAR_BACKENDS), "auto")
EXPERTS = Setting("SUREFOOT_EXPERTS", _choice(EXPERTS_BACKENDS), "auto")
ELEMENTWISE = Setting("SUREFOOT_ELEMENTWISE", _choice(ELEMENTWISE_BACKENDS), "auto")
#: A ceiling on each attention workspace. The plan splits less to fit under it.
WORKSPACE_BYTES: Setting[int | None] = Setting(
    "SUREFOOT_WORKSPACE_BYTES", _size, None, fallback="VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"
)
#: Folders of prebuilt kernels, searched before the cache. The fallback counts only if it holds such a folder.
BUNDLE: Setting[tuple[Path, ...]] = Setting("SUREFOOT_BUNDLE", _paths, (), fallback="FLASHINFER_CUBIN_DIR")
#: A file to which each spec that is served is added, for `surefoot bundle build --record`.
RECORD: Setting[Path | None] = Setting("SUREFOOT_RECORD", _path, None)
#: Off: a kernel that is in no bundle and not in the cache is an error.
COMPILE = Setting("SUREFOOT_COMPILE", _switch, True)
#: On: a server's objects, and kernels under `autotune`, are tuned where they have no stored result.
AUTOTUNE = Setting("SUREFOOT_AUTOTUNE", _switch, False)
#: The only folder that the library writes to.
CACHE_DIR = Setting("SUREFOOT_CACHE_DIR", _path, _path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "surefoot")
#: On: wait for the GPU and validate the values in device tensors.
CHECK = Setting("SUREFOOT_CHECK", _switch, False)
#: When our sampler draws vLLM's tokens. On: with our attention. Always: with any attention. Off: never.
VLLM_SAMPLER = Setting("SUREFOOT_VLLM_SAMPLER", _switch_or_always, "on")

ALL: tuple[Setting[Any], ...] = (
    ATTENTION,
    SAMPLER,
    LINEAR,
    ELEMENTWISE,
    EXPERTS,
    WORKSPACE_BYTES,
    BUNDLE,
    RECORD,
    COMPILE,
    AUTOTUNE,
    CACHE_DIR,
    CHECK,
    VLLM_SAMPLER,
)


@contextmanager
def set_aside(settings: Iterable[Setting[Any]]) -> Iterator[None]:
    """Their defaults apply meanwhile, in every thread. So this is for a command, not for a server."""
    names = [name for setting in settings for name in (setting.name, setting.fallback) if name and name in os.environ]
    values = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(values)


def validate() -> None:
    """Refuse any bad value, and warn of names that look like ours but are not. Called at start-up."""
    known = [setting.name for setting in ALL]
    for name in os.environ:
        if name.upper().startswith("SUREFOOT_") and name not in known:
            (nearest,) = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
            warn(f"{name!r} is not a Surefoot setting. Did you mean {nearest}?")
    for setting in ALL:
        setting.get()
