"""The types and limits of config keys, and the conversion of values to those types."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from toolkit.utils import UserError, file_io, find_key

from . import lengths
from .yaml_text import Plain, infer


def to_bool(value: object) -> bool:
    text = str(value).lower()
    if text in ("true", "yes", "on", "1"):
        return True
    if text in ("false", "no", "off", "0"):
        return False
    raise ValueError("true or false")


def to_int(value: object) -> int:
    with suppress(ArithmeticError):
        number = Decimal(str(value))
        if number % 1 == 0:  # This raises for a huge number, which `int` would be slow to convert.
            return int(number)
    raise ValueError("a whole number")


def to_float(value: object) -> float:
    with suppress(ValueError):
        number = float(str(value).lower().replace(".inf", "inf"))
        if not math.isnan(number):
            return number
    raise ValueError("a number")


def to_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("text (put it in quotes)")
    return str(value)


def to_path(value: object) -> str:
    """Make a path absolute, so that a saved config works from any folder. URLs are unchanged."""
    text = to_text(value)
    return text if not text or file_io.is_url(text) else os.path.abspath(os.path.expanduser(text))


def to_factors(value: object) -> dict[str, float]:
    if not isinstance(value, Mapping) or any(to_float(item) < 0 for item in value.values()):
        raise ValueError("patterns with factors of at least 0, as {'backbone.*': 0.1}")
    return {str(pattern): to_float(factor) for pattern, factor in value.items()}


def untyped(value: object) -> Any:
    """Convert a value of no declared type: infer unquoted scalars, and turn lists into tuples."""
    if isinstance(value, Plain):
        return infer(value)
    if isinstance(value, Mapping):
        return {str(key): untyped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(untyped, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is not None and type(value) not in (bool, int, float, str):
        raise ValueError("text, a number, true, false, null, or a list or mapping of those")
    return value


CONVERTERS: dict[object, Callable[[object], Any]] = {
    bool: to_bool,
    int: to_int,
    float: to_float,
    str: to_text,
    "path": to_path,
    "length": lengths.normalize,
    "length or time": lambda value: lengths.normalize(value, wall_time=True),
    "factors": to_factors,
    "any": untyped,
    "component": lambda value: value,  # The key's section makes the nodes.
}
"""By kind of key, a function that converts a value, or raises a ValueError of what it expects."""


@dataclass
class Key:
    """The declaration of one config key. `CfgNode.define` documents the fields."""

    kind: Any
    doc: str = ""
    many: bool = False
    auto: bool = False
    choices: Sequence[object] = ()
    minimum: float | None = None
    maximum: float | None = None
    may_change: bool = False
    situational: bool = False
    clears: str = ""
    registry: str = ""
    default: object = None

    def convert(self, value: object, name: str) -> Any:
        """Convert `value` to this key's type, or raise a UserError that shows the key's `name`."""
        if self.kind != "any" and is_missing(value):
            if self.many:
                raise UserError(f"{name} has no value; write [] for an empty list.")
            cure = '; write "" for none' if self.kind in (str, "path") else ""
            raise UserError(f"{name} has no value{cure}.")
        if not self.many:
            return self._convert_one(value, name)
        if isinstance(value, str) and self.kind in (int, float):
            value = value.split(",")
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self._convert_one(item, name) for item in items)

    def _convert_one(self, value: object, name: str) -> Any:
        if self.auto and str(value).lower() == "auto":
            return "auto"
        try:
            result = CONVERTERS[self.kind](value)
            if self.choices:
                return choose(result, {str(choice): choice for choice in self.choices})
            if self.minimum is not None and not self.minimum <= result < math.inf:
                raise ValueError(f"a finite number of at least {self.minimum}")
            if self.maximum is not None and result > self.maximum:
                raise ValueError(f"at most {self.maximum}")
            return result
        except ValueError as error:
            expected = f"{error}, or auto" if self.auto else error
            raise UserError(f"{name} is {shorten(value)}; expected {expected}.") from None


def choose(value: object, options: Mapping[str, object]) -> object:
    """Return the option that `value` names, or raise a ValueError that lists the names."""
    name = find_key(options, str(value))
    if name is None:
        raise ValueError(f"one of {', '.join(options)}")
    return options[name]


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, Plain) and infer(value) is None)


def shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
