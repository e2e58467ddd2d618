"""The pretrained diffusion models that HSIVI learns from, all seen as noise predictors."""

import copy
import json
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.engine import load_task
from toolkit.modeling import hub
from toolkit.utils import Registry, file_io, require
from toolkit_diffusion import Condition, DiffusionTask, build_denoiser, per_sample

from .conversion import set_heads
from .grid import alpha_bars

TEACHER_REGISTRY = Registry("teacher")
"""The choices for `HSIVI.TEACHER`. Entries are subclasses of `Teacher`.

An entry that reads files should also take the argument `blueprint`; see `Teacher`.
"""


class Teacher(nn.Module):
    """The base class of the diffusion models that HSIVI learns from.

    A subclass implements `forward(x, t, labels)`, which predicts the noise in x = a x_0 + s noise.
    `x` and the result are (B, C, H, W), `t` holds integer times (B,), and `labels` holds class
    indices (B,), or is None if the teacher has no classes.

    Args:
        schedule: The value of a ** 2 at each time. s ** 2 is 1 minus that.
        shape: The shape (C, H, W) of one sample.
        classes: The class names, if the teacher is conditional.

    Attributes:
        alpha_bars: `schedule`, in float32.
        blueprint: Plain values that describe the teacher. An HSIVI checkpoint stores them, and
            offers them to the constructor as `blueprint` when it is loaded. The constructor must
            then read no file, so that the checkpoint works without the teacher's files.
    """

    alpha_bars: Tensor

    def __init__(self, schedule: Tensor, shape: tuple[int, ...], classes: Any = ()) -> None:
        super().__init__()
        self.register_buffer("alpha_bars", schedule.float(), persistent=False)
        self.shape, self.classes = shape, list(classes)
        self.blueprint: dict[str, Any] = {}

    def levels(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return a and s at the times `t` (B,), shaped to broadcast against the batch `like`."""
        alpha_bar = per_sample(self.alpha_bars[t], like)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def student(self) -> nn.Module:
        """Return a trainable network for phi or f. By default it is a copy of the teacher."""
        return copy.deepcopy(self).requires_grad_(True)


@TEACHER_REGISTRY.register(name="karras")
class KarrasTeacher(Teacher):
    """A checkpoint of the diffusion task, used as a noise predictor on a DDPM schedule.

    Class conditions carry over to the sampler. For text and image conditions, the teacher gets its
    null condition.

    Args:
        cfg: The run's config, which the task supplies.
        checkpoint: The diffusion task's checkpoint.
        guidance: The teacher's classifier-free guidance. The sampler learns the guided prediction
            in one network call.
        schedule: The DDPM noise schedule.
        steps: The number of times in that schedule.
        blueprint: Supplied by the task when it loads a checkpoint. No file is then read.

    Raises:
        ValueError: If the checkpoint is missing or holds another task, or if it was not trained
            with the null condition or the classes that these arguments need.
    """

    def __init__(
        self,
        cfg: CfgNode,
        checkpoint: Path,
        guidance: float = 1.0,
        schedule: Literal["linear", "cosine"] = "linear",
        steps: int = 1000,
        blueprint: dict[str, Any] | None = None,
    ) -> None:
        if blueprint:
            denoiser = build_denoiser(cfg, blueprint)
        else:
            task = _load_diffusion(checkpoint, guidance)
            denoiser, blueprint = task.model, {**task.blueprint, "classes": task.classes}
        facts = blueprint["facts"]
        shape = facts["in_channels"], *facts["image_size"]
        super().__init__(alpha_bars(schedule, steps), shape, blueprint["classes"])
        self.denoiser, self.guidance, self.blueprint = denoiser.cpu(), guidance, blueprint

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        signal, spread = self.levels(t, x)
        denoise = self.denoiser.guided(Condition(labels=labels), self.guidance)
        return (x - signal * denoise(x / signal, (spread / signal).flatten())) / spread

    def student(self) -> nn.Module:
        student = copy.deepcopy(self).requires_grad_(True)
        student.guidance = 1.0
        return student


def _load_diffusion(checkpoint: Path, guidance: float) -> DiffusionTask:
    if not checkpoint.exists():
        raise ValueError(
            f"there is no checkpoint {checkpoint}. Train the teacher first, or name another as "
            "HSIVI.TEACHER.ARGS.checkpoint"
        )
    task = load_task(checkpoint)
    if not isinstance(task, DiffusionTask):
        raise ValueError(f"{checkpoint} holds a {task.cfg.TASK.NAME} task, not a diffusion model")
    knows_null = task.cfg.DIFFUSION.CONDITION_DROPOUT > 0
    if task.reads - {"label"} and not knows_null:
        raise ValueError(
            f"{checkpoint} cannot sample without a caption or an image, of which HSIVI has none: "
            "it was trained with DIFFUSION.CONDITION_DROPOUT 0"
        )
    if guidance != 1 and not (task.classes and knows_null):
        raise ValueError("guidance needs a teacher trained with classes and condition dropout")
    return task


class UNetTeacher(Teacher):
    """A teacher that is a `UNet2DModel` of diffusers.

    Args:
        blueprint: The diffusers configs `unet` and `scheduler`, and `heads` if every attention
            layer has the same number of heads.
        unet: The network. If None, one is built from `blueprint`, for weights to be loaded into.
    """

    def __init__(self, blueprint: dict[str, Any], unet: Any = None) -> None:
        diffusers = require("diffusers", extra="diffusion")
        if unet is None:
            unet = diffusers.UNet2DModel.from_config(blueprint["unet"])
        if "heads" in blueprint:
            set_heads(unet, blueprint["heads"])
        scheduler = diffusers.DDPMScheduler.from_config(blueprint["scheduler"])
        size = unet.config.sample_size
        shape = unet.config.in_channels, *((size, size) if isinstance(size, int) else size)
        classes = map(str, range(unet.config.num_class_embeds or 0))
        super().__init__(scheduler.alphas_cumprod, shape, classes)
        self.unet, self.blueprint = unet, blueprint
        self.predicts = scheduler.config.prediction_type

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        # A model that also predicts its variance puts that in the second half of its channels.
        output = self.unet(x, t, labels).sample[:, : self.shape[0]].to(x.dtype)
        signal, spread = self.levels(t, x)
        if self.predicts == "v_prediction":
            return signal * output + spread * x
        return (x - signal * output) / spread if self.predicts == "sample" else output


@TEACHER_REGISTRY.register(name="diffusers")
class DiffusersTeacher(UNetTeacher):
    """The folder of a diffusers `DDPMPipeline`, with its own noise schedule.

    The model may predict the noise, v or the clean sample.

    Args:
        folder: The pipeline's local folder.
        blueprint: Supplied by the task when it loads a checkpoint. No file is then read.

    Raises:
        UserError: If the folder is missing, or its U-Net cannot be loaded.
        ValueError: If it is not a DDPM pipeline that works on pixels.
    """

    def __init__(self, folder: Path, blueprint: dict[str, Any] | None = None) -> None:
        unet, blueprint = (None, blueprint) if blueprint else _load_pipeline(folder)
        super().__init__(blueprint, unet)


def _load_pipeline(folder: Path) -> tuple[Any, dict[str, Any]]:
    diffusers = require("diffusers", extra="diffusion")
    # Early pipelines keep their files at the top, later ones in a subfolder for each part.
    unet_at, scheduler_at = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    unet, _ = hub.load_model(diffusers.UNet2DModel, unet_at, low_cpu_mem_usage=False)
    scheduler_config = json.loads(file_io.read_text(scheduler_at / "scheduler_config.json"))
    if (
        "beta_schedule" not in scheduler_config
        or (folder / "vqvae").is_dir()
        or not unet.config.sample_size
    ):
        raise ValueError(
            f"{folder} is not a DDPM pipeline of diffusers that works on pixels and gives their "
            "sample_size"
        )
    return unet.float(), {"unet": json.loads(unet.to_json_string()), "scheduler": scheduler_config}
