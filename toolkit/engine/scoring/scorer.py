"""Evaluating a task, in a run or from a checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit.engine.distributed.placement import Placement
from toolkit.modeling import evaluation_mode
from toolkit.tasks import Task
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm, seeding
from toolkit.utils.device import explaining_out_of_memory


class Scorer:
    """Evaluates a placed task without affecting its training. Every rank must make the same calls.

    Attributes:
        averaging: gives a context in which the model holds its averaged weights, if it has any.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.task = placement, placement.task
        self.averaging: Callable[[], contextlib.AbstractContextManager[Any]] = (
            contextlib.nullcontext
        )

    @contextlib.contextmanager
    def evaluating(self, averaged: bool = True) -> Iterator[None]:
        """Eval mode, no gradients, the run's precision, and the same random numbers every time."""
        runtime = self.placement.runtime
        seed = seeding.derive_seed(runtime.plan.seed, "evaluation rank", runtime.plan.rank)
        with (
            self.averaging() if averaged else contextlib.nullcontext(),
            self.placement.whole(),
            evaluation_mode(self.task, seed),
            runtime.autocast(),
            explaining_out_of_memory("Lower TEST.IMS_PER_BATCH."),
        ):
            yield

    def score(
        self,
        datasets: Mapping[str, Any],
        output_dir: Path | None = None,
        max_samples: int | None = None,
        averaged: bool = True,
    ) -> Results:
        """Rank 0's results as plain numbers, on every rank. Reports go to `output_dir`."""
        plan = self.placement.runtime.plan
        plan = dataclasses.replace(plan, max_test_samples=max_samples or plan.max_test_samples)
        with self.evaluating(averaged):
            results = self.task.evaluate(datasets, plan, output_dir) or {}
        plain = {
            str(name): {metric: _number(metric, value) for metric, value in metrics.items()}
            for name, metrics in results.items()
        }
        return comm.broadcast(plain)


def build_eval_datasets(task: Task, split: str) -> dict[str, Any]:
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(task.cfg.SEED, split)):
        datasets = task.build_eval_datasets(split)
        for name, dataset in datasets.items():
            if hasattr(dataset, "__len__") and len(dataset) == 0:
                raise UserError(f"DATASETS.{split}: {name} has no samples.")
    return datasets


def _number(metric: str, value: Any) -> Any:
    """A Python number, or text such as the name of what produced the other metrics."""
    if type(value) in (int, str):
        return value
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The metric {metric} must be one number, not {value!r:.60}.") from None
