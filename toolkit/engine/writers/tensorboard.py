"""The two TensorBoard writers: by epoch in the run's folder, and by step in `running/`."""

import os
import re
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from toolkit.config.section import changed_from_defaults, flatten
from toolkit.utils import credentials, pictures

from ..loop import TrainingLoop
from .base import Metrics, Writer

_COUNT = re.compile(r"iteration|.*/num_\w+")  # A dataset's size never changes.
_OF_TRAINING = re.compile(r"[^/]*|(loss|lr|grad_norm)/.*")
_ALWAYS_SHOWN = (
    "SEED",
    "MODEL.NAME",
    "SOLVER.OPTIMIZER.NAME",
    "SOLVER.BASE_LR",
    "SOLVER.IMS_PER_BATCH",
)
_HISTOGRAM_BINS = 256


class _EventFile:
    """A new file of events, which replace those of earlier files from `purge_step` on."""

    def __init__(self, folder: Path, purge_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names, which start with a time. An old
        # file can have the current time after a quick restart, or a later one from another clock.
        earlier = re.findall(r"tfevents\.(\d{10})", " ".join(os.listdir(folder)))
        seconds = max([int(time.time()), *map(int, earlier)]) + 1
        path = folder / f"events.out.tfevents.{seconds}.toolkit"
        self.records = RecordWriter(path.open("wb", buffering=0))
        self._write(Event(step=purge_step, file_version="brain.Event:2"))
        # One of TensorBoard's readers ignores a run's first purge marker, so a new run has one too.
        self._write(Event(step=purge_step, session_log={"status": SessionLog.START}))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self.records.write(event.SerializeToString())

    def add(self, values: Summary, step: int = 0) -> None:
        self._write(Event(step=step, summary=values))

    def add_scalars(self, values: Metrics, step: int) -> None:
        """Write all values as one event.

        TensorBoard groups tags by their first part. That is a dataset's name, `time` or `result`,
        and the values of the training steps get `train`.
        """
        scalars = Summary()
        for name, value in values.items():
            if not _COUNT.fullmatch(name):
                tag = f"train/{name}" if _OF_TRAINING.fullmatch(name) else name
                scalars.value.add(tag=tag, simple_value=value)
        self.add(scalars, step)


class TensorBoardWriter(Writer):
    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        self._trainer = trainer
        epochs_done = first_step // (trainer.timeline.steps_per_epoch or trainer.max_iter + 1)
        if first_step == trainer.steps_done > 0 and trainer.is_last_step:
            epochs_done = trainer.epoch + 1  # The last, partial epoch has been summarised too.
        self._by_step = _EventFile(trainer.output_dir / "running", first_step)
        self._by_epoch = _EventFile(
            trainer.output_dir, epochs_done + 1 if trainer.steps_done else 0
        )
        changed = flatten(changed_from_defaults(trainer.cfg))
        shown = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in credentials.hide_all(flatten(trainer.cfg)).items()
            if key in _ALWAYS_SHOWN or (key in changed and key != "OUTPUT_DIR")
        }
        # The experiment's summary is left out, so that the HParams view has all runs' columns.
        _, session_start, _ = summary.hparams(shown, {})
        self._by_epoch.add(session_start)

    def write_row(self, row: Metrics) -> None:
        if row["iteration"] >= 0:
            self._by_step.add_scalars(row, int(row["iteration"]))

    def write_epoch(self, epochs_done: int, means: Metrics) -> None:
        self._by_epoch.add_scalars(means, epochs_done)

    def write_image(self, name: str, images: Tensor, step: int) -> None:
        self._by_step.add(summary.image(name, pictures.grid(images), dataformats="CHW"), step)

    def write_video(self, name: str, frames: Tensor, step: int) -> None:
        height, width = frames.shape[-2:]  # torch would need moviepy to encode the GIF.
        data = pictures.gif_bytes(frames)
        gif = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=data)
        self._by_step.add(Summary(value=[{"tag": name, "image": gif}]), step)

    def write_histogram(self, name: str, values: Tensor, step: int) -> None:
        finite = values.float()[values.isfinite()]
        if finite.numel():
            self._by_step.add(summary.histogram(name, finite, _HISTOGRAM_BINS), step)

    def write_text(self, name: str, text: str, step: int) -> None:
        # TensorBoard renders Markdown, in which only an indented block is shown as it is.
        block = "\n".join(f"    {line}" for line in text.splitlines())
        self._by_step.add(summary.text(name, block), step)

    def write_results(self, metrics: Metrics) -> None:
        named = {f"result/{name}": value for name, value in metrics.items()}
        self.write_epoch(self._trainer.epoch + 1, named)

    def close(self) -> None:
        self._by_step.records.close()
        self._by_epoch.records.close()
