"""Evaluating a task, in a run or from a checkpoint."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tabulate import tabulate

from toolkit.modeling import modes
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding

from .runtime import Runtime, explaining_out_of_memory


@contextlib.contextmanager
def evaluation_mode(task: Task, runtime: Runtime) -> Iterator[None]:
    """Eval mode, no gradients, the run's precision, and the same random numbers every time."""
    seed = seeding.derive_seed(runtime.plan.seed, "evaluation rank", runtime.plan.rank)
    with (
        modes.evaluation_mode(task, seed),
        runtime.autocast(),
        explaining_out_of_memory("Lower TEST.IMS_PER_BATCH."),
    ):
        yield


def build_eval_datasets(task: Task, split: str) -> dict[str, Any]:
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(task.cfg.SEED, split)):
        datasets = task.build_eval_datasets(split)
        for name, dataset in datasets.items():
            if hasattr(dataset, "__len__") and len(dataset) == 0:
                raise UserError(f"DATASETS.{split}: {name} has no samples.")
    return datasets


def score(
    task: Task, datasets: Mapping[str, Any], runtime: Runtime, output_dir: Path | None
) -> Results:
    """Rank 0's results as plain numbers, on every rank. Call it inside `evaluation_mode`."""
    results = task.evaluate(datasets, runtime.plan, output_dir) or {}
    plain = {
        str(name): {metric: _number(metric, value) for metric, value in metrics.items()}
        for name, metrics in results.items()
    }
    return comm.broadcast(plain)


def _number(metric: str, value: Any) -> Any:
    """A Python number, or text such as the name of what produced the other metrics."""
    if type(value) in (int, str):
        return value
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The metric {metric} must be one number, not {value!r:.60}.") from None


def format_number(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-2 <= abs(value) < 1e4 or value == 0 else f"{value:.3e}"
    return str(value)


def results_table(results: Results) -> str:
    """Datasets as rows, unless there are too many metrics to fit beside each other."""
    metrics = list(dict.fromkeys(metric for values in results.values() for metric in values))
    rows = [["dataset", *metrics]] + [
        [name, *(format_number(values.get(metric, "")) for metric in metrics)]
        for name, values in results.items()
    ]
    if sum(len(metric) + 4 for metric in metrics) > 60:
        rows = [list(column) for column in zip(*rows, strict=True)]
    return tabulate(rows[1:], headers=rows[0], disable_numparse=True)
