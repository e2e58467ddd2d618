"""Inflation: a diffusers `UNet2DConditionModel` becomes a model of clips."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.utils import Settings

from .layers import Fold, PseudoConv3d, SpaceTimeBlock

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]

_SUPPORTED: dict[str, tuple[object, ...]] = {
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


def check_config(config: Settings) -> None:
    """Raise ValueError if a U-Net with this diffusers config cannot be inflated."""
    for key, allowed in _SUPPORTED.items():
        value = config.get(key, allowed[0])
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if item not in allowed:
                raise ValueError(
                    f"{key} is {item!r}, but only {' or '.join(map(repr, allowed))} is supported. "
                    "Use a model with the layout of Stable Diffusion 1 or 2."
                )
    given = config.get("in_channels", 4)
    channels = config.get("out_channels", 4)
    if given not in (channels, 2 * channels + 1):
        raise ValueError(
            f"in_channels is {given}. Use a text-to-image model ({channels}) or an inpainting "
            f"model ({2 * channels + 1})."
        )


def frame_by_frame(model: Denoiser) -> Denoiser:
    """Wrap `model` to take clips too, whose frames it gets as one batch of images."""

    def denoise(x: Tensor, timesteps: Tensor, text: Tensor) -> Tensor:
        if x.ndim == 4:
            return model(x, timesteps, text)
        frames = x.shape[2]
        repeated = (value.repeat_interleave(frames, dim=0) for value in (timesteps, text))
        output = model(x.transpose(1, 2).flatten(0, 1), *repeated)
        return output.unflatten(0, (-1, frames)).transpose(1, 2)

    return denoise


class VideoUNet(nn.Module):
    """A 2-D U-Net with added pseudo-3D convolutions and temporal attention.

    Until it is trained, it gives the 2-D model's output for each frame.

    Args:
        unet: A `UNet2DConditionModel` of diffusers. It is changed in place.
        temporal: If False, no layers are added, and frames are treated as separate images.

    Attributes:
        inflated: Whether the model has temporal layers.

    Raises:
        ValueError: If the U-Net does not have the layout of Stable Diffusion 1 or 2.
    """

    def __init__(self, unet: Any, temporal: bool = True) -> None:
        super().__init__()
        check_config(unet.config)
        self.unet = unet
        self.inflated = temporal
        self._fold = Fold()
        if not temporal:
            return
        hint_channels = 2 * unet.config.out_channels + 1 - unet.config.in_channels
        for path, module in list(unet.named_modules()):
            parent, _, name = path.rpartition(".")
            if isinstance(module, nn.Conv2d) and name not in ("proj_in", "proj_out"):
                added = hint_channels if path == "conv_in" else 0
                unet.set_submodule(path, PseudoConv3d(module, self._fold, added))
            elif parent.endswith(".transformer_blocks"):
                unet.set_submodule(path, SpaceTimeBlock(module, self._fold))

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
        frames = self._fold.frames = x.shape[2] if x.ndim == 5 and self.inflated else 0

        def run(*inputs: Tensor) -> Tensor:
            return self.unet(*inputs, return_dict=False)[0]

        x = x if frames else x[:, : self.unet.conv_in.in_channels]
        output = frame_by_frame(run)(x, timesteps, text)
        if not torch.compiler.is_compiling() and output.requires_grad:
            # Activation checkpointing reruns layers during the backward pass, possibly after a clip
            # of another length has gone through the model. Restore the length first.
            output.register_hook(lambda _: setattr(self._fold, "frames", frames))
        return output

    def split_state(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return the state dict that diffusers' 2-D model loads, and that of the added tensors."""
        state = self.unet.state_dict()
        temporal = {name: state.pop(name) for name in list(state) if "temporal" in name}
        return state, temporal

    def freeze_spatial(self, dtype: torch.dtype = torch.float32) -> None:
        """Freeze the 2-D layers, and store their convolutions and linear layers as `dtype`."""
        for path, module in self.unet.named_modules():
            for name, parameter in module.named_parameters(path, recurse=False):
                if "temporal" not in name:
                    parameter.requires_grad_(False)
                    if isinstance(module, nn.Conv2d | nn.Linear):
                        parameter.data = parameter.data.to(dtype)
