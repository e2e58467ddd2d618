"""Drawn shapes, to try a detector on without any files."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.data import Dataset

from toolkit.data import DATASET_REGISTRY

from ..geometry import Objects


@DATASET_REGISTRY.register("shapes")
class Shapes(Dataset[tuple[Image.Image, Objects]]):
    """Generated images of up to three red discs and green blocks on noise.

    The images are in turn square, wide and tall, and every eighth image has no object. An item is a
    PIL image and a dict of `boxes` (N, 4: left, top, right and bottom, in pixels) and `labels`
    (N,).

    Args:
        count: the number of images.
        size: the length of each image's shorter side, in pixels.
        seed: selects the images. Give the training and the test set different seeds.

    Raises:
        ValueError: if `count` is below 1, or `size` is below 16.
    """

    classes = ("disc", "block")

    def __init__(self, count: int = 64, size: int = 64, seed: int = 0) -> None:
        if count < 1 or size < 16:
            raise ValueError("count must be at least 1, and size at least 16")
        self.seed = seed
        self.size = size
        self.aspect_ratios = [(1, 1.5, 1 / 1.5)[index % 3] for index in range(count)]
        self.shorter_sides = [size] * count

    def __len__(self) -> int:
        return len(self.aspect_ratios)

    def __getitem__(self, index: int) -> tuple[Image.Image, Objects]:
        rng = np.random.default_rng([self.seed, index])
        ratio = self.aspect_ratios[index]
        width = round(self.size * max(ratio, 1))
        height = round(self.size / min(ratio, 1))
        image = Image.fromarray(rng.integers(0, 80, (height, width, 3), np.uint8))
        draw = ImageDraw.Draw(image)
        boxes = []
        labels = rng.integers(2, size=0 if index % 8 == 7 else rng.integers(1, 4))
        for label in labels:
            across, down = rng.integers(self.size // 4, self.size // 2, 2).tolist()
            left, top = rng.integers([width - across, height - down]).tolist()
            paint, colour = (draw.rectangle, "lime") if label else (draw.ellipse, "red")
            paint((left, top, left + across - 1, top + down - 1), colour, "white")
            boxes.append([left, top, left + across, top + down])
        corners = torch.tensor(boxes).float().view(-1, 4)
        return image, {"boxes": corners, "labels": torch.from_numpy(labels)}
