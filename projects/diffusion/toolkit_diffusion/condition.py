"""The inputs that a network gets besides the noisy image and its noise level."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import Registry, Size


@dataclass(frozen=True)
class Condition:
    """The conditions of a batch of B samples. A condition that is None takes its null value.

    Attributes:
        labels: Class indices (B,). The null value is -1, which means "no class".
        image: An image (B, C, H, W) that is concatenated to the input's channels. The null value is
            zeros.
        tokens: Tokens (B, L, width) for cross-attention. The null value is no tokens at all.
        padding: A mask (B, L) that is true or 1 where a token is padding.
        augmentation: A description (B, 9) of how the image was augmented. Zeros mean no change.
    """

    labels: Tensor | None = None
    image: Tensor | None = None
    tokens: Tensor | None = None
    padding: Tensor | None = None
    augmentation: Tensor | None = None

    @property
    def can_guide(self) -> bool:
        """Whether there are labels, an image or tokens, without which guidance has no effect."""
        return any(part is not None for part in (self.labels, self.image, self.tokens))

    def dropped(self, where: Tensor) -> "Condition":
        """Return a copy that has the null condition in the rows where the mask `where` (B,) is set.

        `augmentation` is kept, because it describes the target image, which has not changed.
        """
        changes = {}
        if self.labels is not None:
            changes["labels"] = self.labels.masked_fill(where, -1)
        if self.image is not None:
            changes["image"] = self.image.masked_fill(where[:, None, None, None], 0)
        if self.tokens is not None:
            hidden = where[:, None].expand(self.tokens.shape[:2])
            changes["padding"] = hidden if self.padding is None else hidden | self.padding.bool()
        return replace(self, **changes)


NO_CONDITION = Condition()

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
def low_resolution(image_size: Size, factor: int = 4) -> ImageCondition:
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


@IMAGE_CONDITION_REGISTRY.register("none")
def no_image_condition() -> None:
    """Conditions on no image, which switches off a condition that a base config has set."""
