"""The settings that a sweep tries: grids, tied values and random draws."""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from toolkit.config.keys import find_key, shorten, to_float, to_int
from toolkit.config.overrides import parse_value
from toolkit.utils import UserError, did_you_mean

MAX_TRIALS = 10_000

Setting = dict[str, Any]
"""Values by dotted config key."""

_DISTRIBUTIONS = ("uniform", "loguniform", "randint")
_CALL = re.compile(r"([A-Za-z_]+)\s*\((.*)\)")
_TOKEN = re.compile(r"""(?<![^\s,\[{(:])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)
_ATTEMPTS_PER_DRAW = 50

#: Runs that differ only in these keys are repeats of one experiment.
REPEATS = ("SEED", "DATASETS.FOLD")


@dataclasses.dataclass(frozen=True)
class Distribution:
    kind: str
    low: float
    high: float

    def quantile(self, share: float) -> float:
        """Return the value below which the fraction `share` of the distribution lies.

        A float is rounded to about a thousandth of the range, which keeps trials' names short.
        """
        low, high = self.low, self.high
        if self.kind == "randint":
            return int(low) + int(share * (high - low + 1))
        logarithmic = self.kind == "loguniform"
        value = low * (high / low) ** share if logarithmic else low + (high - low) * share
        digits = 3 + round(math.log10(max(abs(low), abs(high)) / (high - low)))
        return min(max(float(f"{value:.{digits}g}"), low), high)


Axis = list[Any] | Distribution


@dataclasses.dataclass
class Space:
    """The settings of a sweep: every case, combined with every grid point or `draws` random ones.

    A list of seeds or folds is never sampled from. Every setting is repeated with all its values.
    """

    grid: dict[str, Axis] = dataclasses.field(default_factory=dict)
    cases: list[Setting] = dataclasses.field(default_factory=list)
    draws: int = 0
    draw_seed: int = 0

    def settings(self) -> list[Setting]:
        cases = self.cases or [{}]
        for key in {key for case in cases for key in case if find_key(self.grid, key)}:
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
        points = [dict(zip(crossed, p, strict=True)) for p in itertools.product(*crossed.values())]
        draws = self._draw(drawn) if drawn else [{}]
        return [case | draw | point for case in cases for draw in draws for point in points]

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
    call = _CALL.fullmatch(text.strip())
    name = call[1].lower().replace("_", "") if call else ""
    if call and name in _DISTRIBUTIONS:
        return _distribution(name, call[2].split(","), key)
    if call and "," in call[2]:
        hint = did_you_mean(name, _DISTRIBUTIONS)
        raise UserError(f"{key}: there is no distribution {call[1]}. {hint}")
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    if len(parts) > 1 and not all(part.strip() for part in parts):
        raise UserError(f"{key} is {shorten(text)}, with an empty value. Write a,b with no spaces.")
    return [parse_value(part.strip(), key) for part in parts]


def _distribution(kind: str, bounds: Sequence[str], key: str) -> Distribution:
    convert = to_int if kind == "randint" else to_float
    least = 0 if kind == "loguniform" else -math.inf
    try:
        low, high = (convert(bound.strip()) for bound in bounds)
        if least < low < high < math.inf:
            return Distribution(kind, low, high)
    except ValueError:
        pass
    numbers = {"randint": "whole", "loguniform": "positive"}.get(kind, "finite")
    raise UserError(f"{key}: write {kind}(LOW, HIGH), with two {numbers} numbers and LOW < HIGH.")
