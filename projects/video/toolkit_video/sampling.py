"""Generating clips."""

import dataclasses

import torch
from torch import Tensor

from toolkit.utils import UserError

from .batches import Batch, Prompt
from .codec import Codec
from .diffusion import Diffusion
from .unet import Denoiser, frame_by_frame


@dataclasses.dataclass(frozen=True)
class Animator:
    """Samples clips and decodes them to uint8 (B, F, C, H, W). Call it without gradients.

    Attributes:
        negative_prompt: A caption that replaces the empty caption in guidance.
        hint_guidance: The scale of guidance for generating a hint. If None, `guidance` is used.
    """

    model: Denoiser
    diffusion: Diffusion
    codec: Codec
    steps: int
    guidance: float
    hint_spacing: int
    negative_prompt: str = ""
    hint_guidance: float | None = None

    def __post_init__(self) -> None:
        if self.negative_prompt and self.guidance == 1 and self.hint_guidance in (None, 1):
            raise UserError(
                "A negative prompt has no effect at guidance 1. Raise --guidance or "
                "VIDEO.SAMPLE.GUIDANCE, or leave the negative prompt out."
            )

    def animate(self, clips: Batch, mask: Tensor | None = None) -> Tensor:
        """New clips with the captions and hint frames of `clips`, and noise from their seeds."""
        latents = self._sample(self.model, clips, mask, self.guidance, "clip")
        return self.codec.decode_clips(latents)

    def follow(self, prompt: Prompt, seed: int) -> Tensor:
        """One clip (F, C, H, W). If the prompt has no hint, the 2-D layers draw one first."""
        hints = prompt.hints
        if hints is None:
            hints = torch.zeros(1, self.codec.colors, *prompt.size, dtype=torch.uint8)
        seeds = torch.tensor([seed])
        clips = Batch.from_pixels(hints[None], [prompt.caption], seeds, self.codec, prompt.hidden)
        latents = clips.latents
        if prompt.hints is None:
            everything = torch.ones(1, *latents.shape[-2:], dtype=torch.bool)
            guidance = self.guidance if self.hint_guidance is None else self.hint_guidance
            latents = self._sample(frame_by_frame(self.model), clips, everything, guidance, "hint")
        held = torch.arange(prompt.frames) // (self.hint_spacing or prompt.frames)
        clips = dataclasses.replace(clips, latents=latents[:, :, held])
        return self.animate(clips, prompt.latent_mask(self.codec.stride))[0]

    def _sample(
        self,
        model: Denoiser,
        clips: Batch,
        mask: Tensor | None,
        guidance: float,
        purpose: str,
    ) -> Tensor:
        condition = clips.condition(self.hint_spacing, mask)
        timesteps = self.diffusion.timesteps(self.steps)
        avoided = self.codec.empty_text
        if self.negative_prompt:
            avoided = self.codec.encode_text([self.negative_prompt])
        noise, generators = clips.noise(purpose), clips.generators(f"{purpose} solver")
        return self.diffusion.sample(
            model, noise, condition, avoided, guidance, timesteps, generators
        )
