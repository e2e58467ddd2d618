"""Frozen models from the Hugging Face hub or a folder, for conditioning and for metrics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.modeling import hub
from toolkit.utils import require


def library() -> Any:
    return require("transformers", extra="diffusion")


def frozen_model(name: str, tower: str) -> Any:
    """Load a model frozen and in eval mode, keeping only `tower` of CLIP or the encoder of T5."""
    model, _ = hub.load_model(library().AutoModel, name, _is_unused, dtype=torch.float32)
    if getattr(model.config, "is_encoder_decoder", False):
        model = model.get_encoder()
    return getattr(model, tower, model).eval().requires_grad_(False)


def _is_unused(tensor: str) -> bool:
    return "pooler" in tensor or tensor.startswith("decoder.")


class VisionTransformer(nn.Module):
    """Maps images in [-1, 1] to the (B, L, width) tokens of DINOv2, CLIP or a ViT.

    Images are stretched to `size` pixels a side. Token 0 is the class token.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.size = size
        self.network = frozen_model(name, "vision_model")
        patch = getattr(self.network.config, "patch_size", None)
        if patch is None:
            raise ValueError(f"{name} is not a vision transformer")
        if size < patch or size % patch:
            raise ValueError(f"size must be a multiple of {patch}, the patch size of {name}")
        self.width: int = self.network.config.hidden_size
        processor = hub.load(library().AutoImageProcessor, name)
        self.register_buffer("mean", torch.tensor(processor.image_mean)[:, None, None])
        self.register_buffer("std", torch.tensor(processor.image_std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, (self.size, self.size), mode="bicubic", antialias=True)
        pixels = ((images + 1) / 2 - self.mean) / self.std  # a grey channel broadcasts to three
        return self.network(pixels, interpolate_pos_encoding=True).last_hidden_state
