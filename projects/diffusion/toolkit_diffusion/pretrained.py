"""Frozen models from the Hugging Face hub or a folder, for conditioning and for metrics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.utils import UserError, require


def from_pretrained(loader: str, name: str, **options: Any) -> Any:
    """Call `transformers.<loader>.from_pretrained(name)`, without running the model's own code."""
    transformers = require("transformers", extra="diffusion")
    try:
        return getattr(transformers, loader).from_pretrained(
            name, trust_remote_code=False, **options
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"Cannot load the pretrained model {name}: {reason} Give a Hugging Face name or the "
            "folder of a saved model."
        ) from None


def frozen_model(name: str, tower: str) -> Any:
    """Load a model frozen and in eval mode, keeping only `tower` of CLIP or the encoder of T5."""
    model = from_pretrained("AutoModel", name, dtype=torch.float32)
    if getattr(model.config, "is_encoder_decoder", False):
        model = model.get_encoder()
    return getattr(model, tower, model).eval().requires_grad_(False)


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
        processor = from_pretrained("AutoImageProcessor", name)
        self.register_buffer("mean", torch.tensor(processor.image_mean)[:, None, None])
        self.register_buffer("std", torch.tensor(processor.image_std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        images = F.interpolate(images, (self.size, self.size), mode="bicubic", antialias=True)
        pixels = ((images + 1) / 2 - self.mean) / self.std  # a grey channel broadcasts to three
        return self.network(pixels, interpolate_pos_encoding=True).last_hidden_state
