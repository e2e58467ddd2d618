"""The interface through which hooks and writers use the trainer that calls them."""

import contextlib
from pathlib import Path
from typing import Any, Protocol

import torch

from toolkit.config import CfgNode, Timeline
from toolkit.data import BatchPlan, Chunk
from toolkit.tasks import Task
from toolkit.utils.events import Kind


class Trainer(Protocol):
    """What a hook finds in `self.trainer`. `DefaultTrainer` and `TrainingLoop` both provide it.

    Attributes:
        cfg: the run's config.
        task: the task that is trained.
        hooks: all hooks of the run, in the order in which they are called.
        timeline: the run's length in steps, and the steps per epoch.
        output_dir: `OUTPUT_DIR`, as a path.
        train_dataset: the training dataset, or None if there is none.
        chunks: this rank's chunks of the current step. A hook may replace them in `before_step`.
        batch: the current chunk's batch: the first in `before_step`, and the last after the update.
            Without gradient accumulation, a hook may replace it in `before_step`.
    """

    cfg: CfgNode
    task: Task
    hooks: list[Any]
    timeline: Timeline
    output_dir: Path
    train_dataset: Any
    chunks: list[Chunk]
    batch: Any

    @property
    def model(self) -> torch.nn.Module:
        """The task's main module, never wrapped by DDP or `torch.compile`."""

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """The optimizers by name. The default optimizer is called `model`."""

    @property
    def plan(self) -> BatchPlan:
        """The batch sizes, and how each batch is divided among ranks and chunks."""

    @property
    def device(self) -> torch.device:
        """The device on which this rank trains."""

    @property
    def iter(self) -> int:
        """The current step, counted from 0."""

    @property
    def epoch(self) -> int:
        """The epoch of the current step, counted from 0."""

    @property
    def steps_done(self) -> int:
        """The number of completed steps, including those before a resume."""

    @property
    def max_iter(self) -> int:
        """The number of steps in the whole run, unless it stops early."""

    @property
    def is_last_step(self) -> bool:
        """Whether the run ends after the current step, as planned or by `stop_early`."""

    @property
    def phase(self) -> str:
        """The name of the phase that is running, or that ran last."""

    @property
    def stepped_phases(self) -> list[str]:
        """The names of the phases that have updated weights in the current step."""

    def log(self, name: str, value: Any, kind: Kind = "scalar") -> None:
        """Report a value to every writer. The arguments are those of `toolkit.utils.events.log`."""

    def stop_early(self) -> None:
        """Make the current step the run's last. Every rank must call this in the same step."""

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for using the model as validation does, without affecting training.

        Inside it, the task is in eval mode, gradients are off, the model has its averaged weights
        if EMA is on, and random numbers start from the same seed each time. All ranks must enter
        it.
        """
