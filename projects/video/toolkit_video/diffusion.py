"""The denoising loss, and guided sampling by diffusers' schedulers. Clips are (B, C, F, H, W)."""

from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode, build_component
from toolkit.utils import Registry, Settings, UserError, did_you_mean, signature_of
from toolkit.utils.device import without_autocast

from .base import Base, diffusers
from .batches import Batch
from .unet import Denoiser

SOLVER_REGISTRY = Registry("video scheduler")
"""Functions that build a scheduler of diffusers from the `config` of the base's noise schedule."""


@SOLVER_REGISTRY.register()
def auto(config: Settings) -> Any:
    """Chooses `dpm_solver` for a latent model, and `ddim` for a pixel model."""
    # Only DDIM clips its estimates to the range of pixels.
    return SOLVER_REGISTRY.get("ddim" if config["clip_sample"] else "dpm_solver")(config)


def _register(name: str, class_name: str) -> None:
    def solver(config: Settings, **options: object) -> Any:
        kind = getattr(diffusers(), class_name)
        known = signature_of(kind).parameters
        for option in options.keys() - known:
            raise ValueError(
                f"{class_name} has no argument {option!r}. {did_you_mean(option, known)}"
            )
        try:
            return kind.from_config(config, **options)
        except (TypeError, NotImplementedError) as error:
            raise ValueError(f"{class_name} refuses its settings: {error}") from None

    solver.__doc__ = f"diffusers' `{class_name}`, with its arguments."
    SOLVER_REGISTRY.register(solver, name=name)


_register("ddim", "DDIMScheduler")
_register("dpm_solver", "DPMSolverMultistepScheduler")
_register("euler", "EulerDiscreteScheduler")
_register("euler_ancestral", "EulerAncestralDiscreteScheduler")
_register("heun", "HeunDiscreteScheduler")
_register("pndm", "PNDMScheduler")
_register("unipc", "UniPCMultistepScheduler")


class Diffusion:
    """The noise schedule of a base, and the solver that the `VIDEO` keys in `video` choose.

    The scheduler class that the base's folder names is ignored; only its config is used.

    Raises:
        UserError: If the schedule is unsupported, or if the solver cannot follow it as asked.
    """

    def __init__(self, base: Base, video: CfgNode) -> None:
        self.video = video
        keys = video.SAMPLE
        # Other solvers' configs lack clip_sample, and DDIM's default would clip latents.
        config = base.scheduler | {"clip_sample": base.pixels, "thresholding": False}
        kind = config.get("prediction_type", "epsilon")
        try:
            if kind not in ("epsilon", "v_prediction"):
                raise ValueError(f"prediction_type is {kind!r}, not epsilon or v_prediction")
            self.scheduler = diffusers().DDIMScheduler.from_config(config)
        except (ValueError, NotImplementedError) as error:
            raise UserError(f"The base's scheduler_config.json is unsupported: {error}.") from None
        self.solver = build_component(
            SOLVER_REGISTRY, keys.SCHEDULER, "VIDEO.SAMPLE.SCHEDULER", config=config
        )
        ours = self.solver.alphas_cumprod
        trained = self.scheduler.alphas_cumprod
        is_same = ours.shape == trained.shape and ours.allclose(trained, atol=1e-6)
        if not is_same or self.solver.config.prediction_type != kind:
            raise UserError(
                f"VIDEO.SAMPLE.SCHEDULER: {keys.SCHEDULER.NAME} would not follow the noise "
                "schedule that the model is trained on. Remove the ARGS that change it, or choose "
                "ddim."
            )
        self.timesteps(keys.STEPS)  # Refuse a bad number now, and not at the first sample.

    def check_guidance(self) -> None:
        """Refuse a negative prompt that would have no effect."""
        keys = self.video.SAMPLE
        if keys.NEGATIVE_PROMPT and keys.GUIDANCE == 1 and keys.HINT_GUIDANCE in ("auto", 1):
            raise UserError(
                "A negative prompt has no effect at guidance 1. Raise --guidance or "
                "VIDEO.SAMPLE.GUIDANCE, or leave the negative prompt out."
            )

    def errors(self, model: Denoiser, clips: Batch) -> Tensor:
        """Return the mean squared error of each frame (B, F), at the noise of each clip's seed."""
        clean = clips.latents
        noise = clips.noise("loss")
        count = len(self.scheduler)
        draws = [torch.randint(count, (), generator=each) for each in clips.generators("level")]
        levels = torch.stack(draws).to(clean.device, non_blocking=True)
        noisy = self.scheduler.add_noise(clean, noise, levels)
        target = noise
        if self.scheduler.config.prediction_type == "v_prediction":
            target = self.scheduler.get_velocity(clean, noise, levels)
        inputs = torch.cat([noisy, clips.hints(self.video.HINT_SPACING)], dim=1)
        return (model(inputs, levels, clips.text).float() - target).square().mean((1, 3, 4))

    def timesteps(self, steps: int) -> list[float]:
        """Reset the solver, and return the noise level of each model call, highest first."""
        if steps >= len(self.scheduler):
            raise UserError(
                f"VIDEO.SAMPLE.STEPS is {steps}, but the base has {len(self.scheduler)} noise "
                f"levels. Give 1 to {len(self.scheduler) - 1}."
            )
        try:
            self.solver.set_timesteps(steps)
        except ValueError as error:
            raise UserError(f"VIDEO.SAMPLE.SCHEDULER cannot take {steps} steps: {error}") from None
        return self.solver.timesteps.tolist()

    def sample(self, model: Denoiser, clips: Batch, guidance: float, purpose: str) -> Tensor:
        """Generate latents with the captions and hints of `clips`. Call it without gradients.

        The noise follows from the clips' seeds and `purpose`. Both passes of guidance see the hint.
        """
        self.check_guidance()
        solver = self.solver
        keys = self.video.SAMPLE
        avoided = clips.codec.empty_text
        if keys.NEGATIVE_PROMPT:
            avoided = clips.codec.encode_text([keys.NEGATIVE_PROMPT])
        offered = {
            "use_clipped_model_output": self.scheduler.config.clip_sample,
            "generator": clips.generators(f"{purpose} solver"),
        }
        extras = {
            name: offered[name] for name in signature_of(solver.step).parameters if name in offered
        }
        timesteps = self.timesteps(keys.STEPS)
        hints = clips.hints(self.video.HINT_SPACING)
        x = clips.noise(purpose) * solver.init_noise_sigma
        for level in timesteps:
            inputs = torch.cat([solver.scale_model_input(x, level), hints], dim=1)
            levels = torch.full([len(x)], level, device=x.device)
            output = model(inputs, levels, clips.text).float()
            if guidance != 1:
                empty = model(inputs, levels, avoided.expand_as(clips.text)).float()
                output = empty + guidance * (output - empty)
            # UniPC solves small linear systems, which mixed precision would round.
            with without_autocast(x.device):
                x = solver.step(output, level, x, **extras).prev_sample
        return x

    def animate(self, model: Denoiser, clips: Batch) -> Tensor:
        """Return uint8 clips (B, F, C, H, W) with the captions, hints and seeds of `clips`."""
        return clips.codec.decode_clips(
            self.sample(model, clips, self.video.SAMPLE.GUIDANCE, "clip")
        )
