"""Evaluating a task, in a run or from a checkpoint, and showing the results."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tabulate import tabulate

from toolkit.data import BatchPlan, holds_out, index_of
from toolkit.data.run_data import HELD_OUT
from toolkit.modeling import evaluation_mode
from toolkit.modeling.cpu_kernels.inference import fast_inference
from toolkit.modeling.modes import scratch_buffers
from toolkit.tasks import Task
from toolkit.tasks.task import BATCH_FAILURE, BUILD_FAILURE, Results
from toolkit.utils import UserError, comm, events, seeding, signals
from toolkit.utils.device import explaining_out_of_memory

from .ema import Ema
from .parallel.placement import Placement

logger = logging.getLogger(__name__)

# These errors mean a mistake in the code, which more samples would not fix.
_MISFITS = (TypeError, AttributeError, NameError, NotImplementedError)


class Scorer:
    """Evaluates a placed task without affecting its training. Every rank must make the same calls.

    Attributes:
        ema: the model's moving average, which is scored in place of its live weights, or None.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.task = placement, placement.task
        self.ema: Ema | None = None

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Inside the block, the model holds its averaged weights, if it has any."""
        with contextlib.ExitStack() as undo:
            if self.ema:
                self.ema.swap()
                undo.callback(self.ema.swap)
            yield

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Use eval mode, no gradients, the run's precision, and the same seed every time."""
        runtime = self.placement.runtime
        seed = seeding.derive_seed(runtime.plan.seed, "evaluation rank", runtime.plan.rank)
        with (
            self.averaged(),
            self.placement.whole(),
            evaluation_mode(self.task, seed),
            runtime.autocast(),
            fast_inference(self.task, runtime.cfg),
            explaining_out_of_memory("Lower TEST.IMS_PER_BATCH."),
        ):
            yield

    def score(self, datasets: Mapping[str, Any], output_dir: Path | None = None) -> Results:
        """Evaluate, and return rank 0's results on every rank. Reports go to `output_dir`."""
        with self.evaluating():
            results = self.task.evaluate(datasets, self.placement.runtime.plan, output_dir) or {}
        return comm.broadcast(_plain(results))

    def with_overlap(self, results: Results, datasets: Mapping[str, Any]) -> Results:
        """Add to final results how much of each dataset was trained on, and the rest's metrics."""
        limit = self.placement.runtime.plan.max_test_samples
        return self.task.splits.with_overlap(results, datasets, self.score, limit)

    def rehearse(self, datasets: Mapping[str, Any]) -> Results:
        """Score one batch of each dataset, so that a mistake shows before training starts.

        This does not affect the run. The results are empty if a metric fails in a way that more
        samples or better weights might fix.
        """
        with (
            self.evaluating(),
            scratch_buffers(self.task),
            events.muted(),
            signals.interruptions(False),
            comm.alone(),
        ):
            try:
                return _plain(self.task.evaluate(datasets, self._one_batch(), None) or {})
            except Exception as error:
                notes = "".join(getattr(error, "__notes__", ()))
                if BATCH_FAILURE in notes or BUILD_FAILURE in notes or isinstance(error, _MISFITS):
                    raise
                logger.info("One batch was not enough for a trial evaluation: %r", error)
                return {}

    def log_pictures(self, datasets: Mapping[str, Any]) -> None:
        """Log the images in the first batch of each dataset, as `inputs/NAME`."""
        with seeding.isolated_rng(0), signals.interruptions(False), comm.alone():
            for name, dataset in datasets.items():
                try:
                    batch = next(iter(self.task.build_eval_loader(dataset, self._one_batch())))
                    images = self.task.input_images(batch)
                except Exception as error:
                    # `input_images` is only required to accept training batches.
                    logger.info("The inputs of %s cannot be shown: %r", name, error)
                    continue
                if images is not None:
                    events.log(f"inputs/{name}", images[:64], "image")

    def _one_batch(self) -> BatchPlan:
        plan = self.placement.runtime.plan
        size = plan.test_batch_size
        return dataclasses.replace(plan, rank=0, world_size=1, max_test_samples=size, num_workers=0)


def _plain(results: Any) -> Results:
    return {
        str(name): {metric: _number(metric, value) for metric, value in metrics.items()}
        for name, metrics in results.items()
    }


def build_eval_datasets(
    task: Task, split: str, build: Callable[[str], Any] | None = None
) -> dict[str, Any]:
    """Build the datasets of `split`. Those of `"VAL"` include what the config holds out."""
    held_out = task.splits.held_out if split == "VAL" else None
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(task.cfg.SEED, split)):
        datasets: dict[str, Any] = (build or task.build_eval_datasets)(split)
        if held_out is not None:
            datasets = datasets | {HELD_OUT: task.checked(held_out, f"DATASETS.VAL: {HELD_OUT}")}
    if held_out is not None and len(datasets) > 1 and task.splits.is_new:
        raise UserError(
            f"The run has validation data already, so {holds_out(task.cfg)} is not needed. Set it "
            "to 0. A task need not read that key, because the trainer splits the data."
        )
    for name, dataset in datasets.items():
        if index_of(dataset).size == 0:
            raise UserError(f"DATASETS.{split}: {name} has no samples.")
    return datasets


def _number(metric: str, value: Any) -> Any:
    """Return a metric as a Python number. Text, such as the name of a method, is left as it is."""
    if type(value) in (int, str):
        return value
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The metric {metric} must be one number, not {value!r:.60}.") from None


def flat_metrics(results: Results) -> dict[str, float]:
    return {
        f"{name}/{metric}": value
        for name, metrics in results.items()
        for metric, value in metrics.items()
        if not isinstance(value, str)
    }


def format_number(value: float | str) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if 1e-2 <= abs(value) < 1e4 or value == 0 else f"{value:.3e}"
    return str(value)


def results_table(results: Results) -> str:
    """Format a table with a row per dataset, or a row per metric if that would be too wide."""
    metrics = list(dict.fromkeys(metric for values in results.values() for metric in values))
    rows = [["dataset", *metrics]]
    for name, values in results.items():
        rows.append([name, *(format_number(values.get(metric, "")) for metric in metrics)])
    if sum(len(metric) + 4 for metric in metrics) > 60:
        rows = [list(column) for column in zip(*rows, strict=True)]
    return tabulate(rows[1:], headers=rows[0], disable_numparse=True)
