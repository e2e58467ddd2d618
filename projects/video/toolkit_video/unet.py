"""Inflation: a diffusers `UNet2DConditionModel` becomes a model of clips."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .layers import Fold, HintedConv3d, PseudoConv3d, SpaceTimeBlock

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "_class_name": ("UNet2DConditionModel",),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "mid_block_type": ("UNetMidBlock2DCrossAttn",),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    "addition_embed_type": (None,),
    "class_embed_type": (None,),
    "num_class_embeds": (None,),
    "encoder_hid_dim": (None,),
    "time_cond_proj_dim": (None,),
    "attention_type": ("default",),
    "only_cross_attention": (False,),
    "dual_cross_attention": (False,),
    "center_input_sample": (False,),
}


def check_config(config: Mapping[str, Any]) -> None:
    """Raise ValueError if a U-Net with this diffusers config cannot be inflated."""
    for key, allowed in _SUPPORTED.items():
        value = config.get(key, allowed[0])
        for item in value if isinstance(value, list | tuple) else [value]:
            if item not in allowed:
                raise ValueError(
                    f"{key} is {item!r}, but only {' or '.join(map(repr, allowed))} is supported. "
                    "Use a model with the layout of Stable Diffusion 1 or 2."
                )
    given, channels = config.get("in_channels", 4), config.get("out_channels", 4)
    if given not in (channels, 2 * channels + 1):
        raise ValueError(
            f"in_channels is {given}. Use a text-to-image model ({channels}) or an inpainting "
            f"model ({2 * channels + 1})."
        )


def frame_by_frame(model: Denoiser) -> Denoiser:
    """Wrap `model` to take clips, whose frames it gets as one batch of images."""

    def denoise(x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        frames = x.shape[2]
        repeated = (value.repeat_interleave(frames, dim=0) for value in (timesteps, text))
        output = model(x.transpose(1, 2).flatten(0, 1), *repeated)
        return output.unflatten(0, (-1, frames)).transpose(1, 2)

    return denoise


def is_temporal(name: str) -> bool:
    """Whether inflation added the tensor of this name."""
    return "temporal" in name


class VideoUNet(nn.Module):
    """A 2-D U-Net with added pseudo-3D convolutions and temporal attention.

    Until it is trained, it gives the 2-D model's output for each frame.

    Args:
        unet: A `UNet2DConditionModel` of diffusers. It is changed in place.
        temporal: If False, no layers are added, and frames are treated as separate images.

    Attributes:
        channels: The number of channels C of a latent frame.
        inflated: Whether the model has temporal layers.

    Raises:
        ValueError: If the U-Net does not have the layout of Stable Diffusion 1 or 2.
    """

    def __init__(self, unet: Any, temporal: bool = True) -> None:
        super().__init__()
        check_config(unet.config)
        self.unet = unet
        self.channels: int = unet.config.out_channels
        self.inflated = temporal
        self._base_channels: int = unet.config.in_channels
        self._fold = Fold()
        if temporal:
            self._inflate()

    def _inflate(self) -> None:
        for path, module in list(self.unet.named_modules()):
            parent, _, name = path.rpartition(".")
            if path == "conv_in" and self._base_channels == self.channels:
                self.unet.conv_in = HintedConv3d(module, self._fold, self.channels + 1)
            elif isinstance(module, nn.Conv2d) and name not in ("proj_in", "proj_out"):
                self.unet.set_submodule(path, PseudoConv3d(module, self._fold))
            elif parent.endswith(".transformer_blocks"):
                self.unet.set_submodule(path, SpaceTimeBlock(module, self._fold))

    def forward(self, x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        """Predict the noise or velocity of each frame.

        Args:
            x: The noisy latents, mask and hint, concatenated as (B, 2C + 1, F, H, W). Images, which
                have no F axis, skip every temporal layer.
            timesteps: Each clip's noise level (B,), as an index into the schedule.
            text: The captions' states (B, tokens, width).

        Returns:
            The prediction (B, C, F, H, W), or (B, C, H, W) for images.
        """
        if x.ndim == 4:
            return self._run(x, timesteps, text, None)
        run = functools.partial(self._run, frames=x.shape[2] if self.inflated else None)
        return frame_by_frame(run)(x, timesteps, text)

    def _run(self, x: Tensor, timesteps: Tensor, text: Tensor, frames: int | None) -> Tensor:
        self._fold.frames = frames
        x = x[:, : self._base_channels] if frames is None else x
        x = x.contiguous(memory_format=torch.channels_last)
        output: Tensor = self.unet(x, timesteps, text, return_dict=False)[0]
        if not torch.compiler.is_compiling() and output.requires_grad:
            # Activation checkpointing reruns layers during the backward pass, possibly after a clip
            # of another length has gone through the model. Restore the length first.
            output.register_hook(lambda _: setattr(self._fold, "frames", frames))
        return output

    def split_state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the state dict that diffusers' 2-D model loads, and that of the added tensors."""
        state = self.unet.state_dict()
        temporal = {name: state.pop(name) for name in list(state) if is_temporal(name)}
        return state, temporal

    def freeze_spatial(self, dtype: torch.dtype = torch.float32) -> None:
        """Freeze the 2-D layers, and store their convolutions and linear layers as `dtype`."""
        for path, module in self.unet.named_modules():
            for name, parameter in module.named_parameters(path, recurse=False):
                if not is_temporal(name):
                    parameter.requires_grad_(False)
                    if isinstance(module, nn.Conv2d | nn.Linear):
                        parameter.data = parameter.data.to(dtype)
