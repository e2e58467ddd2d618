"""Grouping runs by the keys that differ, and averaging their metrics over seeds and folds."""

import collections
import dataclasses
import fnmatch
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from toolkit.utils import UserError, did_you_mean

from .names import short_keys, show
from .runs import Run
from .space import REPEATS

_STATES = ("finished", "running", "stopped", "failed", "pending")


@dataclasses.dataclass(frozen=True)
class Score:
    """A metric's mean and sample standard deviation over `count` runs. One run has no deviation."""

    mean: float
    deviation: float | None
    count: int

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Score":
        """Summarize `values`. The mean is NaN if any is not finite, which JSON stores as None."""
        finite = [value for value in values if value is not None and math.isfinite(value)]
        if len(finite) < len(values):
            return cls(math.nan, None, len(values))
        mean, count = statistics.fmean(finite), len(finite)
        squares = math.fsum((value - mean) ** 2 for value in finite)
        return cls(mean, math.sqrt(squares / (count - 1)) if count > 1 else None, count)


@dataclasses.dataclass
class Group:
    """The runs of one row, and their values of the keys that differ."""

    values: tuple[Any, ...]
    runs: list[Run]

    @property
    def seeds(self) -> int:
        """The number of finished runs. Only those contribute to the scores."""
        return sum(run.state == "finished" for run in self.runs)

    @property
    def status(self) -> str:
        counts = collections.Counter(run.state for run in self.runs)
        if len(counts) == 1:
            return self.runs[0].state
        return ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])

    def repeats(self) -> list[list[Run]]:
        """Return the finished runs by seed and fold. Runs that share both are not independent."""
        found = collections.defaultdict(list)
        for run in self.runs:
            if run.state == "finished":
                found[tuple(run.config.get(key, 0) for key in REPEATS)].append(run)
        return list(found.values())

    def score(self, metric: str) -> Score | str | None:
        """Return the metric's score, or its values if they are text, or None if no run has it."""
        repeats = [
            [run.results[metric] for run in runs if metric in run.results]
            for runs in self.repeats()
        ]
        values = [value for each in repeats for value in each]
        if not all(isinstance(value, int | float | None) for value in values):
            return ", ".join(sorted(set(map(str, values))))
        return Score.of([Score.of(each).mean for each in repeats if each]) if values else None


@dataclasses.dataclass
class Table:
    keys: list[str]
    metrics: list[str]
    groups: list[Group]

    @property
    def key_titles(self) -> list[str]:
        return list(short_keys(self.keys).values())

    def sort(self, metric: str, ascending: bool) -> None:
        """Sort the rows by a metric. Rows that have no number for it go last."""

        def rank(group: Group) -> float:
            score = group.score(metric)
            if not isinstance(score, Score) or math.isnan(score.mean):
                return math.inf
            return score.mean if ascending else -score.mean

        self.groups.sort(key=rank)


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
    known = list(dict.fromkeys(key for run in runs for key in run.config))
    ignored = {"OUTPUT_DIR"} if each else {"OUTPUT_DIR", *REPEATS}
    for name in ignore:
        below = {key for key in known if f"{key}.".lower().startswith(f"{name}.".lower())}
        if not below:
            raise UserError(f"--ignore: no run has the key {name}. {did_you_mean(name, known, 0)}")
        ignored |= below
    keys = [key for key in known if key not in ignored and _differs(runs, key)]
    groups: dict[Any, Group] = {}
    for run in runs:
        values = tuple(run.config.get(key, "") for key in keys)
        identity = tuple(_spelling(run, key) for key in keys)
        if each:
            values, identity = (*values, str(run.folder)), (str(run.folder),)
        groups.setdefault(identity, Group(values, [])).runs.append(run)
    rows = sorted(groups.values(), key=lambda group: [_order(value) for value in group.values])
    chosen = select_metrics(metrics, result_names(runs)) if metrics else _main_metrics(runs)
    return Table([*keys, "run"] if each else keys, chosen, rows)


def _spelling(run: Run, key: str) -> str | None:
    if key not in run.config:
        return None
    text = show(run.config[key])
    is_name = key.endswith(".NAME") and not text.startswith("/")
    return text.lower() if is_name else text  # registries ignore case


def _differs(runs: Sequence[Run], key: str) -> bool:
    first = runs[0].config.get(key, ...)
    # Spelling a value is slow, so do it only where the values themselves differ.
    others = (run for run in runs if run.config.get(key, ...) != first)
    return any(_spelling(run, key) != _spelling(runs[0], key) for run in others)


def _order(value: Any) -> tuple[int, Any]:
    if isinstance(value, list):
        return 2, [_order(item) for item in value]
    return (0, value) if isinstance(value, int | float) else (1, show(value).lower())


def result_names(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.results))


def matches(name: str, pattern: str) -> bool:
    name, wanted = name.lower(), pattern.lower()
    return name == wanted or any(fnmatch.fnmatchcase(name, p) for p in (wanted, f"*/{wanted}"))


def select_metrics(patterns: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return the known metrics that match any of the patterns.

    A pattern is `DATASET/METRIC`, or just `METRIC` to match on every dataset. It may contain `*`.
    """
    chosen = []
    for pattern in patterns:
        wanted = pattern.lower()
        found = [name for name in known if name.lower() == wanted] or [
            name for name in known if matches(name, pattern)
        ]
        if known and not found:
            names = known if "/" in pattern else [name.rpartition("/")[2] for name in known]
            raise UserError(f"No run has the metric {pattern}. {did_you_mean(pattern, names, 30)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def _main_metrics(runs: Sequence[Run]) -> list[str]:
    """Choose each dataset's metric: `TEST.BEST_METRIC` if it has that, or else the first number."""
    chosen: dict[str, None] = {}
    for run in runs:
        best = str(run.config.get("TEST.BEST_METRIC", "")).rpartition("/")[2]
        main: dict[str, str] = {}
        for name, value in run.results.items():
            dataset, _, metric = name.rpartition("/")
            if not isinstance(value, str) and (dataset not in main or metric == best):
                main[dataset] = name
        chosen |= dict.fromkeys(main.values())
    return list(chosen)
