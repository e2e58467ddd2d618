"""The writer interface."""

from collections.abc import Mapping

import torch

from toolkit.engine.protocol import Trainer


class Writer:
    """Receives a run's metrics, on rank 0. Its errors are logged and never end the run."""

    essential = False  # True for the one writer whose file a resume depends on
    failures = 0

    def open(self, trainer: Trainer, first_step: int) -> None:
        """Called at each start. Anything written earlier for `first_step` or later is void."""

    def write_row(self, row: Mapping[str, float]) -> None:
        """A row of `metrics.json`."""

    def write_epoch(self, epochs_done: int, means: Mapping[str, float]) -> None:
        """The means over an epoch, and its last validation."""

    def write_image(self, name: str, images: torch.Tensor, step: int) -> None: ...

    def write_video(self, name: str, frames: torch.Tensor, step: int) -> None: ...

    def write_histogram(self, name: str, values: torch.Tensor, step: int) -> None: ...

    def write_text(self, name: str, text: str, step: int) -> None: ...

    def write_results(self, metrics: Mapping[str, float]) -> None:
        """The final results, as `<dataset>/<metric>`."""

    def flush(self) -> None:
        """Called before each checkpoint."""

    def close(self) -> None: ...
