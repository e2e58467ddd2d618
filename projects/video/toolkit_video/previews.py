"""Samples during training."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.engine import HookBase
from toolkit.utils import UserError, comm, seeding

from .batches import Batch
from .media import check_format, tile, write_clip


class SampleWriter(HookBase):
    """Every `VIDEO.SAMPLE.PERIOD`, writes a grid of clips to `samples/` and to TensorBoard.

    Each column keeps its hint, caption and noise throughout the run. From the top, the rows show
    the real clip if there is one, the 2-D layers' sample if `VIDEO.COMPARE_2D` is set, and the
    model's sample.
    """

    def before_train(self) -> None:
        task: Any = self.trainer.task
        settings = task.cfg.VIDEO.SAMPLE
        check_format(f".{settings.FORMAT}")
        if settings.HINTS and not settings.PROMPTS:
            raise UserError("VIDEO.SAMPLE.HINTS needs VIDEO.SAMPLE.PROMPTS: a caption for each.")
        self._animators = list(reversed(task.animators().values()))
        self._prompts, self._count = [], len(settings.PROMPTS)
        if settings.PROMPTS:
            size = task.info["image_size"]
            self._prompts = self._animators[0].read_prompts(settings.PROMPTS, settings.HINTS, size)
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
        animators, codec = self._animators, self._animators[0].codec
        seed = seeding.derive_seed(self.trainer.cfg.SEED, "preview", index)
        if self._prompts:
            return torch.stack([each.follow(self._prompts[index], seed) for each in animators])
        with seeding.isolated_rng(seed):
            items = default_collate([self._dataset[index]])
        clips = Batch.from_items(items, codec)
        real = codec.decode_clips(clips.latents)
        return torch.cat([real, *(each.animate(clips) for each in animators)])
