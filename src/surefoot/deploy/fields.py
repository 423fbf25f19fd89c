"""Typed access to a config's fields. A config is anyone's JSON, so no value is used before it is checked."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from surefoot.deploy.errors import CannotTellError
from surefoot.errors import InputError

_LONGEST_QUOTE = 80
_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxstring = 2, _LONGEST_QUOTE


def quote(value: object) -> str:
    """A value for a message: short, and with its control characters spelt out."""
    text = _REPR.repr(value)
    return text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."


@dataclass(frozen=True)
class Fields:
    """One JSON object. An absent field has its default, and a null one is None whatever its default."""

    values: Mapping[str, object]
    prefix: str = ""  # where the object lies in the file, such as "text_config."
    defaults: Mapping[str, object] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # a field's other name

    def get(self, name: str) -> object:
        return self.values.get(self._key(name), self.defaults.get(name))

    def first_given(self, names: Sequence[str]) -> str:
        """Of a setting's names in different families, the first that is not absent or null, or else the first."""
        return next((name for name in names if self.get(name) is not None), names[0])

    def integer(self, name: str, least: int, most: int) -> int:
        number = _whole(self.get(name))
        if number is None or not least <= number <= most:
            raise self.wrong(name, f"an integer from {least:,} to {most:,}")
        return number

    def optional_integer(self, name: str, least: int, most: int) -> int | None:
        return None if self.get(name) is None else self.integer(name, least, most)

    def optional_number(self, name: str, least: float, most: float) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, (int, float)) or not least <= value <= most:
            raise self.wrong(name, f"a number from {least:g} to {most:g}, or null")
        return float(value)

    def switch(self, name: str) -> bool:
        """Null is off."""
        value = self.get(name)
        if value is not None and not isinstance(value, bool):
            raise self.wrong(name, "true or false")
        return bool(value)

    def text(self, name: str) -> str:
        value = self.get(name)
        if not isinstance(value, str):
            raise self.wrong(name, "a string")
        return value

    def indices(self, name: str, count: int) -> set[int]:
        values = self.get(name)
        if not isinstance(values, list) or any(_whole(value) not in range(count) for value in values):
            raise self.wrong(name, f"a list of integers from 0 to {count - 1:,}")
        return set(map(int, values))

    def choices(self, name: str, allowed: Collection[str], longest: int) -> list[str]:
        values = self.get(name)
        if not isinstance(values, list) or not 1 <= len(values) <= longest:
            raise self.wrong(name, f"a list of 1 to {longest:,} strings")
        for index, value in enumerate(values):
            if not isinstance(value, str):
                raise InputError(f"{self.label(name)}[{index}] is {quote(value)}; it must be a string.")
            if value not in allowed:
                raise CannotTellError(
                    f"{self.label(name)}[{index}] is {quote(value)}, and in this family Surefoot knows only "
                    f"{' and '.join(map(repr, allowed))}."
                )
        return values

    def section(self, name: str) -> "Fields | None":
        values = self.get(name)
        if values is None:
            return None
        if not isinstance(values, dict):
            raise self.wrong(name, "a JSON object")
        return Fields(values, f"{self.label(name)}.")

    def label(self, name: str) -> str:
        return self.prefix + self._key(name)

    def describe(self, name: str) -> str:
        """The start of a message: the field as the file spells it, and what it holds."""
        value = self.get(name)
        if self._key(name) in self.values:
            return f"{self.label(name)} is {'null' if value is None else quote(value)}"
        return f"{self.label(name)} is {'missing' if value is None else f'{quote(value)} by default'}"

    def wrong(self, name: str, needed: str) -> InputError:
        return InputError(f"{self.describe(name)}; it must be {needed}. Correct the config.")

    def _key(self, name: str) -> str:
        alias = self.aliases.get(name, name)
        if name in self.values:
            if alias != name and self.values.get(alias, self.values[name]) != self.values[name]:
                raise InputError(f"{self.prefix}{name} and {alias} are one setting, and they differ. Remove one.")
            return name
        if alias in self.values:
            return alias
        # Otherwise the default would silently stand in for a field that was typed in another style.
        for right in (name, alias):
            if (key := self._keys_by_letters.get(_letters(right))) is not None:
                raise InputError(f"the field {quote(self.prefix + key)} must be spelt {right!r}. Rename it.")
        return name

    @cached_property
    def _keys_by_letters(self) -> dict[str, str]:
        """Transformers saves private attributes, such as ``_sliding_window_pattern``, and ignores them on loading."""
        return {_letters(key): key for key in self.values if not key.startswith("_")}


def _whole(value: object) -> int | None:
    """Spreadsheets and some JSON writers save 4096 as 4096.0."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def _letters(key: str) -> str:
    return re.sub(r"[\W_]+", "", key).lower()
