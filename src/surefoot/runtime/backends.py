"""How every operator holds its backends, chooses one, and says why the others lost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from surefoot.devices import Gpu
from surefoot.errors import InputError, SettingsError, printable, warn
from surefoot.runtime.variant import Variant
from surefoot.settings import Setting

Spec = TypeVar("Spec")


class Fit(NamedTuple):
    """How a backend suits a spec on a GPU. With neither field set, "auto" may take it."""

    unsupported_reason: str | None = None
    drawback: str | None = None  # "auto" takes it only as a last resort, with a warning


class Backend(Generic[Spec]):
    """One implementation of an operator. The class answers for any GPU, present or not; an instance serves calls."""

    name: ClassVar[str]

    @classmethod
    def fit(cls, spec: Spec, gpu: Gpu) -> Fit:
        return Fit()

    @classmethod
    def variants(cls, spec: Spec, gpu: Gpu) -> Sequence[Variant]:
        """Every kernel that it can launch for a spec that it supports, when nothing is tuned."""
        return ()


class Measured(NamedTuple):
    """The backend or tile that tuning found fastest."""

    winner: str
    evidence: str


class Choice(NamedTuple):
    name: str
    losers: dict[str, str]  # each other backend, with the reason it was passed over
    is_measured: bool = False
    is_named: bool = False  # by the caller or the setting

    def explain(self, details: Iterable[str]) -> str:
        lost = (f"not {name}: {reason}" for name, reason in self.losers.items())
        return printable("\n".join([f"backend: {self.name}", *(f"  {line}" for line in details), *lost]))


Kind = TypeVar("Kind", bound=Backend[Any])


class Backends(Generic[Kind]):
    """An operator's backends, fastest first, and the setting, if any, that says which "auto" stands for."""

    def __init__(self, *classes: type[Kind], setting: Setting[str] | None = None) -> None:
        self._by_name, self.setting = {each.name: each for each in classes}, setting

    def __getitem__(self, name: str) -> type[Kind]:
        return self._by_name[name]

    def __iter__(self) -> Iterator[type[Kind]]:
        return iter(self._by_name.values())

    def fits(self, spec: object, gpu: Gpu) -> dict[str, Fit]:
        return {name: each.fit(spec, gpu) for name, each in self._by_name.items()}

    def supporting(self, spec: object, gpu: Gpu) -> list[type[Kind]]:
        return [each for each in self if not each.fit(spec, gpu).unsupported_reason]

    def named_by_setting(self) -> str:
        return self.setting.get() if self.setting else "auto"

    def default_for(self, spec: object, gpu: Gpu) -> str:
        """The setting's if it can serve, else the fastest that can."""
        able = [each.name for each in self.supporting(spec, gpu)]
        return named if (named := self.named_by_setting()) in able else able[0]

    def choose(self, asked: str, fits: Mapping[str, Fit], measured: Measured | None = None) -> Choice:
        """The one asked for, else the setting's, else the one that tuning found fastest, else the first that suits."""
        if asked == "auto":
            name = self.named_by_setting()
        elif isinstance(asked, str) and asked in fits:
            name = asked
        else:
            raise InputError(f"backend is {asked!r}; it must be one of auto, {', '.join(fits)}.")
        if name == "auto":
            return _fastest(fits, measured)
        request = f"{self.setting.name}={name}" if self.setting and asked == "auto" else f"backend={name!r}"
        if reason := fits[name].unsupported_reason:
            error = SettingsError if asked == "auto" else InputError
            raise error(f"{request} cannot serve this: {reason}. Use 'auto' to get a backend that can.")
        return Choice(name, _losers(fits, name, f"{request} was asked for"), is_named=True)


def why_only_fallbacks(fits: Mapping[str, Fit]) -> str | None:
    """None if some backend suits. Otherwise what stops the most general of those that cannot serve."""
    if Fit() in fits.values():
        return None
    reasons = [fit.unsupported_reason for fit in fits.values() if fit.unsupported_reason]
    return reasons[-1] if reasons else "every backend has a drawback"


def _fastest(fits: Mapping[str, Fit], measured: Measured | None) -> Choice:
    if measured and not fits[measured.winner].unsupported_reason:
        reason = f"{measured.winner} was timed faster or level: {measured.evidence}"
        return Choice(measured.winner, _losers(fits, measured.winner, reason), is_measured=True)
    for name, fit in fits.items():
        if not any(fit):
            losers = {other: why or drawback or f"{name} is faster" for other, (why, drawback) in fits.items()}
            del losers[name]
            return Choice(name, losers)
    for name, fit in fits.items():
        if not fit.unsupported_reason:
            warn(f"Surefoot falls back to the {name} backend, although {fit.drawback}: {why_only_fallbacks(fits)}.")
            return Choice(name, _losers(fits, name, f"{name} is faster"))
    raise InputError(f"No backend can serve this: {why_only_fallbacks(fits)}.")


def _losers(fits: Mapping[str, Fit], winner: str, otherwise: str) -> dict[str, str]:
    return {name: fit.unsupported_reason or otherwise for name, fit in fits.items() if name != winner}
