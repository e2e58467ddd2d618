"""The settings that a sweep tries: grids, tied values and random draws."""

import math
import random
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Any, NamedTuple

from toolkit.config.keys import shorten, to_float, to_int
from toolkit.config.overrides import parse_value
from toolkit.utils import UserError, did_you_mean, find_key

MAX_TRIALS = 10_000

Setting = dict[str, Any]
"""Values by dotted config key."""

# Each distribution, with the kind of number that its bounds must be.
_DISTRIBUTIONS = {"uniform": "finite", "loguniform": "positive", "randint": "whole"}
_TOKEN = re.compile(r"""(?<![^\s,\[{(:])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
_ATTEMPTS_PER_DRAW = 50

#: Runs that differ only in these keys are repeats of one experiment.
REPEATS = ("SEED", "DATASETS.FOLD")


class Distribution(NamedTuple):
    kind: str
    low: float
    high: float

    def quantile(self, share: float) -> float:
        """Return the value below which the fraction `share` of the distribution lies.

        A float is rounded to about a thousandth of the range, which keeps trials' names short.
        """
        kind, low, high = self
        if kind == "randint":
            return low + int(share * (high - low + 1))
        value = low * (high / low) ** share if kind == "loguniform" else low + (high - low) * share
        digits = 3 + round(math.log10(max(abs(low), abs(high)) / (high - low)))
        return min(max(float(f"{value:.{digits}g}"), low), high)


Axis = list[Any] | Distribution


@dataclass
class Space:
    """The settings of a sweep: every case, combined with every grid point or `draws` random ones.

    A list of seeds or folds is never sampled from. Every setting is repeated with all its values.
    """

    grid: dict[str, Axis] = field(default_factory=dict)
    cases: list[Setting] = field(default_factory=list)
    draws: int = 0
    draw_seed: int = 0

    def settings(self) -> list[Setting]:
        cases = self.cases or [{}]
        for key in chain(*cases):
            if find_key(self.grid, key):
                raise UserError(f"{key} is set by CASES, and by GRID or an override too. Keep one.")
        crossed = {
            key: axis
            for key, axis in self.grid.items()
            if isinstance(axis, list) and (not self.draws or key.upper() in REPEATS)
        }
        drawn = {key: axis for key, axis in self.grid.items() if key not in crossed}
        if drawn and not self.draws:
            raise UserError(f"{next(iter(drawn))} is random. Say how many to try with --draws N.")
        if self.draws and not drawn:
            raise UserError("There is nothing to draw. Give a key a list or a distribution.")
        count = len(cases) * (self.draws or 1) * math.prod(map(len, crossed.values()))
        if count > MAX_TRIALS:
            raise UserError(
                f"The sweep has {count:,} trials, more than the limit of {MAX_TRIALS:,}. Give "
                "fewer values, or try a sample of them with --draws N."
            )
        points = [dict(zip(crossed, p, strict=True)) for p in product(*crossed.values())]
        parts = product(cases, self._draw(drawn) or [{}], points)
        return [case | draw | point for case, draw, point in parts]

    def _draw(self, axes: Mapping[str, Axis]) -> list[Setting]:
        """Return distinct random settings, or fewer than `draws` if no more can be found.

        Raising `draws` adds settings, and leaves the earlier ones unchanged.
        """
        found: dict[str, Setting] = {}
        for attempt in range(self.draws * _ATTEMPTS_PER_DRAW):
            draw = {}
            for key, axis in axes.items():
                share = random.Random(f"{self.draw_seed}/{attempt}/{key.upper()}").random()
                if isinstance(axis, list):
                    draw[key] = axis[int(share * len(axis))]
                else:
                    draw[key] = axis.quantile(share)
            found.setdefault(repr(draw), draw)
            if len(found) == self.draws:
                break
        return list(found.values())


def parse_axis(text: str, key: str) -> Axis:
    """Parse `a,b,c` or a distribution. A comma inside brackets or quotes is part of its value."""
    call = re.fullmatch(r"\s*([A-Za-z_]+)\s*\((.*)\)\s*", text)
    if call and ("," in text or call[1] in _DISTRIBUTIONS):
        return _distribution(key, *call.groups())
    parts = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if len(parts) > 1 and not all(part.strip() for part in parts):
        raise UserError(f"{key} is {shorten(text)}, with an empty value. Write a,b with no spaces.")
    return [parse_value(part.strip(), key) for part in parts]


def _distribution(key: str, name: str, bounds: str) -> Distribution:
    kind = name.lower().replace("_", "")
    if kind not in _DISTRIBUTIONS:
        hint = did_you_mean(kind, _DISTRIBUTIONS)
        raise UserError(f"{key}: there is no distribution {name}. {hint}")
    with suppress(ValueError):
        low, high = map(to_int if kind == "randint" else to_float, bounds.split(","))
        if (0 if kind == "loguniform" else -math.inf) < low < high < math.inf:
            return Distribution(kind, low, high)
    numbers = _DISTRIBUTIONS[kind]
    raise UserError(f"{key}: write {kind}(LOW, HIGH), with two {numbers} numbers and LOW < HIGH.")
