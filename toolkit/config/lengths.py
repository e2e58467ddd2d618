"""Lengths with units: `500` iterations, `2ep` epochs, `10%` of the run, `15min` of wall time."""

import dataclasses
import math
import re
from fractions import Fraction

from toolkit.utils import UserError

Length = int | str
"""The type to give an argument that takes `500`, `2ep` or `10%`. `Timeline.steps` resolves it."""

_SECONDS = {"s": 1, "min": 60, "h": 3600}
_PATTERN = re.compile(r"((?:\d{1,15}\.?\d{0,15}|\.\d{1,15})(?:e\d{1,2})?) *(ep|%|s|min|h|)")


def _split(length: object) -> tuple[Fraction, str]:
    match = _PATTERN.fullmatch(str(length).strip().lower().replace("_", ""))
    if match is None or (not match[2] and Fraction(match[1]).denominator != 1):
        raise ValueError("iterations (500), epochs (2ep) or a share of the run (10%)")
    return Fraction(match[1]), match[2]


def normalize(length: object, wall_time: bool = False) -> Length:
    """The canonical spelling of a length. Raises ValueError with what was expected."""
    amount, unit = _split(length)
    if unit in _SECONDS and not wall_time:
        raise ValueError("iterations (500), epochs (2ep) or a share of the run (10%), not a time")
    return str(length).lower().replace(" ", "") if unit else int(amount)


def seconds(length: Length) -> float | None:
    """The length in seconds if it is a wall time, else None."""
    amount, unit = _split(length)
    return float(amount * _SECONDS[unit]) if unit in _SECONDS else None


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The size of a run, against which lengths are resolved.

    Attributes:
        max_iter: optimizer steps in the whole run.
        steps_per_epoch: None without a dataset of known length.
        warmup: steps of learning-rate warm-up, which count towards `max_iter`.
    """

    max_iter: int
    steps_per_epoch: int | None = None
    warmup: int = 0

    def steps(self, length: Length, key: str = "A length") -> int:
        """`length` in steps, rounded up. `key` names it in errors."""
        try:
            amount, unit = _split(normalize(length))
        except ValueError as error:
            raise UserError(f"{key} is {length!r}; expected {error}.") from None
        if unit == "ep" and self.steps_per_epoch is None:
            raise UserError(
                f"{key} is {length}, but this run has no epochs, since it has no dataset of "
                "known length. Give iterations (500) or a share of the run (10%)."
            )
        scale = {"": 1, "ep": self.steps_per_epoch, "%": Fraction(self.max_iter, 100)}[unit]
        return math.ceil(amount * (scale or 0))

    def period(self, length: Length, key: str = "A period") -> int:
        """Like `steps`, but in a run without epochs the usual default, `1ep`, means `10%`."""
        return self.steps("10%" if length == "1ep" and not self.steps_per_epoch else length, key)

    def progress(self, step: int) -> float:
        """How far `step` is through the part after warm-up, clamped to [0, 1]."""
        return min(max(step - self.warmup, 0) / max(self.max_iter - self.warmup, 1), 1.0)
