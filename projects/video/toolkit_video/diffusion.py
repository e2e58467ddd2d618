"""Hints, the denoising loss and guided sampling. Clips are (B, C, F, H, W)."""

import dataclasses
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import UserError, require
from toolkit.utils.device import without_autocast

from .base import Base
from .solvers import DDIM, Solver
from .unet import Denoiser


def hint_sources(frames: int, spacing: int, device: torch.device | None = None) -> Tensor:
    """Return the index of each frame's hint frame. With `spacing` 0, that is always the first."""
    spacing = spacing or frames
    return torch.arange(frames, device=device) // spacing * spacing


def random_mask(height: int, width: int, generator: torch.Generator) -> Tensor:
    """Return a mask of a random rectangle or, one time in four, of the whole frame."""
    mask = torch.full((height, width), bool(torch.rand((), generator=generator) < 0.25))
    top, bottom = sorted(torch.randint(height, (2,), generator=generator).tolist())
    left, right = sorted(torch.randint(width, (2,), generator=generator).tolist())
    mask[top : bottom + 1, left : right + 1] = True
    return mask


@dataclasses.dataclass(frozen=True)
class Condition:
    """The conditions from which a batch of clips is generated.

    Attributes:
        hint: The mask and the hint frames (B, 1 + C, F, h, w).
        text: The captions' states (B, tokens, width).
    """

    hint: Tensor
    text: Tensor


class Diffusion:
    """The noise schedule of a base, with a `solver` for sampling.

    The scheduler class that the base's folder names is ignored; only its config is used.
    """

    def __init__(self, base: Base, solver: Solver = DDIM) -> None:
        self._pixels = base.pixels
        # Other solvers' configs lack clip_sample, and DDIM's default would clip latents.
        config = base.scheduler | {"clip_sample": base.pixels, "thresholding": False}
        scheduler_class = require("diffusers", extra="video").DDIMScheduler
        kind = base.scheduler.get("prediction_type", "epsilon")
        try:
            if kind not in ("epsilon", "v_prediction"):
                raise ValueError(f"prediction_type is {kind!r}, not epsilon or v_prediction")
            self.scheduler: Any = scheduler_class.from_config(config)
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"The base's scheduler_config.json is unsupported: {error}.") from None
        self.levels: int = self.scheduler.config.num_train_timesteps
        self._predicts_noise = kind == "epsilon"
        self._solver = solver.build(config, self.scheduler)

    def errors(
        self,
        model: Denoiser,
        clean: Tensor,
        noise: Tensor,
        timesteps: Tensor,
        condition: Condition,
    ) -> Tensor:
        """The mean squared error of each frame, (B, F), in float32."""
        noisy = self.scheduler.add_noise(clean, noise, timesteps)
        target = noise
        if not self._predicts_noise:
            target = self.scheduler.get_velocity(clean, noise, timesteps)
        output = model(torch.cat([noisy, condition.hint], dim=1), timesteps, condition.text)
        return (output.float() - target).square().mean(dim=(1, 3, 4))

    def timesteps(self, steps: int) -> list[float]:
        """Reset the solver, and return the noise level of each model call, highest first."""
        if not 0 < steps < self.levels:
            raise UserError(
                f"VIDEO.SAMPLE.STEPS is {steps}, but the base has {self.levels} noise levels. "
                f"Give 1 to {self.levels - 1}."
            )
        try:
            self._solver.set_timesteps(steps)
        except ValueError as error:
            raise UserError(f"VIDEO.SAMPLE.SCHEDULER cannot take {steps} steps: {error}") from None
        return list(self._solver.timesteps.tolist())

    def sample(
        self,
        model: Denoiser,
        x: Tensor,
        condition: Condition,
        empty_text: Tensor,
        guidance: float,
        timesteps: Iterable[float],
        generators: list[torch.Generator] | None = None,
    ) -> Tensor:
        """Denoise the standard normal `x` into clips. Both passes of guidance see the hint.

        Args:
            empty_text: The text states that guidance steers away from.
            timesteps: The result of a new call to `timesteps`. That call is needed each time,
                because it resets the state of a multistep solver.
            generators: One generator for each clip, for solvers that add noise.
        """
        solver = self._solver
        offered = {"use_clipped_model_output": self._pixels, "generator": generators}
        taken = inspect.signature(solver.step).parameters
        extras = {name: value for name, value in offered.items() if name in taken}
        x = x * solver.init_noise_sigma
        for level in timesteps:
            inputs = torch.cat([solver.scale_model_input(x, level), condition.hint], dim=1)
            levels = torch.full((len(x),), level, device=x.device)
            output = model(inputs, levels, condition.text).float()
            if guidance != 1:
                empty = model(inputs, levels, empty_text.expand_as(condition.text)).float()
                output = empty + guidance * (output - empty)
            # UniPC solves small linear systems, which mixed precision would round.
            with without_autocast(x.device):
                x = solver.step(output, level, x, **extras).prev_sample
        return x
