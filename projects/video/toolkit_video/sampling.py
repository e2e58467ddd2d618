"""Generating clips."""

import dataclasses

import torch

from .batches import Batch, Prompt
from .codec import Codec
from .diffusion import Denoiser, Diffusion, frame_by_frame


@dataclasses.dataclass(frozen=True)
class Animator:
    """Samples clips of pixels, uint8 (B, F, C, H, W). Call it without gradients."""

    model: Denoiser
    diffusion: Diffusion
    codec: Codec
    steps: int
    guidance: float
    hint_spacing: int

    def animate(self, clips: Batch, mask: torch.Tensor | None = None) -> torch.Tensor:
        """New clips with the captions and hint frames of `clips`, and noise from their seeds."""
        return self.codec.decode_clips(self._sample(self.model, clips, mask, "clip"))

    def follow(self, prompt: Prompt, seed: int) -> torch.Tensor:
        """One clip (F, C, H, W). If the prompt has no hint, the 2-D layers draw one first."""
        hints = prompt.hints
        if hints is None:
            hints = torch.zeros(1, self.codec.colors, *prompt.size, dtype=torch.uint8)
        seeds = torch.tensor([seed])
        clips = Batch.from_pixels(hints[None], [prompt.caption], seeds, self.codec, prompt.hidden)
        latents = clips.latents
        if prompt.hints is None:
            everything = torch.ones(1, *latents.shape[-2:], dtype=torch.bool)
            latents = self._sample(frame_by_frame(self.model), clips, everything, "hint")
        held = torch.arange(prompt.frames) // (self.hint_spacing or prompt.frames)
        clips = dataclasses.replace(clips, latents=latents[:, :, held])
        return self.animate(clips, prompt.latent_mask(self.codec.stride))[0]

    def _sample(
        self, model: Denoiser, clips: Batch, mask: torch.Tensor | None, purpose: str
    ) -> torch.Tensor:
        condition = clips.condition(self.hint_spacing, mask)
        timesteps = self.diffusion.timesteps(self.steps)
        noise = clips.noise(purpose)
        return self.diffusion.sample(
            model, noise, condition, clips.empty_text, self.guidance, timesteps
        )
