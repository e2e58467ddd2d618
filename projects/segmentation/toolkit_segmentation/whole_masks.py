"""Evaluation batches that hold every pixel of each mask, at the mask's own size."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from toolkit.data import BatchPlan, eval_batches

from .scaling import Scaling, Whole
from .windows import MAX_LOGITS, Sweep, Windows, strips


class WholeBatch(tuple[Tensor, Tensor]):
    """`(images, masks)` at their original size, or a horizontal strip of one large image.

    Attributes:
        logits: a function that returns the logits of these pixels. The first call computes them.
        is_first: whether this batch is the first strip of its images, or holds them whole.
    """

    logits: Callable[[], Tensor]
    is_first: bool


def whole_batches(
    dataset: Any, plan: BatchPlan, scaling: Scaling, windows: Windows
) -> Iterator[WholeBatch]:
    """This rank's images and masks. Consecutive small images of the same size share a batch."""
    one_by_one = dataclasses.replace(plan, test_batch_size=1, device=torch.device("cpu"))
    samples = eval_batches(dataset, one_by_one, scaling)
    for group in _groups(samples, windows.pixels, MAX_LOGITS // scaling.num_classes):
        wholes, masks = zip(*group, strict=True)
        size = masks[0].shape[0], masks[0].shape[1]
        sweep = Sweep(torch.stack([whole.scaled for whole in wholes]), size, windows)
        for rows in strips(size, scaling.num_classes):
            images = torch.stack([whole.image[:, rows] for whole in wholes]).to(plan.device)
            labels = torch.stack([mask[rows] for mask in masks]).to(plan.device).long()
            batch = WholeBatch((scaling.spec.normalize(images), labels))
            batch.logits = functools.cache(functools.partial(sweep.logits, rows))
            batch.is_first = rows.start == 0
            yield batch


def _groups(
    samples: Iterable[tuple[Whole, Tensor]], scaled_pixels: int, own_pixels: int
) -> Iterator[list[tuple[Whole, Tensor]]]:
    group: list[tuple[Whole, Tensor]] = []
    for whole, mask in samples:
        most = min(scaled_pixels // whole.scaled[0].numel(), own_pixels // mask.numel())
        kind = whole.image.shape, whole.image.dtype
        if group and (
            len(group) >= most or kind != (group[0][0].image.shape, group[0][0].image.dtype)
        ):
            yield group
            group = []
        group.append((whole, mask))
    if group:
        yield group
