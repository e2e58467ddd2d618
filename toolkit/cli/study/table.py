"""Grouping runs by the keys that differ, and averaging their metrics over seeds and folds."""

import fnmatch
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from toolkit.runs import RunFolder
from toolkit.utils import Settings, UserError, did_you_mean

from .names import short_keys, show
from .runs import Run
from .space import REPEATS
from .verdicts import Difference

_STATES = ("finished", "running", "stopped", "pruned", "failed", "pending")


@dataclass
class Group:
    """The runs of one row.

    Attributes:
        config: Their values of the keys that differ between rows.
        differences: By metric, how the row differs from the table's baseline.
    """

    config: Settings
    runs: list[Run]
    differences: dict[str, Difference] = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = Counter(run.state for run in self.runs)
        self.seeds = counts["finished"]  # Only those runs contribute to the scores.
        self.status = self.runs[0].state
        if len(counts) > 1:
            self.status = ", ".join(f"{counts[each]} {each}" for each in _STATES if counts[each])
        # The finished runs by seed and fold. Runs that share both are not independent.
        self.repeats = defaultdict(list)
        for run in self.runs:
            if run.state == "finished":
                self.repeats[tuple(run.config.get(key, 0) for key in REPEATS)].append(run)

    @property
    def label(self) -> str:
        pairs = zip(short_keys(self.config).values(), map(show, self.config.values()), strict=True)
        return ", ".join(f"{title} {value}" for title, value in pairs if value) or "all runs"

    def numbers(self, metric: str) -> dict[tuple[int, ...], float]:
        """Return the metric by seed and fold. It is NaN where it is not finite."""
        found = {}
        for repeat, runs in self.repeats.items():
            values = [run.results.get(metric, "") for run in runs]
            if values := [value for value in values if not isinstance(value, str)]:
                found[repeat] = math.nan if None in values else statistics.fmean(values)
        return found

    def score(self, metric: str) -> dict[str, Any]:
        """Return the metric's `mean` and sample standard deviation `std` over `n` repeats.

        A metric without numbers has only a `mean`, which lists its texts, or is None.
        """
        values = self.numbers(metric).values()
        if not values:
            texts = {run.results.get(metric, "") for run in self.runs} - {""}
            return {"mean": ", ".join(sorted(texts)) or None}
        mean = statistics.fmean(values)
        count = len(values)
        spread = statistics.stdev(values) if count > 1 and math.isfinite(mean) else None
        return {"mean": mean, "std": spread, "n": count}


@dataclass
class Table:
    keys: list[str]
    metrics: list[str]
    groups: list[Group]
    runs: Sequence[Run]
    baseline: Group | None = None

    def lower_is_better(self, metric: str) -> bool | None:
        """Return the metric's direction, or None unless the runs that know it agree."""
        known = {run.lower_is_better(metric) for run in self.runs if metric in run.results} - {None}
        return known.pop() if len(known) == 1 else None

    def ranked(self, metric: str, ascending: bool) -> list[Group]:
        """Return the rows in the order of a metric. Rows that have no number for it go last."""

        def rank(group: Group) -> float:
            mean = statistics.fmean(group.numbers(metric).values() or [math.nan])
            if math.isnan(mean):
                return math.inf
            return mean if ascending else -mean

        return sorted(self.groups, key=rank)

    def best(self) -> dict[str, Any] | None:
        """Return the `checkpoint` of the best row's best run, and the `metric` that chose it.

        That is the metric that chose the runs' own weights. `validated` says whether it is one of
        validation data. The result is None if no run can be named.
        """
        scored = [run for run in self.runs if run.main_results]
        if not scored:
            return None
        first = max(scored, key=Run.validates)
        metric = first.config.get("TEST.BEST_METRIC", "")
        metric = metric if metric in first.results else first.main_results[0]
        lower = self.lower_is_better(metric)
        if lower is None:
            return None
        runs = [r for r in self.ranked(metric, lower)[0].runs if r.results.get(metric) is not None]
        runs.sort(key=lambda run: run.results[metric], reverse=not lower)
        path = runs and RunFolder(runs[0].folder).weights()
        if not (path and path.exists()):
            return None
        return {"checkpoint": str(path), "metric": metric, "validated": first.validates()}


def build_table(
    runs: Sequence[Run], metrics: Sequence[str] = (), ignore: Sequence[str] = (), each: bool = False
) -> Table:
    """Make one row for each set of runs that differ only in seed, fold, folder and ignored keys.

    Args:
        runs: The runs to tabulate.
        metrics: Patterns for `select_metrics`. Without any, each dataset's main metric is shown.
        ignore: Keys or sections whose differences do not separate runs.
        each: Make one row for each run instead.
    """
    known = union(run.config for run in runs)
    ignored = {"OUTPUT_DIR", "run"} if each else {"OUTPUT_DIR", "run", *REPEATS}
    for name in ignore:
        below = {key for key in known if f"{key}.".lower().startswith(f"{name}.".lower())}
        if not below:
            raise UserError(f"--ignore: no run has the key {name}. {did_you_mean(name, known, 0)}")
        ignored |= below
    keys = [key for key in known if key not in ignored and _differs(runs, key)]
    if each:
        keys.append("run")
    # Plugins are shown only if nothing else tells some runs apart. Mostly they just supply a part.
    others = [key for key in keys if key != "PLUGINS"]
    if len(_grouped(runs, others)) == len(_grouped(runs, keys)):
        keys = others
    rows = sorted(_grouped(runs, keys), key=lambda group: _order([*group.config.values()]))
    chosen = select_metrics(metrics, result_names(runs)) or union(run.main_results for run in runs)
    return Table(keys, chosen, rows, runs)


def union(groups: Iterable[Iterable[str]]) -> list[str]:
    """Return the distinct names, in the order in which they first occur."""
    return list(dict.fromkeys(chain(*groups)))


def _grouped(runs: Sequence[Run], keys: Sequence[str]) -> list[Group]:
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(_spelling(run, key) for key in keys)].append(run)
    return [Group({k: same[0].config.get(k, "") for k in keys}, same) for same in groups.values()]


def _spelling(run: Run, key: str) -> str:
    text = show(run.config.get(key, ...))
    is_name = key.endswith(".NAME") and not text.startswith("/")
    return text.lower() if is_name else text  # Registries ignore case.


def _differs(runs: Sequence[Run], key: str) -> bool:
    first = runs[0].config.get(key, ...)
    # Spelling a value is slow, so do it only where the values themselves differ.
    others = (run for run in runs if run.config.get(key, ...) != first)
    return any(_spelling(run, key) != _spelling(runs[0], key) for run in others)


def _order(value: object) -> tuple[int, Any]:
    if isinstance(value, list):
        return 2, list(map(_order, value))
    return (0, value) if isinstance(value, int | float) else (1, show(value).lower())


def result_names(runs: Iterable[Run]) -> list[str]:
    return union(run.results for run in runs)


def matches(name: str, pattern: str) -> bool:
    name = name.lower()
    wanted = pattern.lower()
    return name == wanted or fnmatch.fnmatchcase(f"/{name}", f"*/{wanted}")


def select_metrics(patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return the known metrics that match any of the patterns.

    A pattern is `DATASET/METRIC`, or just `METRIC` to match on every dataset. It may contain `*`.
    """
    chosen = []
    for pattern in patterns:
        found = [name for name in known if matches(name, pattern)]
        if known and not found:
            names = known if "/" in pattern else [name.rpartition("/")[2] for name in known]
            raise UserError(f"No run has the metric {pattern}. {did_you_mean(pattern, names, 30)}")
        chosen.append([name for name in found if name.lower() == pattern.lower()] or found)
    return union(chosen)
