"""The models that a config can name. Both are given the task's `base`."""

from toolkit.config import CfgNode, Count
from toolkit.modeling import MODEL_REGISTRY, pretrained_weights_wanted
from toolkit.utils import UserError

from .base import Base, diffusers, load_unet
from .unet import VideoUNet

_GROUPS = 8


@MODEL_REGISTRY.register()
def inflated_unet(cfg: CfgNode, base: Base, temporal: bool = True) -> VideoUNet:
    """The U-Net of `VIDEO.BASE`, with temporal layers added.

    Args:
        cfg: The run's config, which the task supplies.
        base: The description of `VIDEO.BASE`, which the task supplies.
        temporal: If false, no temporal layers are added, and the result is an image model.

    Raises:
        UserError: If `VIDEO.BASE` is empty, or if its weights cannot be loaded.
    """
    if not cfg.VIDEO.BASE:
        raise UserError("VIDEO.BASE is empty. Set it to the folder of the model to inflate.")
    if pretrained_weights_wanted():
        return load_unet(cfg.VIDEO.BASE, temporal)
    return VideoUNet(diffusers().UNet2DConditionModel.from_config(base.unet), temporal)


@MODEL_REGISTRY.register()
def small_unet(
    cfg: CfgNode,
    base: Base,
    widths: tuple[Count, ...] = (16, 32, 48),
    layers: Count = 1,
    heads: Count = 2,
    temporal: bool = True,
) -> VideoUNet:
    """A new, randomly initialised U-Net for pixels, with transformers at its deepest level.

    Args:
        cfg: The run's config, which the task supplies.
        base: Gives the number of channels and the text width. The task supplies it.
        widths: The number of channels at each level. Each must be a multiple of 8 and of `heads`.
        layers: The number of residual blocks at each level.
        heads: The number of attention heads.
        temporal: If false, no temporal layers are added, and the result is an image model.

    Raises:
        UserError: If `VIDEO.BASE` is set, because this model would ignore it.
        ValueError: If a width is not such a multiple.
    """
    if cfg.VIDEO.BASE:
        raise UserError("small_unet would ignore VIDEO.BASE. Set MODEL.NAME inflated_unet.")
    if not widths or any(width % _GROUPS or width % heads for width in widths):
        raise ValueError(f"widths must be multiples of {_GROUPS} and of heads")
    plain_levels = len(widths) - 1
    unet = diffusers().UNet2DConditionModel(
        in_channels=base.channels,
        out_channels=base.channels,
        block_out_channels=widths,
        down_block_types=["DownBlock2D"] * plain_levels + ["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"] + ["UpBlock2D"] * plain_levels,
        layers_per_block=layers,
        attention_head_dim=heads,  # despite its name, the number of heads
        cross_attention_dim=base.text_width,
        norm_num_groups=_GROUPS,
    )
    return VideoUNet(unet, temporal)
