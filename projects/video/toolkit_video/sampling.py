"""Generating clips, from other clips' hints or from a user's captions and pictures."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from toolkit.config import CfgNode
from toolkit.utils import UserError

from .batches import Batch
from .clips import read_picture
from .codec import Codec
from .diffusion import Diffusion
from .unet import Denoiser, frame_by_frame


class Prompt(NamedTuple):
    """A request for one clip.

    Attributes:
        hints: uint8 pictures (K, C, H, W), one for every `HINT_SPACING` frames.
        hidden: A mask (H, W) that is true where the hints are to be painted anew, or None if the
            2-D layers are to draw the hint first. `hints` then gives only the size.
    """

    caption: str
    hints: Tensor
    hidden: Tensor | None


@dataclasses.dataclass(frozen=True)
class Animator:
    """Samples clips as the keys in `video` say, and decodes them. Call it without gradients."""

    model: Denoiser
    diffusion: Diffusion
    codec: Codec
    video: CfgNode

    def __post_init__(self) -> None:
        keys = self.video.SAMPLE
        if keys.NEGATIVE_PROMPT and keys.GUIDANCE == 1 and keys.HINT_GUIDANCE in ("auto", 1):
            raise UserError(
                "A negative prompt has no effect at guidance 1. Raise --guidance or "
                "VIDEO.SAMPLE.GUIDANCE, or leave the negative prompt out."
            )

    def read_prompts(
        self,
        captions: Sequence[str],
        hints: Sequence[str],
        size: Sequence[int],
        mask: Path | None = None,
    ) -> list[Prompt]:
        """Build a prompt for each caption. `hints` has one set of pictures each, or one for all."""
        frames, stride, colors = self.video.FRAMES, self.codec.stride, self.codec.colors
        if any(side % stride for side in size):
            raise UserError(f"The sides of a sample must be multiples of {stride}, not {size}.")
        count = math.ceil(frames / (self.video.HINT_SPACING or frames))
        if not (hints or mask) and count == 1:
            blank = torch.zeros(1, colors, *size, dtype=torch.uint8)
            return [Prompt(caption, blank, None) for caption in captions]
        if len(hints) not in (count, count * len(captions)):
            raise UserError(
                f"Got {len(hints)} hint pictures for {len(captions)} prompts. A clip of {frames} "
                f"frames takes {count}: give that many for each prompt, or once for all."
            )
        groups = torch.stack([read_picture(path, size, colors) for path in hints]).split(count)
        hidden = (read_picture(mask, size, 1, "black")[0] if mask else torch.zeros(size)) > 127
        return [Prompt(text, groups[i % len(groups)], hidden) for i, text in enumerate(captions)]

    def animate(self, clips: Batch, mask: Tensor | None = None) -> Tensor:
        """Return uint8 clips (B, F, C, H, W) with the captions, hints and seeds of `clips`."""
        guidance = self.video.SAMPLE.GUIDANCE
        return self.codec.decode_clips(self._sample(self.model, clips, mask, guidance, "clip"))

    def follow(self, prompt: Prompt, seed: int) -> Tensor:
        """Return one clip (F, C, H, W)."""
        caption, hints, hidden = prompt
        keys, frames = self.video.SAMPLE, self.video.FRAMES
        latents = self.codec.encode(hints, hidden).transpose(0, 1)[None]
        clips = Batch(latents, self.codec.encode_text([caption]), torch.tensor([seed]), self.codec)
        if hidden is None:
            everything, mask = torch.ones_like(latents[:, 0, 0], dtype=torch.bool), None
            guidance = keys.GUIDANCE if keys.HINT_GUIDANCE == "auto" else keys.HINT_GUIDANCE
            latents = self._sample(frame_by_frame(self.model), clips, everything, guidance, "hint")
        else:
            mask = F.interpolate(hidden[None, None].float(), latents.shape[-2:])[0].bool()
        held = torch.arange(frames) // (self.video.HINT_SPACING or frames)
        return self.animate(dataclasses.replace(clips, latents=latents[:, :, held]), mask)[0]

    def _sample(
        self, model: Denoiser, clips: Batch, mask: Tensor | None, guidance: float, purpose: str
    ) -> Tensor:
        keys, avoided = self.video.SAMPLE, self.codec.empty_text
        if keys.NEGATIVE_PROMPT:
            avoided = self.codec.encode_text([keys.NEGATIVE_PROMPT])
        return self.diffusion.sample(
            model,
            clips.noise(purpose),
            clips.condition(self.video.HINT_SPACING, mask),
            avoided,
            guidance,
            self.diffusion.timesteps(keys.STEPS),
            clips.generators(f"{purpose} solver"),
        )
