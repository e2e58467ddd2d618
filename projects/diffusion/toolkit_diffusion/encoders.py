"""From a batch to the tokens and the image that condition a network."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import Registry

from .data import Batch
from .pretrained import VisionTransformer, from_pretrained, frozen_model


class Encoder(Protocol):
    """Makes tokens from one entry of a batch. It is frozen, and checkpoints hold only its name."""

    width: int
    reads: Literal["text", "source"]

    def __call__(self, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """The (B, L, width) tokens, and the (B, L) mask of their padding if they have any."""


ENCODER_REGISTRY = Registry("token encoder")
"""Entries return an `Encoder`."""


@ENCODER_REGISTRY.register(name="text")
class TextEncoder:
    """A pretrained language model. Captions are cut off after `max_tokens`."""

    reads = "text"

    def __init__(
        self, model: str = "sentence-transformers/all-MiniLM-L6-v2", max_tokens: int = 77
    ) -> None:
        self.network = frozen_model(model, "text_model")
        self.tokenizer = from_pretrained("AutoTokenizer", model)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.width, self.max_tokens = self.network.config.hidden_size, max_tokens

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


@ENCODER_REGISTRY.register(name="image")
class ImageEncoder:
    """A pretrained vision transformer: its class token and patch tokens at `size` pixels a side."""

    reads = "source"

    def __init__(self, model: str = "facebook/dinov2-small", size: int = 224) -> None:
        self.network = VisionTransformer(model, size)
        self.width = self.network.width

    @torch.no_grad()
    def __call__(self, batch: Batch, device: torch.device) -> tuple[Tensor, None]:
        return self.network.to(device)(batch["source"]), None


ImageCondition = Callable[[Tensor], Tensor]

IMAGE_CONDITION_REGISTRY = Registry("image condition")
"""Entries return a function from source images to what the network sees, at the same size."""


@IMAGE_CONDITION_REGISTRY.register()
def paired() -> ImageCondition:
    """The dataset's source image as it is: image-to-image translation."""
    return lambda images: images


@IMAGE_CONDITION_REGISTRY.register()
def grayscale() -> ImageCondition:
    """The mean of the channels: colourisation."""
    return lambda images: images.mean(dim=1, keepdim=True)


@IMAGE_CONDITION_REGISTRY.register()
def low_resolution(image_size: tuple[int, int], factor: int = 4) -> ImageCondition:
    """The image shrunk by `factor` and enlarged again: super-resolution."""
    if not 2 <= factor <= min(image_size):
        raise ValueError(f"factor must be from 2 to {min(image_size)}, got {factor}")
    return lambda images: F.interpolate(F.avg_pool2d(images, factor), image_size, mode="bilinear")


# `none` lets a config switch off what its base has switched on.
ENCODER_REGISTRY.register(lambda: None, name="none")
IMAGE_CONDITION_REGISTRY.register(lambda: None, name="none")
