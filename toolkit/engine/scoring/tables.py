"""Results as text, and as the flat names of a row of metrics."""

from typing import Any

from tabulate import tabulate

from toolkit.tasks.task import Results


def flat_metrics(results: Results) -> dict[str, float]:
    return {
        f"{name}/{metric}": value
        for name, metrics in results.items()
        for metric, value in metrics.items()
        if not isinstance(value, str)
    }


def format_number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-2 <= abs(value) < 1e4 or value == 0 else f"{value:.3e}"
    return str(value)


def results_table(results: Results) -> str:
    """Format a table with a row per dataset, or a row per metric if that would be too wide."""
    metrics = list(dict.fromkeys(metric for values in results.values() for metric in values))
    rows = [["dataset", *metrics]] + [
        [name, *(format_number(values.get(metric, "")) for metric in metrics)]
        for name, values in results.items()
    ]
    if sum(len(metric) + 4 for metric in metrics) > 60:
        rows = [list(column) for column in zip(*rows, strict=True)]
    return tabulate(rows[1:], headers=rows[0], disable_numparse=True)
