"""Samples during training."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.engine import HookBase
from toolkit.utils import UserError, comm, require, seeding

from .batches import Batch, Prompt, read_prompts
from .media import tile, write_clip


class SampleWriter(HookBase):
    """Every `VIDEO.SAMPLE.PERIOD`, writes a grid of clips to `samples/` and to TensorBoard.

    Each column keeps its hint, caption and noise throughout the run. From the top, the rows show
    the real clip if there is one, the 2-D layers' sample if `VIDEO.COMPARE_2D` is set, and the
    model's sample.
    """

    def before_train(self) -> None:
        task: Any = self.trainer.task
        video = self.trainer.cfg.VIDEO
        settings = video.SAMPLE
        if settings.FORMAT == "mp4":
            require("av", extra="video")
        if settings.HINTS and not settings.PROMPTS:
            raise UserError("VIDEO.SAMPLE.HINTS needs VIDEO.SAMPLE.PROMPTS: a caption for each.")
        # Build an animator now, so that conflicting settings are refused before training.
        task.animator()
        self._prompts: list[Prompt] = []
        self._count = len(settings.PROMPTS)
        if settings.PROMPTS:
            shape = (video.FRAMES, video.HINT_SPACING, tuple(task.info["image_size"]))
            self._prompts = read_prompts(settings.PROMPTS, settings.HINTS, *shape, task.codec)
        elif settings.CLIPS:
            self._dataset = self._pick_dataset()
            self._count = min(settings.CLIPS, len(self._dataset))

    def _pick_dataset(self) -> Any:
        task = self.trainer.task
        if task.splits.held_out is not None:
            return task.splits.held_out
        for split in ("VAL", "TEST"):
            for spec in task.cfg.DATASETS[split]:
                return task.build_dataset(task.cfg, spec, f"DATASETS.{split}")
        return self.trainer.train_dataset

    def after_step(self) -> None:
        settings = self.trainer.cfg.VIDEO.SAMPLE
        if not self._count or not self.every(settings.PERIOD):
            return
        with self.trainer.evaluating():
            (columns,) = comm.gather_outputs(
                lambda index: [self._column(index)[None]], comm.shard(self._count)
            )
        if comm.is_main_process():
            grid = tile(columns.transpose(0, 1).flatten(0, 1), columns=self._count)
            name = f"{self.trainer.iter:07d}.{settings.FORMAT}"
            write_clip(self.trainer.output_dir / "samples" / name, grid, settings.FPS)
            self.trainer.log("samples", grid, "video")

    def _column(self, index: int) -> Tensor:
        task: Any = self.trainer.task
        flats = (True, False) if task.cfg.VIDEO.COMPARE_2D else (False,)
        animators = [task.animator(flat) for flat in flats]
        seed = seeding.derive_seed(task.cfg.SEED, "preview", index)
        if self._prompts:
            return torch.stack([each.follow(self._prompts[index], seed) for each in animators])
        with seeding.isolated_rng(seed):
            items = default_collate([self._dataset[index]])
        clips = Batch.from_items(items, task.codec)
        real = task.codec.decode_clips(clips.latents)
        return torch.cat([real, *(each.animate(clips) for each in animators)])
