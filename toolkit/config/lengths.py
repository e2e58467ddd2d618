"""Lengths with units: `500` iterations, `2ep` epochs, `10%` of the run, `15min` of wall time."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from toolkit.utils import UserError

Length = int | str
"""The annotation for an argument that takes a length, such as `500`, `2ep` or `10%`.

`Timeline.steps` converts a length to a number of optimizer steps.
"""

_SECONDS = {"s": 1, "min": 60, "h": 3600}
_PATTERN = re.compile(r"((?:\d{1,15}\.?\d{0,15}|\.\d{1,15})(?:e\d{1,2})?) *(ep|%|s|min|h|)")


def _split(length: object) -> tuple[Fraction, str]:
    match = _PATTERN.fullmatch(str(length).strip().lower().replace("_", ""))
    if match is None or (not match[2] and Fraction(match[1]).denominator != 1):
        raise ValueError("iterations (500), epochs (2ep) or a share of the run (10%)")
    return Fraction(match[1]), match[2]


def normalize(length: object, wall_time: bool = False) -> Length:
    """Return a length in its standard spelling, or raise a ValueError that says what is valid."""
    amount, unit = _split(length)
    if unit in _SECONDS and not wall_time:
        raise ValueError("iterations (500), epochs (2ep) or a share of the run (10%), not a time")
    return str(length).lower().replace(" ", "") if unit else int(amount)


def seconds(length: Length) -> float | None:
    """Return the length in seconds if it is a wall time, and otherwise None."""
    amount, unit = _split(length)
    return float(amount * _SECONDS[unit]) if unit in _SECONDS else None


@dataclass(frozen=True)
class Timeline:
    """The size of a run, which is needed to convert epochs and percentages to steps.

    Attributes:
        max_iter: The number of optimizer steps in the whole run.
        steps_per_epoch: The number of steps in an epoch, or None if the run has no dataset of known
            length.
        warmup: The number of steps of learning-rate warm-up. They are part of `max_iter`.
    """

    max_iter: int
    steps_per_epoch: int | None = None
    warmup: int = 0

    def steps(self, length: Length, key: str = "A length") -> int:
        """Convert a length to a number of steps.

        Args:
            length: Steps (`500`), epochs (`2ep`) or a percentage of the run (`10%`).
            key: The name that errors use for the length.

        Returns:
            The number of steps, rounded up.

        Raises:
            UserError: If `length` has none of these forms, or is in epochs and the run has none.
        """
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
        """Convert a period to a number of steps.

        This is `steps`, except that in a run without epochs, the usual default `1ep` means `10%`.

        Args:
            length: Steps (`500`), epochs (`2ep`) or a percentage of the run (`10%`).
            key: The name that errors use for the period.

        Returns:
            The number of steps, rounded up.

        Raises:
            UserError: If `steps` would refuse the length.
        """
        return self.steps("10%" if length == "1ep" and not self.steps_per_epoch else length, key)

    def progress(self, step: int) -> float:
        """Return how far the run has come through its part after warm-up.

        Args:
            step: A step of the run, counted from 0.

        Returns:
            A fraction that is 0 until warm-up ends, and reaches 1 at `max_iter`.
        """
        return min(max(step - self.warmup, 0) / max(self.max_iter - self.warmup, 1), 1.0)
