"""Running torchvision's transforms, and any other callable that takes one C×H×W tensor.

Such a callable may have two attributes. If it has `size`, it is taken to set the output size, and
receives the image before any resizing. If it has `geometric = False`, it is taken to move no pixel,
and may be used on a dataset with masks.
"""

import torch
from torch import Tensor

from toolkit.utils import UserError

from ..decoding import to_tensor
from .base import LabelledImages, Transform

# This marks the pixels that come from the original mask. No transform uses it as a fill value.
_ORIGINAL = -12345
_SURELY_UNSCALED = 32


def name_of(transform: Transform) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def refusal(transform: Transform, problem: str) -> UserError:
    return UserError(f"INPUT.AUGMENTATIONS: {name_of(transform)} {problem}")


def sets_size(transform: Transform) -> bool:
    """Whether the transform has a `size`, or is a container such as Compose of one that has."""
    members = getattr(transform, "transforms", ())
    return getattr(transform, "size", None) is not None or any(map(sets_size, members))


def is_torchvision(transform: Transform) -> bool:
    """Whether the transform and all its members are torchvision v2 transforms, which move masks."""
    from torchvision.transforms import v2

    members = getattr(transform, "transforms", ())
    return isinstance(transform, v2.Transform) and all(map(is_torchvision, members))


def apply(transform: Transform, images: Tensor, targets: Tensor, fill: int) -> LabelledImages:
    """Transform a batch of one image. A mask moves with it, and is padded with `fill`."""
    image = images[0]
    moves_mask = targets.ndim == 3 and getattr(transform, "geometric", True)
    try:
        if moves_mask:
            from torchvision import tv_tensors

            # torchvision pads a mask with 0, which is a real class. A second layer of markers shows
            # which pixels are padding.
            layers = torch.cat([targets, torch.full_like(targets, _ORIGINAL)]).int()
            result, layers = transform(tv_tensors.Image(image), tv_tensors.Mask(layers))
            moved, marks = layers.as_subclass(Tensor).long()
            targets = moved.masked_fill(marks != _ORIGINAL, fill)[None]
        else:
            result = transform(image)
    except (TypeError, ValueError, RuntimeError) as error:
        if not is_torchvision(transform):
            raise  # The error is in a plugin's code, and its author needs the traceback.
        task = f"take an image of {len(image)} band(s) of {image.dtype}"
        task = "move a mask with its image" if moves_mask else task
        raise refusal(transform, f"cannot {task}: {error}") from error
    try:
        pixels = to_tensor(result)
    except UserError as error:
        raise refusal(transform, f"must return one image. {error}") from None
    if len(image) not in (1, 3, len(pixels)):
        raise refusal(
            transform,
            f"turns {len(image)} bands into {len(pixels)}. It is meant for grey and RGB images: "
            "remove it.",
        )
    if image.dtype != pixels.dtype == torch.float32 and pixels.max() > _SURELY_UNSCALED:
        raise refusal(
            transform,
            f"turned uint8 into floats of up to {pixels.max():.0f}. Floats are taken to be on the "
            "scale of 0 to 1: divide by 255, or return uint8.",
        )
    return pixels[None], targets
