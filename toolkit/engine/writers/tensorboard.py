"""The two TensorBoard writers: by epoch in the run's folder, and by step in `running/`."""

import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from toolkit.config.section import changed_from_defaults, flatten
from toolkit.engine.loop import TrainingLoop
from toolkit.utils import credentials, pictures

from .base import Writer

_EVENTS = re.compile(r"events\.out\.tfevents\.(\d{10})(\..*)")
_COUNT = re.compile(r"iteration|.*/num_\w+")  # A dataset's size never changes.
_OF_TRAINING = re.compile(r"[^/]*|(loss|lr|grad_norm)/.*")
_ALWAYS_SHOWN = (
    "SEED",
    "MODEL.NAME",
    "SOLVER.OPTIMIZER.NAME",
    "SOLVER.BASE_LR",
    "SOLVER.IMS_PER_BATCH",
)


class TensorBoardWriter(Writer):
    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._trainer = trainer
        epochs_done = first_step // (trainer.timeline.steps_per_epoch or trainer.max_iter + 1)
        if first_step == trainer.steps_done > 0 and trainer.is_last_step:
            epochs_done = trainer.epoch + 1  # The last, partial epoch has been summarised too.
        self._by_step = _open(trainer.output_dir / "running", first_step)
        self._by_epoch = _open(trainer.output_dir, epochs_done + 1 if trainer.steps_done else 0)
        self._write_hyperparameters()

    def _write_hyperparameters(self) -> None:
        cfg = self._trainer.cfg
        everything = flatten(cfg)
        shown = {key: everything[key] for key in _ALWAYS_SHOWN} | flatten(
            changed_from_defaults(cfg)
        )
        shown.pop("OUTPUT_DIR", None)
        shown = credentials.hide_all(shown)
        scalars = {k: v if isinstance(v, int | float | str) else str(v) for k, v in shown.items()}
        # The experiment summary is left out, so that the HParams view shows the columns of all
        # runs.
        _, session_start, _ = hparams(scalars, {})
        self._by_epoch.file_writer.add_summary(session_start)

    def write_row(self, row: Mapping[str, float]) -> None:
        if row["iteration"] >= 0:
            _add_scalars(self._by_step, row, int(row["iteration"]))

    def write_epoch(self, epochs_done: int, means: Mapping[str, float]) -> None:
        _add_scalars(self._by_epoch, means, epochs_done)

    def write_image(self, name: str, images: torch.Tensor, step: int) -> None:
        self._by_step.add_image(name, pictures.grid(images), step)

    def write_video(self, name: str, frames: torch.Tensor, step: int) -> None:
        height, width = frames.shape[-2:]  # Encode the GIF here, because `add_video` needs moviepy.
        gif = Summary.Image(
            height=height,
            width=width,
            colorspace=3,
            encoded_image_string=pictures.gif_bytes(frames),
        )
        self._by_step.file_writer.add_summary(Summary(value=[{"tag": name, "image": gif}]), step)

    def write_histogram(self, name: str, values: torch.Tensor, step: int) -> None:
        finite = values.float()[values.isfinite()]
        if finite.numel():
            self._by_step.add_histogram(name, finite, step)

    def write_text(self, name: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown, in which only an indented block is shown as it is.
        self._by_step.add_text(name, "\n".join(f"    {line}" for line in text.splitlines()), step)

    def write_results(self, metrics: Mapping[str, float]) -> None:
        named = {f"result/{name}": value for name, value in metrics.items()}
        self.write_epoch(self._trainer.epoch + 1, named)

    def flush(self) -> None:
        self._by_step.flush()
        self._by_epoch.flush()

    def close(self) -> None:
        self._by_step.close()
        self._by_epoch.close()


def _add_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    """Write all values as one event, because TensorBoard opens its file for every event.

    TensorBoard groups tags by their first part. That is a dataset's name, `time` or `result`, and
    the values of the training steps get `train`.
    """
    scalars = []
    for name, value in values.items():
        if not _COUNT.fullmatch(name):
            tag = f"train/{name}" if _OF_TRAINING.fullmatch(name) else name
            scalars.append({"tag": tag, "simple_value": value})
    writer.file_writer.add_summary(Summary(value=scalars), step)


def _open(folder: Path, purge_step: int) -> Any:
    _make_room(folder)
    # One of TensorBoard's readers ignores a run's first purge marker, so a new run writes one too.
    return SummaryWriter(str(folder), purge_step=purge_step, max_queue=1000, flush_secs=10)


def _make_room(folder: Path) -> None:
    """Rename the existing event files, where needed, so that they sort before a new one.

    TensorBoard reads the files in the order of their names, which start with a time. An old file
    can have the current time after a quick restart, or a later time if another machine's clock is
    ahead.
    """
    matches = [_EVENTS.fullmatch(path.name) for path in sorted(folder.glob("events.out.*"))]
    limit, renames = int(time.time()), []
    for match in reversed([match for match in matches if match]):
        limit = min(limit - 1, int(match[1]))
        if limit != int(match[1]):
            renames.append((match[0], f"events.out.tfevents.{limit:010d}{match[2]}"))
    # Rename the oldest first, so that the order is right at every moment.
    for old, new in reversed(renames):
        (folder / old).rename(folder / new)
