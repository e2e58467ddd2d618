"""The pretrained diffusion models that HSIVI learns from, all seen as noise predictors."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.engine import load_task
from toolkit.utils import Registry
from toolkit_diffusion import Condition, DiffusionTask, build_denoiser, per_sample

Blueprint = dict[str, Any]
Schedule = Literal["linear", "cosine"]

TEACHER_REGISTRY = Registry("teacher")
"""The choices for `HSIVI.TEACHER`. Entries are subclasses of `Teacher`.

An entry that reads files should also take the argument `blueprint`; see `Teacher`.
"""


def alpha_bars(schedule: Schedule = "linear", steps: int = 1000) -> Tensor:
    """The share of the variance that is still signal after each of `steps` steps, in float64."""
    if schedule == "linear":
        betas = torch.linspace(1e-4, 0.02, steps, dtype=torch.double)
    else:
        progress = torch.linspace(0, 1, steps + 1, dtype=torch.double)
        signal = torch.cos((progress + 0.008) / 1.008 * torch.pi / 2) ** 2
        betas = (1 - signal[1:] / signal[:-1]).clamp(max=0.999)
    return (1 - betas).cumprod(0)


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

    def __init__(
        self, schedule: Tensor, shape: tuple[int, ...], classes: Iterable[str] = ()
    ) -> None:
        super().__init__()
        self.alpha_bars = nn.Buffer(schedule.float(), persistent=False)
        self.shape = shape
        self.classes = list(classes)
        self.blueprint: Blueprint = {}

    def levels(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return a and s at the times `t` (B,), shaped to broadcast against the batch `like`."""
        alpha_bar = per_sample(self.alpha_bars[t], like)
        return alpha_bar.sqrt(), (1 - alpha_bar).sqrt()

    def student(self) -> nn.Module:
        """Return a trainable network for phi or f. By default it is a copy of the teacher."""
        return copy.deepcopy(self).requires_grad_()


@TEACHER_REGISTRY.register("karras")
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
        schedule: Schedule = "linear",
        steps: int = 1000,
        blueprint: Blueprint | None = None,
    ) -> None:
        weights = {}
        if not blueprint:
            task = _load_diffusion(checkpoint, guidance)
            blueprint = task.blueprint | {"classes": task.classes}
            weights = task.model.state_dict()
        facts = blueprint["facts"]
        shape = facts["in_channels"], *facts["image_size"]
        super().__init__(alpha_bars(schedule, steps), shape, blueprint["classes"])
        # The task's own denoiser would go on following that task's choice of memory layout.
        self.denoiser = build_denoiser(cfg, blueprint)
        self.guidance = guidance
        self.blueprint = blueprint
        if weights:
            self.denoiser.load_state_dict(weights)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        signal, spread = self.levels(t, x)
        denoise = self.denoiser.guided(Condition(labels), self.guidance)
        return (x - signal * denoise(x / signal, (spread / signal).flatten())) / spread

    def student(self) -> nn.Module:
        student: Any = super().student()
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
