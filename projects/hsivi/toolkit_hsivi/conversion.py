"""The U-Nets of ddpm-torch and improved-diffusion, in the terms of diffusers' `UNet2DModel`.

Each tensor is renamed, and the network's widths and depths are then read from the shapes. A tensor
that is unknown raises ValueError, and one whose shape is needed but that is missing KeyError.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from toolkit.utils import Settings

Weights = dict[str, Tensor]

_DDPM_TORCH_PARTS = {
    "embed.0": "time_embedding.linear_1",
    "embed.2": "time_embedding.linear_2",
    "in_conv": "conv_in",
    "out_conv.0": "conv_norm_out",
    "out_conv.2": "conv_out",
}
_DDPM_TORCH_LAYERS = {
    "norm1": "resnets.{}.norm1",
    "conv1": "resnets.{}.conv1",
    "fc": "resnets.{}.time_emb_proj",
    "norm2": "resnets.{}.norm2",
    "conv2": "resnets.{}.conv2",
    "skip": "resnets.{}.conv_shortcut",
    "norm": "attentions.{}.group_norm",
    "project_in": "attentions.{}.qkv",
    "project_out": "attentions.{}.to_out.0",
    "": "{way}samplers.0.conv",
}
_IMPROVED_PARTS = {
    "time_embed.0": "time_embedding.linear_1",
    "time_embed.2": "time_embedding.linear_2",
    "label_emb": "class_embedding",
    "input_blocks.0.0": "conv_in",
    "out.0": "conv_norm_out",
    "out.2": "conv_out",
}
_IMPROVED_LAYERS = {
    "in_layers.0": "resnets.{}.norm1",
    "in_layers.2": "resnets.{}.conv1",
    "emb_layers.1": "resnets.{}.time_emb_proj",
    "out_layers.0": "resnets.{}.norm2",
    "out_layers.3": "resnets.{}.conv2",
    "skip_connection": "resnets.{}.conv_shortcut",
    "norm": "attentions.{}.group_norm",
    "qkv": "attentions.{}.qkv",
    "proj_out": "attentions.{}.to_out.0",
    "op": "downsamplers.0.conv",
    "conv": "upsamplers.0.conv",
}


def _ddpm_torch_name(module: str, weights: Weights) -> str:
    """Return diffusers' name for a module in ddpm-torch's `weights`, or raise a KeyError."""
    if found := re.fullmatch(r"middle\.(\d)\.(\w+)", module):
        return "mid_block." + _DDPM_TORCH_LAYERS[found[2]].format(int(found[1]) // 2)
    if found := re.fullmatch(r"(down|up)samples\.level_(\d+)\.(\d+)(?:\.[01])?\.?(.*)", module):
        way, level, index, layer = found.groups()
        if way == "up":  # diffusers numbers these blocks from the deepest.
            level = _count(weights, r"upsamples\.level_(\d+)\.") - 1 - int(level)
        return f"{way}_blocks.{level}." + _DDPM_TORCH_LAYERS[layer].format(index, way=way)
    return _DDPM_TORCH_PARTS[module]


def _improved_name(module: str, weights: Weights) -> str:
    """Return diffusers' name for a module in improved-diffusion's `weights`, or raise KeyError."""
    if found := re.fullmatch(r"middle_block\.(\d)\.(.+)", module):
        return "mid_block." + _IMPROVED_LAYERS[found[2]].format(int(found[1]) // 2)
    if found := re.fullmatch(r"(in|out)put_blocks\.(\d+)\.\d\.(.+)", module):
        levels = 1 + sum(name.endswith(".op.weight") for name in weights)
        per_level = _count(weights, r"output_blocks\.(\d+)\.") // levels or 1
        # The first of the input blocks is the input convolution, so skip it when counting.
        way, skipped = ("down", 1) if found[1] == "in" else ("up", 0)
        block, index = divmod(int(found[2]) - skipped, per_level)
        return f"{way}_blocks.{block}." + _IMPROVED_LAYERS[found[3]].format(index)
    return _IMPROVED_PARTS[module]


class Layout(NamedTuple):
    """One program's checkpoints.

    Attributes:
        rename: Gives diffusers' name for a module.
        options: The arguments of `UNet2DModel` that the shapes do not show.
        description: What the user is told about such a file.
    """

    rename: Callable[[str, Weights], str]
    options: Settings
    description: str


DDPM_TORCH = Layout(
    _ddpm_torch_name,
    {"downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1},
    "a checkpoint of ddpm-torch, such as cifar10_2040.pt: the tensors embed.*, in_conv.*, "
    "downsamples.level_*, middle.*, upsamples.level_* and out_conv.*, under `ema` > `shadow`, "
    "under `model`, or bare (teacher ddpm_torch)",
)
IMPROVED = Layout(
    _improved_name,
    {},
    "a checkpoint of improved-diffusion, such as imagenet64_uncond_100M_1500K.pt: the bare tensors "
    "time_embed.*, input_blocks.*, middle_block.*, output_blocks.* and out.* (teacher "
    "improved_diffusion)",
)


def _count(weights: Weights, pattern: str) -> int:
    """One more than the highest number that `pattern` captures at the start of a name."""
    matches = map(re.compile(pattern).match, weights)
    return max((int(found[1]) + 1 for found in matches if found), default=0)


def convert(weights: Weights, layout: Layout, heads: int) -> Weights:
    """Rename the tensors, and split each joint qkv projection into three.

    The rows of a joint projection are ordered by head first, and then by query, key and value.
    """
    weights = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    renamed = {}
    for name, tensor in weights.items():
        module, _, kind = name.rpartition(".")
        try:
            module = layout.rename(module, weights)
        except KeyError:
            raise ValueError(f"it has the unknown tensor {name}") from None
        if module.endswith((".qkv", ".to_out.0")) and tensor.ndim > 2:
            tensor = tensor.flatten(1)  # a 1×1 convolution becomes a linear layer
        if module.endswith(".qkv"):
            if len(tensor) % (3 * heads):
                raise ValueError(f"{name} does not divide among {heads} heads")
            parts = tensor.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(1, 2)
            for letter, part in zip("qkv", parts, strict=True):
                renamed[f"{module.removesuffix('qkv')}to_{letter}.{kind}"] = part
        else:
            renamed[f"{module}.{kind}"] = tensor
    return renamed


def read_config(weights: Weights) -> Settings:
    """Return the arguments of `UNet2DModel` that the converted `weights` call for."""
    blocks = [f"down_blocks.{i}" for i in range(_count(weights, r"down_blocks\.(\d+)\.") or 1)]
    widths = [len(weights[f"{block}.resnets.0.conv1.weight"]) for block in blocks]
    kinds = ["Attn" if f"{block}.attentions.0.to_q.weight" in weights else "" for block in blocks]
    scale_shift = len(weights["down_blocks.0.resnets.0.time_emb_proj.weight"]) == 2 * widths[0]
    return {
        "in_channels": weights["conv_in.weight"].shape[1],
        "out_channels": len(weights["conv_out.weight"]),
        "block_out_channels": widths,
        "layers_per_block": _count(weights, r"down_blocks\.0\.resnets\.(\d+)\."),
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
        "time_embedding_dim": len(weights["time_embedding.linear_1.weight"]),
        "resnet_time_scale_shift": "scale_shift" if scale_shift else "default",
        "attention_head_dim": None,
        "attn_norm_num_groups": 32,
        "num_class_embeds": len(weights.get("class_embedding.weight", ())) or None,
    }
