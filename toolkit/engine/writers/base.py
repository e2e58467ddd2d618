"""The writer interface."""

from collections.abc import Mapping

from torch import Tensor

from ..loop import TrainingLoop

Metrics = Mapping[str, float]


class Writer:
    """The base class of writers, which receive a run's metrics and pictures on rank 0.

    Override the methods that you need, and return the writer from `DefaultTrainer.build_writers`.
    The trainer calls `open` first, the `write_*` methods and `flush` during training,
    `write_results` if the run completes, and `close` at the end.

    In the `write_*` methods, `name` is the name under which a value was logged, and `step` is the
    step at which it was logged, counted from 0.

    An error in a writer is logged, and training goes on. The writer is switched off if `open`
    fails, or after five errors. Only an essential writer's error ends the run.

    Attributes:
        essential: whether an error in this writer ends the run. It is True for the writer of
            `metrics.json`, because a resume depends on that file.
        failures: the number of errors so far.
    """

    essential = False
    failures = 0

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        """Prepare to write. It is called at every start, including a resume.

        Args:
            trainer: the trainer, for its `cfg`, `output_dir` and `timeline`.
            first_step: the first step that this start will write, counted from 0. Discard whatever
                an earlier start wrote for this step or later ones, because they will be repeated.
        """

    def write_row(self, row: Metrics) -> None:
        """Write one row of metrics, as it appears in `metrics.json`.

        Args:
            row: `iteration` and `epoch`, both counted from 0, the means of the values logged since
                the last row, the learning rates and the timings. The row of `TEST.EVAL_FIRST` has
                `iteration` -1, and only validation metrics.
        """

    def write_epoch(self, epochs_done: int, means: Metrics) -> None:
        """Write the summary of an epoch.

        Args:
            epochs_done: the number of epochs so far, including this one. It is 0 for the validation
                of `TEST.EVAL_FIRST`.
            means: the means over the epoch, and the metrics of its last validation.
        """

    def write_image(self, name: str, images: Tensor, step: int) -> None:
        """Write an image (C×H×W) or a batch (N×C×H×W), in uint8 or in floats from 0 to 1."""

    def write_video(self, name: str, frames: Tensor, step: int) -> None:
        """Write a video, given as frames (F×C×H×W) in uint8 or in floats from 0 to 1."""

    def write_histogram(self, name: str, values: Tensor, step: int) -> None:
        """Write a histogram of a tensor of any shape, whose values may not all be finite."""

    def write_text(self, name: str, text: str, step: int) -> None:
        """Write a text, to be shown as it is."""

    def write_results(self, metrics: Metrics) -> None:
        """Write the final results, whose names have the form `<dataset>/<metric>`."""

    def flush(self) -> None:
        """Write out anything that is buffered. It is called before each checkpoint."""

    def close(self) -> None:
        """Release files and connections. It is also called if the run is stopped or fails."""
