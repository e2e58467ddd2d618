"""The teachers of the paper, read from the checkpoints that their authors publish."""

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from toolkit.checkpoint import read_checkpoint
from toolkit.utils import UserError

from .conversion import Weights, from_ddpm_torch, from_improved_diffusion
from .teachers import TEACHER_REGISTRY, UNetTeacher

Schedule = Literal["linear", "cosine"]
_BETAS = {"linear": "linear", "cosine": "squaredcos_cap_v2"}
_DDPM_TORCH = (
    "a checkpoint of ddpm-torch, such as cifar10_2040.pt: the tensors embed.*, in_conv.*, "
    "downsamples.level_*, middle.*, upsamples.level_* and out_conv.*, under `ema` > `shadow`, "
    "under `model`, or bare (teacher ddpm_torch)"
)
_IMPROVED = (
    "a checkpoint of improved-diffusion, such as imagenet64_uncond_100M_1500K.pt: the bare tensors "
    "time_embed.*, input_blocks.*, middle_block.*, output_blocks.* and out.* (teacher "
    "improved_diffusion)"
)


@TEACHER_REGISTRY.register(name="ddpm_torch")
class DdpmTorchTeacher(UNetTeacher):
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

    def __init__(
        self,
        checkpoint: Path,
        size: int,
        schedule: Schedule = "linear",
        blueprint: dict[str, Any] | None = None,
    ) -> None:
        unet = None if blueprint else _load(checkpoint, size, from_ddpm_torch, _DDPM_TORCH)
        super().__init__(blueprint or _blueprint(unet, schedule), unet)


@TEACHER_REGISTRY.register(name="improved_diffusion")
class ImprovedDiffusionTeacher(UNetTeacher):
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

    def __init__(
        self,
        checkpoint: Path,
        size: int,
        schedule: Schedule = "cosine",
        heads: int = 4,
        blueprint: dict[str, Any] | None = None,
    ) -> None:
        convert = functools.partial(from_improved_diffusion, heads=heads)
        unet = None if blueprint else _load(checkpoint, size, convert, _IMPROVED)
        super().__init__(blueprint or _blueprint(unet, schedule) | {"heads": heads}, unet)


def _blueprint(unet: Any, schedule: Schedule) -> dict[str, Any]:
    config = json.loads(unet.to_json_string())
    return {"unet": config, "scheduler": {"beta_schedule": _BETAS[schedule]}}


def _load(checkpoint: Path, size: int, convert: Callable[[Weights, int], Any], layout: str) -> Any:
    try:
        unet = convert(_weights_in(read_checkpoint(checkpoint)), size)
    except (UserError, ValueError) as error:
        raise UserError(
            f"{checkpoint} does not hold this teacher: {error}. Set HSIVI.TEACHER.ARGS.checkpoint "
            f"to {layout}."
        ) from None
    stride = 2 ** (len(unet.down_blocks) - 1)
    if size < stride or size % stride:
        raise ValueError(f"size must be a multiple of {stride} for the network in {checkpoint}")
    return unet


def _weights_in(state: Mapping[str, Any]) -> Weights:
    average = state.get("ema")
    averaged = average.get("shadow") if isinstance(average, Mapping) else None
    weights = averaged or state.get("model", state)
    if not isinstance(weights, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in weights.items()
    ):
        raise ValueError(f"its entries {', '.join(map(str, list(state)[:5]))} hold no state dict")
    return {name.removeprefix("module."): tensor for name, tensor in weights.items()}
