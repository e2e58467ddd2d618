"""Frozen pretrained models that turn captions and images into tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import Count
from toolkit.modeling import hub
from toolkit.utils import Registry, require

from .data import Batch

ENCODER_REGISTRY = Registry("token encoder")
"""The choices for `DIFFUSION.ENCODER`, which makes tokens for cross-attention.

An entry returns an object with the attributes `width`, the size of a token, and `reads`, which is
`text` or `source`. Called with a `Batch` and a device, that object returns tokens (B, L, width) and
either a padding mask (B, L) or None. It is frozen, so checkpoints hold only its name.
"""


def _load_frozen(name: str, tower: str, processor: str) -> tuple[Any, Any]:
    """Return a frozen model, and its `processor`, which names an Auto class of transformers.

    Only `tower` of CLIP is kept, and only the encoder of T5.
    """
    library = require("transformers", extra="diffusion")
    model, _ = hub.load_model(library.AutoModel, name, _is_unused, dtype=torch.float32)
    if getattr(model.config, "is_encoder_decoder", False):
        model = model.get_encoder()
    model = getattr(model, tower, model).eval().requires_grad_(False)
    return model, hub.load(getattr(library, processor), name)


def _is_unused(tensor: str) -> bool:
    return "pooler" in tensor or tensor.startswith("decoder.")


@ENCODER_REGISTRY.register("text")
class TextEncoder:
    """Encodes captions with a frozen pretrained language model.

    Args:
        model: A Hugging Face model's name or folder.
        max_tokens: Captions are cut off after this many tokens.

    Raises:
        UserError: If the model cannot be loaded.
    """

    reads = "text"

    def __init__(
        self, model: str = "sentence-transformers/all-MiniLM-L6-v2", max_tokens: int = 77
    ) -> None:
        self.network, self.tokenizer = _load_frozen(model, "text_model", "AutoTokenizer")
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.width = self.network.config.hidden_size
        self.max_tokens = max_tokens

    @torch.no_grad()
    def __call__(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor]:
        encoded = self.tokenizer(
            list(batch["text"]),
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=self.max_tokens,
            return_tensors="pt",
        ).to(device)
        output = self.network.to(device)(encoded.input_ids, attention_mask=encoded.attention_mask)
        return output.last_hidden_state, encoded.attention_mask == 0


@ENCODER_REGISTRY.register("image")
class ImageEncoder:
    """Encodes source images as the class token and patch tokens of a frozen vision transformer.

    The model may be DINOv2, CLIP or a ViT. Token 0 is the class token.

    Args:
        model: A Hugging Face model's name or folder.
        size: Images are stretched to a square with this side, in pixels.

    Raises:
        UserError: If the model cannot be loaded.
        ValueError: If the model is not a vision transformer, or if `size` is not a multiple of its
            patch size.
    """

    reads = "source"

    def __init__(self, model: str = "facebook/dinov2-small", size: Count = 224) -> None:
        self.network, processor = _load_frozen(model, "vision_model", "AutoImageProcessor")
        patch = getattr(self.network.config, "patch_size", None)
        if patch is None:
            raise ValueError(f"{model} is not a vision transformer")
        if size % patch:
            raise ValueError(f"size must be a multiple of {patch}, the patch size of {model}")
        self.size = size
        self.width = self.network.config.hidden_size
        self.statistics = torch.tensor([processor.image_mean, processor.image_std])

    @torch.no_grad()
    def __call__(self, batch: Batch, device: torch.device) -> tuple[Tensor, None]:
        images = F.interpolate(batch["source"], self.size, mode="bicubic", antialias=True)
        mean, std = self.statistics.to(device, non_blocking=True)[:, :, None, None]
        pixels = ((images + 1) / 2 - mean) / std  # A grey channel broadcasts to three.
        output = self.network.to(device)(pixels, interpolate_pos_encoding=True)
        return output.last_hidden_state, None


@ENCODER_REGISTRY.register("none")
def no_encoder() -> None:
    """Conditions on no tokens, which switches off an encoder that a base config has set."""
