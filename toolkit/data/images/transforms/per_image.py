"""Transforms that are called on one image at a time: torchvision's, and a plugin's callables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.data.images.decoding import to_tensor
from toolkit.utils import UserError

# Marks the pixels that come from the original mask. No transform uses this as a fill value.
_ORIGINAL = -12345
_SURELY_UNSCALED = 32


class PerImage:
    """Adapts a callable that takes one C×H×W tensor to the interface that `Pipeline` needs.

    The callable may have two optional attributes. If it has `size`, it is taken to set the output
    size, and receives the image before any resizing. If it has `geometric = False`, it is taken to
    move no pixel, and may be used on a dataset with masks.
    """

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transform = transform
        self.resizes = _sets_size(transform)
        self.geometric = getattr(transform, "geometric", True)
        self.moves_masks = _is_torchvision(transform)

    def __call__(
        self, image: Tensor, mask: Tensor | None, fill: int
    ) -> tuple[Tensor, Tensor | None]:
        if mask is None or not self.geometric:
            return self._checked(self._call(image), image), mask
        from torchvision import tv_tensors

        # torchvision pads a mask with 0, which is a real class. A second layer of markers shows
        # which pixels are padding, so that they can be set to `fill`.
        layers = torch.stack([mask, torch.full_like(mask, _ORIGINAL)]).int()
        result, layers = self._call(tv_tensors.Image(image), tv_tensors.Mask(layers))
        moved, marks = layers.as_subclass(Tensor).long()
        return self._checked(result, image), moved.masked_fill(marks != _ORIGINAL, fill)

    def _call(self, *inputs: Tensor) -> Any:
        try:
            return self.transform(*inputs)
        except (TypeError, ValueError, RuntimeError) as error:
            # The error is in a plugin's code, and its author needs the traceback.
            if not self.moves_masks:
                raise
            what = (
                "move a mask with its image"
                if len(inputs) > 1
                else f"take an image of {len(inputs[0])} band(s) of {inputs[0].dtype}"
            )
            raise UserError(
                f"INPUT.AUGMENTATIONS: {name_of(self.transform)} cannot {what}: {error}"
            ) from error

    def _checked(self, result: Any, image: Tensor) -> Tensor:
        where = f"INPUT.AUGMENTATIONS: {name_of(self.transform)}"
        try:
            pixels = to_tensor(result)
        except UserError as error:
            raise UserError(f"{where} must return one image. {error}") from None
        if len(image) not in (1, 3) and len(pixels) != len(image):
            raise UserError(
                f"{where} turns {len(image)} bands into {len(pixels)}. It is meant for grey and "
                "RGB images: remove it."
            )
        if image.dtype != pixels.dtype == torch.float32 and pixels.max() > _SURELY_UNSCALED:
            raise UserError(
                f"{where} turned uint8 into floats of up to {pixels.max():.0f}. Floats are taken "
                "to be on the scale of 0 to 1: divide by 255, or return uint8."
            )
        return pixels


def name_of(transform: Any) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _members(transform: Any) -> list[Any]:
    """The transforms inside a container such as Compose or RandomApply."""
    return list(getattr(transform, "transforms", ()))


def _sets_size(transform: Any) -> bool:
    sized = getattr(transform, "size", None) is not None
    return sized or any(map(_sets_size, _members(transform)))


def _is_torchvision(transform: Any) -> bool:
    """Whether the transform and all its members are torchvision v2 transforms, which move masks."""
    modules = (kind.__module__ for kind in type(transform).__mro__)
    is_v2 = any(module.startswith("torchvision.transforms.v2") for module in modules)
    return is_v2 and all(map(_is_torchvision, _members(transform)))
