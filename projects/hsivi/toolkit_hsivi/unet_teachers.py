"""Teachers that are U-Nets of diffusers: its own pipelines, and those of the paper, converted."""

import json
import textwrap
from pathlib import Path

from torch import Tensor

from toolkit.checkpoint import read_checkpoint
from toolkit.config import Count
from toolkit.modeling import hub
from toolkit.utils import UserError, file_io, require

from .conversion import DDPM_TORCH, IMPROVED, Layout, Weights, convert, read_config
from .teachers import TEACHER_REGISTRY, Blueprint, Schedule, Teacher

_BETAS = {"linear": "linear", "cosine": "squaredcos_cap_v2"}


class UNetTeacher(Teacher):
    """A teacher that is a `UNet2DModel` of diffusers.

    Args:
        blueprint: The diffusers configs `unet` and `scheduler`, and `heads` if every attention
            layer has the same number of heads.
        weights: The U-Net's state dict. Without it, the weights are yet to be loaded.
    """

    def __init__(self, blueprint: Blueprint, weights: Weights | None = None) -> None:
        diffusers = require("diffusers", extra="diffusion")
        unet = diffusers.UNet2DModel.from_config(blueprint["unet"])
        if weights:
            unet.load_state_dict(weights)
        # diffusers' config can fix only the width of the heads, not their number.
        heads = blueprint.get("heads")
        for module in unet.modules():
            if heads and hasattr(module, "to_q"):
                module.heads = heads
                module.scale = (module.to_q.out_features // heads) ** -0.5
        scheduler = diffusers.DDPMScheduler.from_config(blueprint["scheduler"])
        size = unet.config.sample_size
        if isinstance(size, int):
            size = size, size
        shape = unet.config.in_channels, *size
        classes = map(str, range(unet.config.num_class_embeds or 0))
        super().__init__(scheduler.alphas_cumprod, shape, classes)
        self.unet = unet
        self.blueprint = blueprint
        self.predicts = scheduler.config.prediction_type

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        # A model that also predicts its variance puts that in the second half of its channels.
        output = self.unet(x, t, labels).sample[:, : self.shape[0]].to(x.dtype)
        signal, spread = self.levels(t, x)
        if self.predicts == "v_prediction":
            return signal * output + spread * x
        return (x - signal * output) / spread if self.predicts == "sample" else output


@TEACHER_REGISTRY.register("diffusers")
def pipeline(folder: Path, blueprint: Blueprint | None = None) -> Teacher:
    """The folder of a diffusers `DDPMPipeline`, with its own noise schedule.

    The model may predict the noise, v or the clean sample.

    Args:
        folder: The pipeline's local folder.
        blueprint: Supplied by the task when it loads a checkpoint. No file is then read.

    Raises:
        UserError: If the folder is missing, or its U-Net cannot be loaded.
        ValueError: If it is not a DDPM pipeline that works on pixels.
    """
    if blueprint:
        return UNetTeacher(blueprint)
    diffusers = require("diffusers", extra="diffusion")
    # Early pipelines keep their files at the top, later ones in a subfolder for each part.
    unet_at, scheduler_at = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    unet, _ = hub.load_model(diffusers.UNet2DModel, unet_at, low_cpu_mem_usage=False)
    scheduler = json.loads(file_io.read_text(scheduler_at / "scheduler_config.json"))
    if (
        "beta_schedule" not in scheduler
        or (folder / "vqvae").is_dir()
        or not unet.config.sample_size
    ):
        raise ValueError(
            f"{folder} is not a DDPM pipeline of diffusers that works on pixels and gives their "
            "sample_size"
        )
    blueprint = {"unet": json.loads(unet.to_json_string()), "scheduler": scheduler}
    return UNetTeacher(blueprint, unet.state_dict())


@TEACHER_REGISTRY.register()
def ddpm_torch(
    checkpoint: Path, size: Count, schedule: Schedule = "linear", blueprint: Blueprint | None = None
) -> Teacher:
    """A noise-predicting checkpoint of ddpm-torch, with its averaged weights if it has them.

    Args:
        checkpoint: The checkpoint file.
        size: The side of its images in pixels, which the file does not record.
        schedule: Its noise schedule, which the file does not record either.
        blueprint: Supplied by the task when it loads a checkpoint. No file is then read.

    Raises:
        UserError: If the file cannot be read or does not hold such a network.
        ValueError: If the network cannot take images of this `size`.
    """
    if blueprint:
        return UNetTeacher(blueprint)
    return _convert(checkpoint, size, schedule, 1, DDPM_TORCH)


@TEACHER_REGISTRY.register()
def improved_diffusion(
    checkpoint: Path,
    size: Count,
    schedule: Schedule = "cosine",
    heads: Count = 4,
    blueprint: Blueprint | None = None,
) -> Teacher:
    """A noise-predicting checkpoint of improved-diffusion, on a schedule of 1,000 steps.

    The file records none of `size`, `schedule` and `heads`.

    Args:
        checkpoint: The checkpoint file.
        size: The side of its images in pixels.
        schedule: Its noise schedule.
        heads: The number of heads in each attention layer.
        blueprint: Supplied by the task when it loads a checkpoint. No file is then read.

    Raises:
        UserError: If the file cannot be read or does not hold such a network.
        ValueError: If the network cannot take images of this `size`.
    """
    if blueprint:
        return UNetTeacher(blueprint)
    return _convert(checkpoint, size, schedule, heads, IMPROVED)


def _convert(
    checkpoint: Path, size: int, schedule: Schedule, heads: int, layout: Layout
) -> Teacher:
    try:
        state = read_checkpoint(checkpoint)
        stored = (state.get("ema") or {}).get("shadow") or state.get("model", state)
        weights = convert(stored, layout, heads)
        config = read_config(weights) | layout.options | {"sample_size": size}
        scheduler = {"beta_schedule": _BETAS[schedule]}
        teacher = UNetTeacher({"unet": config, "scheduler": scheduler, "heads": heads}, weights)
    except (UserError, ValueError, KeyError, RuntimeError, AttributeError, TypeError) as error:
        problem = f"it has no tensor for diffusers' {error}" if type(error) is KeyError else error
        raise UserError(
            f"{checkpoint} does not hold this teacher: {textwrap.shorten(str(problem), 400)}. Set "
            f"HSIVI.TEACHER.ARGS.checkpoint to {layout.description}."
        ) from None
    stride = 2 ** (len(teacher.unet.down_blocks) - 1)
    if size % stride:
        raise ValueError(f"size must be a multiple of {stride} for the network in {checkpoint}")
    return teacher
