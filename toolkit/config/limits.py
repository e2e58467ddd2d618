"""Annotations that limit a component's numeric argument. `build_component` enforces them."""

import math
import sys
from typing import Annotated, NamedTuple


class Limits(NamedTuple):
    """The range of an argument, as in `Annotated[int, Limits(0, 9, "a digit")]`.

    Attributes:
        lowest: The least value that is accepted.
        highest: The greatest value that is accepted.
        expected: What a refusal says that it expects.
    """

    lowest: float
    highest: float
    expected: str


Count = Annotated[int, Limits(1, math.inf, "a whole number of at least 1")]
"""The annotation for an argument that takes a whole number of at least 1."""

Positive = Annotated[float, Limits(math.ulp(0), sys.float_info.max, "a number above 0")]
"""The annotation for an argument that takes a finite number above 0."""

NonNegative = Annotated[float, Limits(0, sys.float_info.max, "a number of at least 0")]
"""The annotation for an argument that takes a finite number of at least 0."""

Share = Annotated[float, Limits(0, 1, "a number from 0 to 1")]
"""The annotation for an argument that takes a number from 0 to 1."""
