"""Evaluation batches that hold every pixel of each mask, at the mask's own size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby, islice

import torch
from torch import Tensor

from toolkit.data import BatchPlan, DatasetLike, eval_batches

from .scaling import Scaling
from .windows import MAX_LOGITS, Windows


class WholeBatch(tuple[Tensor, Tensor]):
    """`(images, masks)` at their original size, or a horizontal strip of one large image.

    Attributes:
        logits: a function that returns the logits of these pixels. The first call computes them,
            and must come after that of the strip above.
        is_first: whether this batch is the first strip of its images, or holds them whole.
    """

    logits: Callable[[], Tensor]
    is_first: bool


def whole_batches(
    dataset: DatasetLike, plan: BatchPlan, scaling: Scaling, windows: Windows
) -> Iterator[WholeBatch]:
    """Read this rank's images and masks. Consecutive small ones of one size share a batch."""
    one_by_one = replace(plan, test_batch_size=1, device=torch.device("cpu"))
    samples = eval_batches(dataset, one_by_one, scaling.collate)
    for _, alike in groupby(samples, lambda each: (each[0].size, each[0].image.dtype)):
        for first, mask in alike:
            in_one_pass = windows.pixels // first.scaled[0, 0].numel()
            count = min(in_one_pass, MAX_LOGITS // (mask.numel() * windows.num_classes))
            others = islice(alike, max(count - 1, 0))  # noqa: B031
            wholes, masks = zip((first, mask), *others, strict=True)
            sweep = windows.sweep(torch.cat([whole.scaled for whole in wholes]), first.size)
            for rows in windows.strips(first.size):
                images = torch.cat([whole.image[:, :, rows] for whole in wholes]).to(plan.device)
                labels = torch.cat([each[:, rows] for each in masks]).to(plan.device).long()
                batch = WholeBatch((scaling.spec.normalize(images), labels))
                batch.logits = cache(sweep.__next__)
                batch.is_first = rows.start == 0
                yield batch
