"""Reading and writing model folders in the layout of diffusers.

An inflated folder is an ordinary 2-D one plus `unet/temporal.safetensors`.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.modeling import hub
from toolkit.utils import Settings, UserError, file_io, require

from .unet import VideoUNet, check_config

TEMPORAL_FILE = "unet/temporal.safetensors"
PIXELS_FILE = "pixels.json"
ENCODER_PARTS = ("vae", "text_encoder", "tokenizer")


class Base(NamedTuple):
    """Everything about a model folder except its weights, as plain values that checkpoints keep.

    Attributes:
        unet: The U-Net's diffusers config.
        scheduler: The noise scheduler's diffusers config.
        pixels: Whether the model works on pixels and fixed word codes, with no VAE or text encoder.
    """

    unet: Settings
    scheduler: Settings
    pixels: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Check a model folder and read its configs.

        Args:
            folder: A 2-D or inflated model folder in the layout of diffusers.

        Raises:
            UserError: If a part is missing or damaged, or if the U-Net cannot be inflated.
        """
        pixels = (folder / PIXELS_FILE).is_file()
        parts = ["unet", "scheduler"]
        if not pixels:
            parts += ENCODER_PARTS
        missing = [f"{part}/" for part in parts if not (folder / part).is_dir()]
        if missing:
            problem = f"lacks {', '.join(missing)}" if folder.is_dir() else "is not a folder"
            raise UserError(
                f"The base model {folder} {problem}. Give a whole model folder in the layout of "
                "diffusers, such as a download of Stable Diffusion 1.5."
            )
        unet = read_json(folder / "unet/config.json")
        try:
            check_config(unet)
        except ValueError as error:
            raise UserError(f"{folder / 'unet/config.json'}: {error}") from None
        return cls(unet, read_json(folder / "scheduler/scheduler_config.json"), pixels)

    @classmethod
    def for_pixels(cls, channels: int) -> Self:
        """Return the base of a new model that works on frames with this many `channels`."""
        unet = {"out_channels": channels, "cross_attention_dim": 32}
        # A briefly trained model is stable at high noise if it predicts the velocity, but not if
        # it predicts the noise.
        scheduler = {
            "_class_name": "DDIMScheduler",
            "beta_schedule": "squaredcos_cap_v2",
            "num_train_timesteps": 1000,
            "prediction_type": "v_prediction",
            "timestep_spacing": "trailing",
        }
        return cls(unet, scheduler, pixels=True)

    @property
    def channels(self) -> int:
        """The number of channels of a latent frame, or of a frame for a model of pixels."""
        return self.unet.get("out_channels", 4)

    @property
    def text_width(self) -> int:
        """The size of a text token, as cross-attention reads it."""
        return self.unet.get("cross_attention_dim", 1280)


def diffusers() -> Any:
    """Import diffusers, which importing this project does not do."""
    return require("diffusers", extra="video")


def read_json(path: Path, kind: type = dict) -> Any:
    with suppress(json.JSONDecodeError):
        content = json.loads(file_io.read_text(path))
        if isinstance(content, kind):
            return content
    raise UserError(f"{path} is not valid JSON that holds a {kind.__name__}. Restore the file.")


def weight_files(folder: Path) -> list[Path]:
    """Return the weights to load from `folder`, preferring safetensors, then full precision."""
    for suffix in "safetensors", "bin":
        files = sorted(folder.glob(f"*model*.{suffix}"))
        plain = [file for file in files if "." not in file.stem]
        chosen = plain or [file for file in files if ".fp16" in file.stem]
        if chosen:
            return chosen
    raise UserError(f"{folder} holds no weights (.safetensors or .bin). Download them again.")


def load_part(model_class: object, folder: Path) -> Any:
    """Load a diffusers or transformers model in float32."""
    first = weight_files(folder)[0]
    model, _ = hub.load_model(
        model_class,
        folder.absolute(),
        variant="fp16" if ".fp16" in first.stem else None,
        use_safetensors=first.suffix == ".safetensors",
    )
    return model.float()


def load_unet(folder: str | Path, temporal: bool = True) -> VideoUNet:
    """Load the U-Net of a model folder, in float32.

    Args:
        folder: A 2-D or inflated model folder. A 2-D model gets new temporal layers.
        temporal: If False, only the 2-D part is loaded, and no temporal layers are added.

    Raises:
        UserError: If the weights are missing or damaged, or if the temporal weights were made for
            another U-Net.
        ValueError: If the U-Net is of a kind that cannot be inflated.
    """
    folder = Path(folder)
    model = VideoUNet(load_part(diffusers().UNet2DConditionModel, folder / "unet"), temporal)
    path = folder / TEMPORAL_FILE
    if temporal and path.exists():
        state = read_checkpoint(path)
        shapes = {name: tensor.shape for name, tensor in model.split_state()[1].items()}
        if shapes != {name: tensor.shape for name, tensor in state.items()}:
            raise UserError(
                f"{path} was made for another U-Net. Restore it, or remove it to inflate afresh."
            )
        model.unet.load_state_dict(state, strict=False)
    return model


def save_folder(
    folder: Path,
    model: VideoUNet,
    base: Base,
    source: Path | None = None,
    temporal: bool = True,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write a whole model folder atomically, so that a failure leaves nothing behind.

    Args:
        folder: The folder to create. If it exists, it must be empty.
        model: The U-Net to save.
        base: Provides the scheduler's config, and says whether the model works on pixels.
        source: The model folder from which to copy the VAE, text encoder and tokenizer. A model of
            pixels has none of these.
        temporal: If False, the temporal tensors are left out.
        dtype: The type in which the U-Net's weights are stored.

    Raises:
        UserError: If `folder` is not empty, or if `source` is incomplete.
    """
    save_file = require("safetensors.torch", extra="video").save_file
    spatial, added = model.split_state()
    states = {"unet/diffusion_pytorch_model.safetensors": spatial}
    if temporal and added:
        states[TEMPORAL_FILE] = added
    with file_io.new_folder(folder) as draft:
        model.unet.save_config(draft / "unet")
        for name, state in states.items():
            tensors = {key: value.to("cpu", dtype).contiguous() for key, value in state.items()}
            save_file(tensors, draft / name, metadata={"format": "pt"})
        file_io.write_text(draft / "scheduler/scheduler_config.json", json.dumps(base.scheduler))
        if base.pixels:
            file_io.write_text(draft / PIXELS_FILE, '{"frames": "pixels", "text": "word codes"}')
        elif source:
            _copy_encoders(source, draft)


def _copy_encoders(source: Path, target: Path) -> None:
    Base.read(source)
    # This file lets diffusers open the folder as a pipeline. It may name further parts.
    listing = source / "model_index.json"
    index = read_json(listing) if listing.is_file() else {}
    parts = {name for name, entry in index.items() if isinstance(entry, list)}
    for part in parts.union(ENCODER_PARTS) - {"unet", "scheduler"}:
        if (source / part).is_dir():
            shutil.copytree(source / part, target / part)
        else:
            index[part] = None, None
    if index:
        file_io.write_text(target / listing.name, json.dumps(index, indent=2))
