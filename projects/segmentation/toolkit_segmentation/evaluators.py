"""Evaluators for segmentation. Each takes a batch `(images, masks)` and the model's logits."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from toolkit.data import ImageSpec
from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator
from toolkit.utils import Metrics, UserError, comm, events, pictures

#: The label of the pixels that the loss and the metrics ignore.
IGNORE = 255

_SHOWN = 8
_LONGEST_SIDE_SHOWN = 256
_HUES = [colorsys.hsv_to_rgb(index * 0.618 % 1, 1, 255) for index in range(IGNORE)]
_COLOURS = torch.tensor([*_HUES, (255, 255, 255)]).T


@EVALUATOR_REGISTRY.register("mean_iou")
class MeanIoU(Evaluator):
    """Scores masks by mean intersection over union (IoU) and pixel accuracy.

    Each class's IoU is computed over all pixels of the dataset together. The mean covers each class
    that occurs in the labels or the predictions. Pixels labelled 255 are ignored.

    Args:
        classes: the class names, in the order of the labels. The task supplies them.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.higher_is_better = ("pixel_accuracy", *(f"iou/{name}" for name in classes))

    def reset(self) -> None:
        self.confusion = torch.zeros(len(self.classes), len(self.classes)).long()

    def process(self, inputs: Sequence[Tensor], outputs: Tensor) -> None:
        """Add one batch to the confusion matrix.

        Args:
            inputs: `(images, masks)`, where the masks are class indices (N, H, W).
            outputs: the logits (N, K, H, W) for K classes.
        """
        masks = inputs[1]
        count = len(self.classes)
        pairs = (masks * count + outputs.argmax(1))[masks != IGNORE]
        self.confusion += pairs.bincount(minlength=count**2).view(count, count).cpu()

    def evaluate(self) -> Metrics:
        """Sum the counts of all ranks and compute the metrics. Every rank must call this.

        Returns:
            `mean_iou`, `pixel_accuracy` and `iou/<class>`, as fractions from 0 to 1.

        Raises:
            UserError: if every pixel was ignored.
        """
        confusion = comm.all_reduce_sum(self.confusion).double()
        if not confusion.any():
            raise UserError("Every pixel of the evaluated masks is ignored. Check their values.")
        hits = confusion.diag()
        ious = hits / (confusion.sum(0) + confusion.sum(1) - hits)
        each = zip(self.classes, ious, strict=True)
        return {
            "mean_iou": float(ious.nanmean()),
            "pixel_accuracy": float(hits.sum() / confusion.sum()),
            **{f"iou/{name}": float(iou) for name, iou in each if not iou.isnan()},
        }


class ImageCount(Evaluator):
    """Reports `num_samples`, in which an image counts once even if it came in strips."""

    fills_gaps = True

    def reset(self) -> None:
        self.count = 0

    def process(self, inputs: Sequence[Tensor], outputs: Tensor) -> None:
        if getattr(inputs, "is_first", True):
            self.count += len(outputs)

    def evaluate(self) -> Metrics:
        return {"num_samples": sum(comm.all_gather(self.count))}


@dataclass
class Overlays(Evaluator):
    """Logs a picture of a dataset's first images, with rows for the true and predicted masks."""

    name: str
    spec: ImageSpec
    output_dir: Path | None

    def reset(self) -> None:
        self.columns: list[tuple[Tensor, ...]] = []

    def process(self, inputs: Sequence[Tensor], outputs: Tensor) -> None:
        room = _SHOWN - len(self.columns)
        if not (room and comm.is_main_process() and getattr(inputs, "is_first", True)):
            return
        step = math.ceil(max(outputs.shape[2:]) / _LONGEST_SIDE_SHOWN)
        shown = (each[:room, ..., ::step, ::step].cpu() for each in (*inputs, outputs))
        for image, mask, logits in zip(*shown, strict=True):
            pixels = self.spec.to_uint8(image)
            self.columns.append((pixels, overlay(pixels, mask), overlay(pixels, logits.argmax(0))))

    def evaluate(self) -> Metrics:
        if self.columns:
            cells = [cell for row in zip(*self.columns, strict=True) for cell in row]
            picture = pictures.grid(cells, len(self.columns), background=255)
            events.log(f"{self.name}/overlays", picture, "image")
            if self.output_dir:
                pictures.write_png(self.output_dir / f"{self.name}/overlays.png", picture)
        return {}


def overlay(image: Tensor, mask: Tensor) -> Tensor:
    """Tint an image (C, H, W) by class. Class 0 is not tinted, and ignored pixels are whitened."""
    pixels = pictures.to_rgb(image)
    colours = _COLOURS[:, mask.long() % 256]
    return pixels.where(mask == 0, (0.4 * pixels + 0.6 * colours).byte())
