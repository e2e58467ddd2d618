"""The U-Nets of ddpm-torch and improved-diffusion, as diffusers' `UNet2DModel`.

Each tensor is renamed, and the network's widths and depths are then read from the shapes. A tensor
that is missing, left over or misshapen raises ValueError.
"""

import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import require

Weights = Mapping[str, Tensor]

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


def from_ddpm_torch(weights: Weights, size: int) -> Any:
    """The network of a ddpm-torch state dict, for images of `size` pixels a side."""
    levels = _count(weights, r"downsamples\.level_(\d+)\.")

    def rename(module: str) -> str:
        if found := re.fullmatch(r"middle\.(\d)\.(\w+)", module):
            return "mid_block." + _DDPM_TORCH_LAYERS[found[2]].format(int(found[1]) // 2)
        if found := re.fullmatch(r"(down|up)samples\.level_(\d+)\.(\d+)(?:\.[01])?\.?(.*)", module):
            way, level, index, layer = found.groups()
            block = int(level) if way == "down" else levels - 1 - int(level)
            own = _DDPM_TORCH_LAYERS[layer].format(index) if layer else f"{way}samplers.0.conv"
            return f"{way}_blocks.{block}.{own}"
        return _DDPM_TORCH_PARTS[module]

    options = {"downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1}
    return _assemble(_renamed(weights, rename, heads=1), size, **options)


def from_improved_diffusion(weights: Weights, size: int, heads: int = 4) -> Any:
    """The network of an improved-diffusion state dict, with `heads` in each attention layer."""
    halving = [name for name in weights if name.endswith(".op.weight")]
    per_level = max(_count(weights, r"output_blocks\.(\d+)\.") // (len(halving) + 1), 1)

    def rename(module: str) -> str:
        if module in _IMPROVED_PARTS:
            return _IMPROVED_PARTS[module]
        if found := re.fullmatch(r"middle_block\.(\d)\.(.+)", module):
            return "mid_block." + _IMPROVED_LAYERS[found[2]].format(int(found[1]) // 2)
        if found := re.fullmatch(r"(in|out)put_blocks\.(\d+)\.\d\.(.+)", module):
            # The first of the input blocks is the input convolution, so skip it when counting.
            down = found[1] == "in"
            block, index = divmod(int(found[2]) - down, per_level)
            own = _IMPROVED_LAYERS[found[3]].format(index)
            return f"{'down' if down else 'up'}_blocks.{block}.{own}"
        raise KeyError(module)

    unet = _assemble(_renamed(weights, rename, heads), size)
    set_heads(unet, heads)
    return unet


def set_heads(unet: Any, heads: int) -> None:
    """Give each attention layer `heads` heads. diffusers' config can fix only their width."""
    for module in unet.modules():
        if hasattr(module, "to_q"):
            module.heads, module.scale = heads, (module.to_q.out_features // heads) ** -0.5


def _count(weights: Weights, pattern: str) -> int:
    """One more than the highest number that `pattern` captures at the start of a name."""
    return max(
        (int(found[1]) + 1 for name in weights if (found := re.match(pattern, name))), default=0
    )


def _renamed(weights: Weights, rename: Callable[[str], str], heads: int) -> dict[str, Tensor]:
    """Rename the tensors, and split each joint qkv projection into three.

    The rows of a joint projection are ordered by head first, and then by query, key and value.
    """
    renamed = {}
    for name, tensor in weights.items():
        module, _, kind = name.rpartition(".")
        try:
            module = rename(module)
        except KeyError:
            raise ValueError(f"it has the unknown tensor {name}") from None
        if module.endswith((".qkv", ".to_out.0")) and tensor.ndim > 2:
            tensor = tensor.flatten(1)  # a 1×1 convolution becomes a linear layer
        if module.endswith(".qkv"):
            if heads < 1 or len(tensor) % (3 * heads):
                raise ValueError(f"{name} does not divide among {heads} heads")
            for letter, part in zip(
                "qkv", tensor.unflatten(0, (heads, 3, -1)).unbind(1), strict=True
            ):
                renamed[f"{module.removesuffix('qkv')}to_{letter}.{kind}"] = part.flatten(0, 1)
        else:
            renamed[f"{module}.{kind}"] = tensor
    return renamed


def _assemble(weights: Weights, size: int, **options: Any) -> Any:
    try:
        config = _read_config(weights)
    except KeyError as error:
        raise ValueError(f"it has no tensor for diffusers' {error.args[0]}") from None
    with torch.device("meta"):
        unet = require("diffusers", extra="diffusion").UNet2DModel(size, **config, **options)
    # Copy the tensors, because query, key and value would otherwise share one storage.
    own = {name: tensor.detach().float().clone() for name, tensor in weights.items()}
    try:
        unet.load_state_dict(own, assign=True)
    except RuntimeError as error:
        raise ValueError(textwrap.shorten(str(error), 400)) from None
    return unet


def _read_config(weights: Weights) -> dict[str, Any]:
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
