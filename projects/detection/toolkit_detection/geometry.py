"""Moving the objects of an image together: their boxes, masks and keypoints."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors

from toolkit.data import EXIF_TURNS

from . import masks

#: A target or a model's detections: `boxes` (N, 4), `labels` (N,) and perhaps more.
Objects = dict[str, Any]

#: The EXIF orientation that mirrors an image from left to right.
MIRROR = 2

_BOXES = {"boxes", "mask_boxes"}


def select(objects: Objects, kept: Tensor | list[bool]) -> Objects:
    """Filter every tensor or list that has one entry for each box, by the booleans `kept` (N,)."""
    selected = dict(objects)
    for key, value in objects.items():
        # A map of the whole image, such as depth, has no row for each box.
        if isinstance(value, tv_tensors.Image) or (
            isinstance(value, tv_tensors.Mask) and value.ndim == 2
        ):
            continue
        if isinstance(value, list) and len(value) == len(kept):
            selected[key] = list(compress(value, kept))
        elif isinstance(value, Tensor) and value.shape[:1] == (len(kept),):
            selected[key] = tv_tensors.wrap(value[kept], like=value)
    return selected


def rescaled(objects: Objects, old: Sequence[int], new: Sequence[int]) -> Objects:
    """Scale the coordinates from an image of size `old` to one of size `new`, both (H, W)."""
    across, down = new[1] / old[1], new[0] / old[0]
    factors = dict.fromkeys(_BOXES, (across, down) * 2) | {"keypoints": (across, down, 1)}
    return {
        key: value * value.new_tensor(factors[key]) if key in factors else value
        for key, value in objects.items()
    }


def turned_size(size: Sequence[int], orientation: int) -> tuple[int, ...]:
    is_transposed = orientation in EXIF_TURNS and EXIF_TURNS[orientation][0]
    return tuple(size[::-1] if is_transposed else size)


def turned(objects: Objects, orientation: int, size: Sequence[int]) -> Objects:
    """Move objects as an EXIF orientation moves the pixels of an image of `size` (H, W)."""
    if orientation not in EXIF_TURNS:
        return objects
    is_transposed, *mirrored = EXIF_TURNS[orientation]

    def move(points: Tensor) -> Tensor:
        """Move pairs of corners (N, 2, 2), or single points (N, K, 1, 2)."""
        points = points.flip(-1) if is_transposed else points
        sides = points.new_tensor(turned_size(size, orientation)[::-1])
        return torch.where(torch.tensor(mirrored), sides - points.flip(-2), points)

    def move_pixels(pixels: Tensor) -> Tensor:
        pixels = pixels.mT if is_transposed else pixels
        return pixels.flip(list(compress((-1, -2), mirrored)))

    moved = dict(objects)
    for key, value in objects.items():
        if key in _BOXES:
            moved[key] = move(value.view(-1, 2, 2)).flatten(1)
        elif key == "keypoints":
            moved[key] = torch.cat([move(value[..., None, :2]).squeeze(2), value[..., 2:]], 2)
        elif key == "masks" and isinstance(value, Tensor):
            moved[key] = move_pixels(value)
        elif key == "masks":
            moved[key] = [masks.encode(move_pixels(masks.decode(mask))) for mask in value]
    return moved


def turned_back(objects: Objects, orientation: int, size: Sequence[int]) -> Objects:
    """Undo `turned`, on an image that now has `size`. Only quarter turns do not undo themselves."""
    return turned(objects, {6: 8, 8: 6}.get(orientation, orientation), size)
