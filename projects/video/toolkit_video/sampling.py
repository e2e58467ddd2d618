"""Clips from a user's captions and pictures, and the samples that are written during training."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.data import read_image
from toolkit.engine import HookBase
from toolkit.utils import UserError, comm, seeding

from .batches import Batch, encode_batch
from .clips import fit
from .codec import GREY, Codec
from .diffusion import Diffusion
from .media import check_format, tile, write_clip
from .unet import Denoiser, frame_by_frame


class Prompts:
    """Requests for clips: a user's captions, with their hint pictures.

    Args:
        captions: One caption for each request.
        hints: A picture for every `HINT_SPACING` frames, for each caption or once for all. If there
            are none, the 2-D layers draw the first frame.
        size: The height and width of the clips, in pixels.
        mask: A picture that is white where the hints are to be painted anew.
    """

    def __init__(
        self,
        diffusion: Diffusion,
        codec: Codec,
        captions: Sequence[str],
        hints: Sequence[str],
        size: Sequence[int],
        mask: str | None = None,
    ) -> None:
        self.diffusion = diffusion
        self.codec = codec
        self.captions = captions
        codec.latent_size(size, "a sample")
        frames = diffusion.video.FRAMES
        # This is the number of each frame's hint.
        self.held = torch.arange(frames) // (diffusion.video.HINT_SPACING or frames)
        count = int(self.held[-1]) + 1
        self.draws_hint = not (hints or mask) and count == 1
        if not self.draws_hint and len(hints) not in (count, count * len(captions)):
            raise UserError(
                f"Got {len(hints)} hint pictures for {len(captions)} prompts. A clip of {frames} "
                f"frames takes {count}: give that many for each prompt, or once for all."
            )
        self.hidden = torch.full((1, *size), self.draws_hint)
        if mask:
            self.hidden = fit(read_image(mask, "black"), size, 1) > GREY
        pictures = [fit(read_image(path), size, codec.colors) for path in hints]
        pixels = torch.stack(pictures or [torch.zeros(codec.colors, *size)])
        self.hints = torch.where(self.hidden, GREY, pixels).split(count)

    def animate(self, model: Denoiser, index: int, seed: int) -> Tensor:
        """Return the clip (1, F, C, H, W) for a request. `index` wraps around."""
        codec = self.codec
        keys = self.diffusion.video.SAMPLE
        latents = codec.encode(self.hints[index % len(self.hints)]).transpose(0, 1)[None]
        text = codec.encode_text([self.captions[index % len(self.captions)]])
        hidden = self.hidden[:, :: codec.stride, :: codec.stride]
        if self.draws_hint:
            guidance = keys.GUIDANCE if keys.HINT_GUIDANCE == "auto" else keys.HINT_GUIDANCE
            blank = Batch(latents, text, [seed], codec, hidden)
            latents = self.diffusion.sample(frame_by_frame(model), blank, guidance, "hint")
            hidden = ~hidden
        clips = Batch(latents[:, :, self.held], text, [seed], codec, hidden)
        return self.diffusion.animate(model, clips)


class SampleWriter(HookBase):
    """Every `VIDEO.SAMPLE.PERIOD`, writes a grid of clips to `samples/` and to TensorBoard.

    Each column keeps its hint, caption and noise throughout the run. From the top, the rows show
    the real clip if there is one, the 2-D layers' sample if `VIDEO.COMPARE_2D` is set, and the
    model's sample.
    """

    def before_train(self) -> None:
        task: Any = self.trainer.task
        keys = task.cfg.VIDEO.SAMPLE
        check_format(f".{keys.FORMAT}")
        task.diffusion.check_guidance()
        if keys.HINTS and not keys.PROMPTS:
            raise UserError("VIDEO.SAMPLE.HINTS needs VIDEO.SAMPLE.PROMPTS: a caption for each.")
        self._count = len(keys.PROMPTS)
        if keys.PROMPTS:
            self._prompts = Prompts(
                task.diffusion, task.codec, keys.PROMPTS, keys.HINTS, task.info["image_size"]
            )
        elif keys.CLIPS:
            self._dataset: Any = task.splits.held_out or self.trainer.train_dataset
            scored = task.cfg.DATASETS.VAL or task.cfg.DATASETS.TEST
            if scored and not task.splits.held_out:
                self._dataset = task.build_dataset(task.cfg, scored[0], "VIDEO.SAMPLE.CLIPS")
            self._count = min(keys.CLIPS, len(self._dataset))

    def after_step(self) -> None:
        trainer = self.trainer
        keys = trainer.cfg.VIDEO.SAMPLE
        if not self._count or not self.every(keys.PERIOD):
            return
        with trainer.evaluating():
            rows = comm.gather_outputs(self._column, comm.shard(self._count))
        if comm.is_main_process():
            grid = tile(torch.cat(rows), columns=self._count)
            path = trainer.output_dir / f"samples/{trainer.iter:07d}.{keys.FORMAT}"
            write_clip(path, grid, keys.FPS)
            trainer.log("samples", grid, "video")

    def _column(self, index: int) -> list[Tensor]:
        task: Any = self.trainer.task
        models = reversed(task.models().values())
        seed = seeding.derive_seed(task.cfg.SEED, "preview", index)
        if task.cfg.VIDEO.SAMPLE.PROMPTS:
            return [self._prompts.animate(model, index, seed) for model in models]
        with seeding.isolated_rng(seed):
            clips = encode_batch(default_collate([self._dataset[index]]), task.codec)
        real = task.codec.decode_clips(clips.latents)
        return [real, *(task.diffusion.animate(model, clips) for model in models)]
