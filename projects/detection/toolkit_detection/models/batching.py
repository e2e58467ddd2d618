"""From a list of images of any sizes to one normalised tensor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList

from toolkit.config import CfgNode
from toolkit.utils import UserError

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Batching(nn.Module):
    """Normalises images, and pads them with zeros at the bottom and the right.

    This module replaces torchvision's `GeneralizedRCNNTransform`, which would resize images that
    the task has already scaled.

    Args:
        cfg: the config. `INPUT.MEAN` and `INPUT.STD` are used if they are set.
        expected: the `mean` and `std` of the pretrained model, which are used otherwise. If these
            are missing too, ImageNet's are used.
        multiple: the padded height and width are rounded up to a multiple of this number.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, cfg: CfgNode, expected: Mapping[str, Any], multiple: int = 1) -> None:
        super().__init__()
        self.multiple = multiple
        for name, asked in ("mean", cfg.INPUT.MEAN), ("std", cfg.INPUT.STD):
            values = torch.tensor(asked or expected.get(name) or _IMAGENET[name]).float()
            if len(values) not in (1, 3) or (name == "std" and values.min() <= 0):
                raise UserError(
                    "INPUT.MEAN and a positive INPUT.STD need one or three values each."
                )
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Mapping[str, Any]] | None = None
    ) -> tuple[ImageList, Any]:
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        shared = [target["padded_size"] for target in targets or () if "padded_size" in target]
        height, width = (
            -(-max(sides) // self.multiple) * self.multiple
            for sides in zip(*sizes, *shared, strict=True)
        )
        batch = images[0].new_zeros(len(images), 3, height, width)
        for canvas, image in zip(batch, images, strict=True):
            canvas[:, : image.shape[1], : image.shape[2]] = (image - self.mean) / self.std
        return ImageList(batch, sizes), targets

    def postprocess(self, detections: Any, *sizes: Any) -> Any:
        return detections


def count_boxes(targets: Sequence[Mapping[str, Any]]) -> int:
    """The number of boxes, with an empty image counted as one so that the count is never 0.

    The counts of the chunks of a batch add up to the count of the whole batch, however it is split.
    """
    return sum(max(len(target["labels"]), 1) for target in targets)
