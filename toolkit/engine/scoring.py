"""Evaluating a task, in a run or from a checkpoint, and showing the results."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from toolkit.data import BatchPlan, Datasets
from toolkit.modeling.cpu_kernels.inference import fast_inference
from toolkit.modeling.modes import evaluation_mode, scratch_buffers
from toolkit.tasks.task import BATCH_FAILURE, BUILD_FAILURE
from toolkit.utils import Metrics, Results, UserError, comm, events, logger, seeding, signals
from toolkit.utils.device import explaining_out_of_memory

from .ema import Ema
from .parallel.placement import Placement

# These errors mean a mistake in the code, which more samples would not fix.
_MISFITS = (TypeError, AttributeError, NameError, NotImplementedError)


class Scorer:
    """Evaluates a placed task without affecting its training. Every rank must make the same calls.

    Attributes:
        ema: the model's moving average, which is scored in place of its live weights, or None.
    """

    ema: Ema | None = None

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.task = placement.task
        self.plan = placement.runtime.plan

    def averaged(self) -> ExitStack:
        """Give the model its averaged weights, if it has any. Closing the result undoes that."""
        undo = ExitStack()
        if self.ema:
            self.ema.swap()
            undo.callback(self.ema.swap)
        return undo

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Use eval mode, no gradients, the run's precision, and the same seed every time."""
        runtime = self.placement.runtime
        seed = seeding.derive_seed(self.plan.seed, "evaluation rank", self.plan.rank)
        with (
            self.averaged(),
            self.placement.whole(),
            evaluation_mode(self.task, seed),
            runtime.autocast(),
            fast_inference(self.task, runtime.cfg),
            explaining_out_of_memory("Lower TEST.IMS_PER_BATCH."),
        ):
            yield

    def score(self, datasets: Datasets, output_dir: Path | None = None) -> Results:
        """Evaluate, and return rank 0's results on every rank. Reports go to `output_dir`."""
        with self.evaluating():
            results = self.task.evaluate(datasets, self.plan, output_dir) or {}
        return comm.broadcast(_plain(results))

    def with_overlap(self, results: Results, datasets: Datasets) -> Results:
        """Add to final results how much of each dataset was trained on, and the rest's metrics."""
        limit = self.plan.max_test_samples
        return self.task.splits.with_overlap(results, datasets, self.score, limit)

    def rehearse(self, datasets: Datasets) -> Results:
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

    def log_pictures(self, datasets: Datasets) -> None:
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
        size = self.plan.test_batch_size
        return replace(self.plan, rank=0, world_size=1, max_test_samples=size, num_workers=0)


def _plain(results: Results) -> Results:
    return {
        str(name): {metric: _number(metric, value) for metric, value in metrics.items()}
        for name, metrics in results.items()
    }


def _number(metric: str, value: Any) -> Any:
    """Return a metric as a Python number. Text, such as the name of a method, is left as it is."""
    if type(value) in (int, str):
        return value
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The metric {metric} must be one number, not {value!r:.60}.") from None


def flat_metrics(results: Results) -> Metrics:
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
    metrics = dict.fromkeys(metric for values in results.values() for metric in values)
    rows: list[Sequence[str]] = [["dataset", *metrics]]
    for name, values in results.items():
        rows.append([name, *(format_number(values.get(metric, "")) for metric in metrics)])
    if sum(len(metric) + 4 for metric in metrics) > 60:
        rows = list(zip(*rows, strict=True))
    return tabulate(rows, "firstrow", disable_numparse=True)
