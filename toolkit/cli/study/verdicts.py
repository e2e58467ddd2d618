"""Whether paired runs can tell two rows apart: Student's t, corrected for the number of rows."""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

# The share of studies of equal configs that may name a winner. It is under the promised 5%, because
# scores are not exactly normal.
_FALSE_WINNERS = 0.04
# Two differences are too often nearly equal by chance.
_FEWEST_PAIRS = 3
_SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 30, 50, 100, 200, 500, 1000)
_POWER = statistics.NormalDist().inv_cdf(0.8)


class Difference(NamedTuple):
    """A row's mean difference from the baseline, with its 95% interval from `low` to `high`.

    `seeds_needed` would show a true difference of this size four times in five. It is None if there
    is a verdict already, or no estimate.
    """

    difference: float
    low: float
    high: float
    pairs: int
    verdict: str
    seeds_needed: int | None


def judge(
    differences: Sequence[float],
    comparisons: int,
    lower_is_better: bool | None,
    seeds: int,
    resolution: float = 0,
) -> Difference:
    """Judge one row's paired differences from the baseline.

    Args:
        comparisons: How many such judgements the study makes. They share the risk of an error.
        seeds: How many seeds the pairs come from. With folds, there are fewer seeds than pairs.
        resolution: The smallest step of a metric that counts samples. Such a metric can give equal
            differences by chance, so a verdict assumes at least this much noise.
    """
    pairs = len(differences)
    mean = statistics.fmean(differences) if differences else math.nan
    if pairs < 2 or not math.isfinite(mean):
        reason = "a score is not finite" if pairs > 1 else "needs 3 or more seeds in common"
        return Difference(mean, math.nan, math.nan, pairs, f"cannot tell apart: {reason}", None)
    spread = statistics.stdev(differences)
    noise = max(spread, resolution)
    level = 1 - _FALSE_WINNERS / comparisons

    def is_clear(count: int, margin: float) -> bool:
        bar = (t_bound(level, count - 1) + margin) * noise / math.sqrt(count)
        return count >= _FEWEST_PAIRS and abs(mean) > bar

    needed = None
    if not is_clear(pairs, 0):
        enough = (n for n in _SEED_COUNTS if n > seeds and is_clear(n * pairs // seeds, _POWER))
        needed = next(enough, None)
        verdict = "cannot tell apart" if needed else "cannot tell apart; over 1,000 seeds needed"
    elif lower_is_better is None:
        verdict = "higher" if mean > 0 else "lower"
    else:
        verdict = "better" if (mean < 0) == lower_is_better else "worse"
    reach = t_bound(0.95, pairs - 1) * spread / math.sqrt(pairs)
    return Difference(mean, mean - reach, mean + reach, pairs, verdict, needed)


@cache
def t_bound(level: float, freedom: int) -> float:
    """Return the t for which a share `level` of Student's distribution lies between -t and t."""
    import numpy as np

    # With t = sqrt(freedom) × tan(angle), the density of the angle is a power of its cosine.
    edges = np.linspace(0, math.pi / 2, 50_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(level * mass[-1], mass, edges[1:]))
