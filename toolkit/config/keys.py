"""The types and limits of config keys, and the conversion of values to those types."""

import dataclasses
import math
import os
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from toolkit.utils import UserError
from toolkit.utils.file_io import is_url

from . import lengths
from .yaml_text import Plain, infer

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def to_bool(value: object) -> bool:
    if str(value).lower() not in _TRUE + _FALSE:
        raise ValueError("true or false")
    return str(value).lower() in _TRUE


def to_int(value: object) -> int:
    try:
        number = Decimal(str(value))
        if number.adjusted() < 30 and number == number.to_integral_value():
            return int(number)
    except (InvalidOperation, OverflowError):
        pass
    raise ValueError("a whole number")


def to_float(value: object) -> float:
    try:
        number = float(str(value).lower().replace(".inf", "inf"))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise ValueError("a number")
    return number


def to_text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise ValueError("text (put it in quotes)")
    return str(value)


def to_path(value: object) -> str:
    """Make a path absolute, so that a saved config works from any folder. URLs are unchanged."""
    text = to_text(value)
    return text if not text or is_url(text) else os.path.abspath(os.path.expanduser(text))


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
        return tuple(untyped(item) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is not None and type(value) not in (bool, int, float, str):
        raise ValueError("text, a number, true, false, null, or a list or mapping of those")
    return value


_CONVERTERS: dict[Any, Any] = {
    bool: to_bool,
    int: to_int,
    float: to_float,
    str: to_text,
    "path": to_path,
    "length": lengths.normalize,
    "length or time": lambda value: lengths.normalize(value, wall_time=True),
    "factors": to_factors,
    "any": untyped,
}


@dataclasses.dataclass(frozen=True)
class Key:
    """The declaration of one config key. `CfgNode.define` documents the fields."""

    kind: Any
    doc: str = ""
    many: bool = False
    auto: bool = False
    choices: tuple[Any, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    may_change: bool = False
    situational: bool = False
    clears: str = ""
    registry: str = ""

    @classmethod
    def like(cls, default: Any, kind: Any = None, **fields: Any) -> "Key":
        """Make a declaration that takes its type from `default`, unless `kind` is given."""
        many = isinstance(default, list | tuple)
        if kind is None:
            types = {type(item) for item in default} if many else {type(default)}
            types = {float} if types == {int, float} else types
            kind = types.pop() if len(types) == 1 and types <= _CONVERTERS.keys() else "any"
        if kind not in _CONVERTERS:
            raise TypeError(f"kind must be one of {list(_CONVERTERS)}, not {kind!r}")
        return cls(kind, many=many, **fields)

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
            return self._check_range(_CONVERTERS[self.kind](value))
        except ValueError as error:
            expected = f"{error}, or auto" if self.auto else error
            raise UserError(f"{name} is {shorten(value)}; expected {expected}.") from None

    def _check_range(self, value: Any) -> Any:
        if self.choices:
            for choice in self.choices:
                if str(choice).lower() == str(value).lower():
                    return choice
            raise ValueError(f"one of {', '.join(map(str, self.choices))}")
        if self.minimum is not None and not self.minimum <= value < math.inf:
            raise ValueError(f"a finite number of at least {self.minimum}")
        if self.maximum is not None and value > self.maximum:
            raise ValueError(f"at most {self.maximum}")
        return value


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, Plain) and infer(value) is None)


def shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
