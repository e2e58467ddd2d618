"""Reading images one at a time into a batch. This code runs in the loader workers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.utils import UserError, seeding

from . import ops
from .datasets.base import ImageFiles, is_plain, read_item, split_item
from .datasets.screening import SKIP_HINT
from .decoding import ImageFile, UnreadableImageError, to_mask
from .transforms.pipeline import Pipeline


class Job(NamedTuple):
    """A request to read the dataset's items at `indices` as one batch.

    The i-th item is read with a seed derived from `(*seed_parts, position + i)`.
    """

    seed_parts: tuple[Any, ...]
    position: int
    indices: Sequence[int]
    # A NumPy array, because a tensor would be sent to the worker through shared memory.
    draws: Any = None
    buffer: int | None = None


@dataclass
class ImageReader:
    """Turns a `Job` into images (N, C, H, W), not yet normalised, and their targets.

    If the job names one of the shared `buffers`, each (N, H, W, C), and the images have that
    buffer's shape and type, they are written into the buffer and None is returned in their place.
    """

    dataset: Any
    pipeline: Pipeline
    buffers: Any = None

    def __call__(self, job: Job) -> tuple[Any, Tensor]:
        draws = torch.empty(len(job.indices), 0) if job.draws is None else torch.tensor(job.draws)
        try:
            images, targets = _load_items(self.pipeline, self._items(job), draws)
        except UnreadableImageError as error:
            raise UserError(f"{error}\n{SKIP_HINT}") from error
        rows = [image.permute(0, 2, 3, 1) for image in images]
        if job.buffer is not None:
            buffer = self.buffers[job.buffer]
            if all((row.dtype, row.shape[1:]) == (buffer.dtype, buffer.shape[1:]) for row in rows):
                torch.cat(rows, out=buffer)
                return None, targets
        return ops.stack(images), targets

    def _items(self, job: Job) -> Iterable[tuple[Any, Any]]:
        # This is a generator so that an item's transforms run before the next item's seed is set.
        may_draw = self.pipeline.needs_single_images or not is_plain(self.dataset, ImageFiles)
        for position, index in enumerate(job.indices, job.position):
            if may_draw:
                seeding.seed_host(seeding.derive_seed(*job.seed_parts, position))
            yield read_item(self.dataset, index)


@dataclass
class StreamCollate:
    """Runs all stages of a pipeline on a stream's samples, seeded from torch's global generator."""

    pipeline: Pipeline
    channels_last: bool

    def __call__(self, samples: list[Any]) -> tuple[Tensor, Tensor]:
        pipeline, seed = self.pipeline, int(torch.randint(2**31, ()))
        items, draws = [split_item(s) for s in samples], pipeline.draw(seed, 0, len(samples))
        pipeline.check_targets(masks=to_mask(items[0][1]) is not None)
        singles, targets = _load_items(pipeline, items, draws)
        batch = pipeline.augment(ops.stack(singles), targets, draws)
        images, targets = pipeline.mix(*batch, draws, seed)
        return ops.in_layout(images, self.channels_last), targets


def _load_items(
    pipeline: Pipeline, items: Iterable[tuple[Any, Any]], draws: Tensor
) -> tuple[list[Tensor], Tensor]:
    images, targets = [], []
    for (image, target), row in zip(items, draws, strict=True):
        mask, name = to_mask(target), image.path if isinstance(image, ImageFile) else "An image"
        image = pipeline.spec.decode_unless_jpeg(image)
        if mask is not None:
            _check_same_size(name, image, mask)
        image, masks = pipeline.load(image, mask, row)
        images.append(image)
        targets.append(target if masks is None else masks[0])
    if len(sizes := {ops.size_of(image) for image in images}) > 1:
        raise UserError(
            f"INPUT.AUGMENTATIONS gave images of different sizes, such as {sorted(sizes)[:2]}. "
            "End the per-image transforms with one that sets the size, such as RandomCrop."
        )
    return images, check_targets(default_collate(targets), pipeline.num_classes)


def _check_same_size(name: str, image: ImageFile | Tensor, mask: Tensor) -> None:
    size = image.size if isinstance(image, ImageFile) else ops.size_of(image)
    if size != ops.size_of(mask):
        raise UserError(f"{name} is of size {size}, but its mask is of size {ops.size_of(mask)}.")


def check_targets(targets: Any, num_classes: int) -> Tensor:
    """Return `targets` with integers as int64. With `num_classes`, check the labels' range."""
    if not isinstance(targets, Tensor):
        raise UserError("A dataset's label must be a number, such as an index into its `classes`.")
    if num_classes and targets.ndim == 1:
        wrong = targets[(targets < 0) | (targets >= num_classes) | (targets != targets.long())]
        if len(wrong):
            raise UserError(
                f"A dataset has the label {wrong[0].item()}, but its {num_classes} classes are "
                f"numbered from 0 to {num_classes - 1}."
            )
        return targets.long()
    return targets if targets.is_floating_point() else targets.long()
