"""What a hook or a writer may ask of the trainer that calls it."""

import contextlib
from pathlib import Path
from typing import Any, Protocol

import torch

from toolkit.config import CfgNode, Timeline
from toolkit.data import BatchPlan, Chunk
from toolkit.tasks import Task
from toolkit.utils.events import Kind


class Trainer(Protocol):
    """`DefaultTrainer` and `TrainingLoop` are both such trainers.

    Attributes:
        chunks: this rank's chunks of the current step. A hook may replace them in `before_step`.
        batch: the chunk being worked on: the first in `before_step`, and after the update the last.
            Without accumulation, a hook may replace it in `before_step`.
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
        """The task's main module, never wrapped."""

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """By name. A task with one calls it `model`."""

    @property
    def plan(self) -> BatchPlan: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def iter(self) -> int:
        """The current step, from 0."""

    @property
    def epoch(self) -> int:
        """The current step's epoch, from 0."""

    @property
    def steps_done(self) -> int:
        """The steps completed, including those before a resume."""

    @property
    def max_iter(self) -> int: ...

    @property
    def is_last_step(self) -> bool: ...

    @property
    def phase(self) -> str:
        """The name of the phase that is running, or that ran last."""

    @property
    def stepped_phases(self) -> list[str]:
        """The phases that have updated their weights in the current step."""

    def log(self, name: str, value: Any, kind: Kind = "scalar") -> None:
        """Report a value to every writer, as `toolkit.utils.events.log` does."""

    def stop_early(self) -> None:
        """Make the current step the run's last. Every rank must call it at the same step."""

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        """Use the model as validation does, without affecting training. All ranks must enter.

        Inside, the task is in eval mode, without gradients, with the averaged weights if EMA is
        on, and with random numbers that start from the same seed each time.
        """
