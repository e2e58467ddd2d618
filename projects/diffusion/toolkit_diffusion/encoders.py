"""Components that turn a batch into the tokens and the image that condition a network."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.modeling import hub
from toolkit.utils import Registry

from .data import Batch
from .pretrained import VisionTransformer, frozen_model, library

ENCODER_REGISTRY = Registry("token encoder")
"""The choices for `DIFFUSION.ENCODER`, which makes tokens for cross-attention.

An entry returns an object with the attributes `width`, the size of a token, and `reads`, which is
`text` or `source`. Called with a `Batch` and a device, that object returns tokens (B, L, width) and
either a padding mask (B, L) or None. It is frozen, so checkpoints hold only its name.
"""


@ENCODER_REGISTRY.register(name="text")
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
        self.network = frozen_model(model, "text_model")
        self.tokenizer = hub.load(library().AutoTokenizer, model)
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
    """Encodes source images as the class token and patch tokens of a frozen vision transformer.

    Args:
        model: A Hugging Face model's name or folder.
        size: Images are stretched to a square with this side, in pixels.

    Raises:
        UserError: If the model cannot be loaded.
        ValueError: If the model is not a vision transformer, or if `size` is not a multiple of its
            patch size.
    """

    reads = "source"

    def __init__(self, model: str = "facebook/dinov2-small", size: int = 224) -> None:
        self.network = VisionTransformer(model, size)
        self.width = self.network.width

    @torch.no_grad()
    def __call__(self, batch: Batch, device: torch.device) -> tuple[Tensor, None]:
        return self.network.to(device)(batch["source"]), None


ImageCondition = Callable[[Tensor], Tensor]

IMAGE_CONDITION_REGISTRY = Registry("image condition")
"""The choices for `DIFFUSION.IMAGE_CONDITION`, an image that is concatenated to the input.

An entry returns a function from source images (B, C, H, W) in [-1, 1] to the images that the
network sees. These keep the height and width, but may have another number of channels.
"""


@IMAGE_CONDITION_REGISTRY.register()
def paired() -> ImageCondition:
    """Conditions on the dataset's source image unchanged, for image-to-image translation."""
    return lambda images: images


@IMAGE_CONDITION_REGISTRY.register()
def grayscale() -> ImageCondition:
    """Conditions on the mean of the image's channels, for colourisation."""
    return lambda images: images.mean(dim=1, keepdim=True)


@IMAGE_CONDITION_REGISTRY.register()
def low_resolution(image_size: tuple[int, int], factor: int = 4) -> ImageCondition:
    """Conditions on the image shrunk by `factor` and enlarged again, for super-resolution.

    Args:
        image_size: The images' height and width. The task supplies it.
        factor: The factor by which each side is shrunk.

    Raises:
        ValueError: If `factor` is below 2 or above the images' shorter side.
    """
    if not 2 <= factor <= min(image_size):
        raise ValueError(f"factor must be from 2 to {min(image_size)}, got {factor}")
    return lambda images: F.interpolate(F.avg_pool2d(images, factor), image_size, mode="bilinear")


@ENCODER_REGISTRY.register(name="none")
def no_encoder() -> None:
    """Conditions on no tokens, which switches off an encoder that a base config has set."""


@IMAGE_CONDITION_REGISTRY.register(name="none")
def no_image_condition() -> None:
    """Conditions on no image, which switches off a condition that a base config has set."""
