"""Weights & Biases."""

import html
import io
import secrets

from torch import Tensor

from toolkit.config.section import to_plain
from toolkit.utils import credentials, file_io, pictures, require

from ..loop import TrainingLoop
from .base import Metrics, Writer


class WandbWriter(Writer):
    """Logs to one W&B run per run folder, whose id is kept in `wandb/run_id`.

    W&B ignores steps that it already has, so steps that are repeated after a kill appear only once.
    W&B's own environment variables apply, such as `WANDB_ENTITY` and `WANDB_MODE=offline`.
    """

    def __init__(self) -> None:
        self._wandb = require("wandb", extra="wandb")

    def open(self, trainer: TrainingLoop, first_step: int) -> None:
        folder = trainer.output_dir
        settings = trainer.cfg.WANDB
        id_file = folder / "wandb/run_id"
        if not id_file.exists():
            file_io.write_text(id_file, secrets.token_hex(8))
        self._run = self._wandb.init(
            id=id_file.read_text().strip(),
            resume="allow",
            dir=folder,
            name=folder.name,
            project=settings.PROJECT or None,
            group=settings.GROUP or None,
            settings=self._wandb.Settings(console="off"),
        )
        self._run.config.update(credentials.hide_all(to_plain(trainer.cfg)), allow_val_change=True)

    def write_row(self, row: Metrics) -> None:
        self._run.log(dict(row), step=int(row["iteration"]) + 1)  # W&B has no step -1

    def write_image(self, name: str, images: Tensor, step: int) -> None:
        picture = pictures.grid(images).permute(1, 2, 0).numpy()
        self._run.log({name: self._wandb.Image(picture)}, step=step + 1)

    def write_video(self, name: str, frames: Tensor, step: int) -> None:
        video = self._wandb.Video(io.BytesIO(pictures.gif_bytes(frames)), format="gif")
        self._run.log({name: video}, step=step + 1)

    def write_histogram(self, name: str, values: Tensor, step: int) -> None:
        finite = values.float()[values.isfinite()].numpy()
        self._run.log({name: self._wandb.Histogram(finite)}, step=step + 1)

    def write_text(self, name: str, text: str, step: int) -> None:
        page = self._wandb.Html(io.StringIO(f"<pre>{html.escape(text)}</pre>"))
        self._run.log({name: page}, step=step + 1)

    def write_results(self, metrics: Metrics) -> None:
        self._run.summary.update({f"result/{name}": value for name, value in metrics.items()})

    def close(self) -> None:
        self._run.finish()
