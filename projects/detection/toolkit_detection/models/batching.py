"""From a step's images of any sizes to normalised tensors of one size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList

from toolkit.config import CfgNode
from toolkit.engine import HookBase
from toolkit.utils import Settings, UserError, comm

from ..geometry import Objects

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
        channels: the number of channels that the model takes.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, cfg: CfgNode, expected: Settings, multiple: int = 1, channels: int = 3
    ) -> None:
        super().__init__()
        self.multiple = multiple
        self.channels = channels
        for name, asked in ("mean", cfg.INPUT.MEAN), ("std", cfg.INPUT.STD):
            values = torch.tensor(asked or expected.get(name) or _IMAGENET[name]).float()
            if not asked and len(values) != channels:
                values = values.mean(0, keepdim=True)
            if len(values) not in (1, channels) or (name == "std" and values.min() <= 0):
                raise UserError(
                    "INPUT.MEAN and a positive INPUT.STD need one value, or one for each channel."
                )
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Objects] | None = None
    ) -> tuple[ImageList, object]:
        if images[0].shape[0] != self.channels:
            raise UserError(f"MODEL takes {self.channels} channels. Pick as many with INPUT.BANDS.")
        sizes = [image.shape[1:] for image in images]
        shared = [target["padded_size"] for target in targets or () if "padded_size" in target]
        all_sides = zip(*sizes, *shared, strict=True)
        height, width = (round_up(max(sides), self.multiple) for sides in all_sides)
        padded = [
            F.pad((image - self.mean) / self.std, (0, width - own_width, 0, height - own_height))
            for image, (own_height, own_width) in zip(images, sizes, strict=True)
        ]
        # The task has given each image the memory layout that was chosen for the model.
        layout = torch.contiguous_format if images[0].is_contiguous() else torch.channels_last
        return ImageList(torch.stack(padded).contiguous(memory_format=layout), sizes), targets

    def postprocess(self, detections: list[Objects], *sizes: object) -> list[Objects]:
        """Leave an R-CNN's masks small, and say which part of the image each covers."""
        for found in detections:
            if "masks" in found:
                # torchvision cuts out the true masks as if pixel i lay at i, and not at i + 0.5.
                found["mask_boxes"] = found["boxes"] + 0.5
        return detections


def round_up(side: int, multiple: int) -> int:
    return (side + multiple - 1) // multiple * multiple


def count_boxes(targets: Sequence[Objects]) -> int:
    """The number of boxes, with an empty image counted as one so that the count is never 0.

    The counts of the chunks of a batch add up to the count of the whole batch, however it is split.
    """
    return sum(len(target["labels"]) or 1 for target in targets)


class SharedPadding(HookBase):
    """Adds to each target a `padded_size` (H, W) that fits every image of the step, on all ranks.

    A detector treats padding as more background, so its loss depends on the amount of padding. If
    each chunk were padded to its own largest image, the gradient would change with the number of
    processes.
    """

    def before_step(self) -> None:
        batches = [chunk.batch for chunk in self.trainer.chunks]
        own = [image.shape[1:] for images, _ in batches for image in images]
        heights, widths = zip(*comm.all_gather_items(own), strict=True)
        for _, targets in batches:
            for target in targets:
                target["padded_size"] = max(heights), max(widths)
