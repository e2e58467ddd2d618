"""Clips made from still images, for trying the project without any video."""

from typing import Annotated, Any

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2 import functional as TF

from toolkit.data import DATASET_REGISTRY

_DIRECTIONS = [(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]


@DATASET_REGISTRY.register("moving_images")
class MovingImages(Dataset):
    """Clips in which a dataset's image moves over a black canvas, captioned by its class.

    The image moves one pixel a frame in one of eight directions, which is drawn on each read. It
    turns back at the edge if the clip is too long for a straight path. An item is a uint8 clip
    (frames, C, canvas, canvas) and its caption.

    Args:
        images: A registered classification dataset.
        frames: The number of frames. The task supplies `VIDEO.FRAMES`.
        canvas: The side of a frame, in pixels.
        size: The side to which the image is resized, in pixels.

    Raises:
        ValueError: Unless 0 < `size` < `canvas`.
    """

    def __init__(
        self,
        images: Annotated[Dataset, DATASET_REGISTRY],
        frames: int,
        canvas: int = 20,
        size: int = 14,
    ) -> None:
        if not 0 < size < canvas:
            raise ValueError(f"size must be positive and less than canvas, {canvas}, not {size}")
        self.images: Any = images
        self.frames = frames
        self.canvas = canvas
        self.size = size

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        image, label = self.images[index]
        sprite = TF.to_dtype(TF.to_image(image), torch.uint8, scale=True)
        sprite = TF.resize(sprite, [self.size, self.size])
        down, right = _DIRECTIONS[torch.randint(len(_DIRECTIONS), ())]
        room = self.canvas - self.size
        corners = zip(self._path(down, room), self._path(right, room), strict=True)
        clip = [TF.pad(sprite, [left, top, room - left, room - top]) for top, left in corners]
        return torch.stack(clip), str(self.images.classes[int(label)])

    def sample_input(self, index: int) -> Any:
        """Return a clip's image and label, by which it can be compared with other clips."""
        return self.images[index]

    def _path(self, velocity: int, room: int) -> list[int]:
        travel = min(abs(velocity) * (self.frames - 1), room)
        start = int(torch.randint(room - travel + 1, ()))
        path = [(start + abs(velocity) * frame) % (2 * room) for frame in range(self.frames)]
        path = [min(place, 2 * room - place) for place in path]
        return path if velocity >= 0 else [room - place for place in path]
