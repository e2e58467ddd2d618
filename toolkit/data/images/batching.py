"""Making a batch from images, with one pipeline or with one for each of several views.

Most of this code runs in the loader workers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import UserError, seeding

from . import ops
from .datasets.base import split_item
from .decoding import ImageFile, ImageLike
from .transforms.pipeline import Pipeline

#: Images (N, C, H, W) for each pipeline, and their targets.
Views = tuple[list[Tensor], Tensor]
#: What a loader gives a task: the images, or a list of them for each view, and the targets.
ImageBatch = tuple[Tensor | list[Tensor], Tensor]

_BAD_LABEL = (
    "A dataset's label must be a number, such as an index into its `classes`, or a vector that has "
    "the same length for every image."
)


@dataclass
class BatchMaker:
    """Runs the stages of pipelines that differ only in their sizes and crops on the same images.

    An image's row of draws has the columns of all pipelines, in order.

    Attributes:
        gives_list: whether a batch holds a list of views. Otherwise there is one pipeline.
    """

    pipelines: Sequence[Pipeline]
    channels_last: bool = True
    gives_list: bool = False

    def __post_init__(self) -> None:
        self.pipeline = self.pipelines[0]

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        """Draw the random numbers for a step's `count` images, in all processes together."""
        draws = []
        for view, pipeline in enumerate(self.pipelines):
            own_seed = seeding.derive_seed(seed, "view", view) if self.gives_list else seed
            generator = seeding.generator(own_seed, "augment", step)
            draws.append(
                torch.rand(count, pipeline.num_draws, generator=generator, dtype=torch.float64)
            )
        return torch.cat(draws, 1)

    def _with_draws(self, draws: Tensor) -> list[tuple[Pipeline, Tensor]]:
        columns = draws.split([each.num_draws for each in self.pipelines], dim=1)
        return list(zip(self.pipelines, columns, strict=True))

    def check_target(self, target: object) -> None:
        """Raise UserError unless the pipelines can keep such a target in step with its image."""
        is_mask = _batch_of_one(target).ndim == 3
        if is_mask and self.gives_list:
            raise UserError("DATASETS.TRAIN has masks, but views are made of images alone.")
        self.pipeline.check_targets(is_mask)

    def load(
        self, items: Iterable[tuple[ImageLike, object]], draws: Tensor
    ) -> tuple[list[list[Tensor]], Tensor]:
        """Run the per-image stage. Return each view's images (1, C, H, W), and the targets."""
        parts = self._with_draws(draws)
        targets = []
        views: list[list[Tensor]] = [[] for _ in parts]
        for row, (source, given) in enumerate(items):
            image = self.pipeline.spec.decode_unless_jpeg(source)
            target = _batch_of_one(given)
            size = ops.size_of(image)
            if target.ndim == 3 and ops.size_of(target) != size:
                name = source.path if isinstance(source, ImageFile) else "An image"
                raise UserError(
                    f"{name} is of size {size}, but its mask is of size {ops.size_of(target)}."
                )
            if self.gives_list and isinstance(image, ImageFile):
                # Decode once for all views, as small as the most detailed one allows.
                shrink = min(each.shrink(size, own[row]) for each, own in parts)
                image = image.to_tensor(shrink)[None]
            for images, (pipeline, own) in zip(views, parts, strict=True):
                loaded, target = pipeline.load(image, target, own[row, None])
                images.append(loaded)
            targets.append(target)
        for images in views:
            sizes = sorted(set(map(ops.size_of, images)))
            if len(sizes) > 1:
                raise UserError(
                    f"INPUT.AUGMENTATIONS gave images of different sizes, such as {sizes[:2]}. End "
                    "the per-image transforms with one that sets the size, such as RandomCrop."
                )
        if len({target.shape for target in targets}) > 1:
            raise UserError(_BAD_LABEL)
        return views, check_targets(torch.cat(targets), self.pipeline.num_classes)

    def load_batch(self, images: Tensor, targets: Tensor, draws: Tensor) -> Views:
        """Like `load`, for a batch of resident images, which may be overwritten."""
        loaded = [
            pipeline.load_batch(images.clone() if self.gives_list else images, targets, own)
            for pipeline, own in self._with_draws(draws)
        ]
        return [view for view, _ in loaded], loaded[0][1]

    def augment(self, views: Iterable[Tensor], targets: Tensor, draws: Tensor) -> Views:
        """Run the second stage. The results are always new tensors."""
        results = []
        for images, (pipeline, own) in zip(views, self._with_draws(draws), strict=True):
            images, targets = pipeline.augment(images, targets, own)
            results.append(images)
        return results, targets

    def finish(self, views: list[Tensor], targets: Tensor, draws: Tensor, *seed: int) -> ImageBatch:
        """Run the mixing stage, which views do not have, and set the layout in memory."""
        if self.gives_list:
            return [ops.in_layout(view, self.channels_last) for view in views], targets
        images, targets = self.pipeline.mix(views[0], targets, draws, *seed)
        return ops.in_layout(images, self.channels_last), targets

    def collate(self, samples: list[Any]) -> ImageBatch:
        """Run all stages on a stream's samples, seeded from torch's global generator."""
        items = list(map(split_item, samples))
        seed = int(torch.randint(2**31, ()))
        draws = self.draw(seed, 0, len(items))
        self.check_target(items[0][1])
        singles, targets = self.load(items, draws)
        views, targets = self.augment(map(ops.stack, singles), targets, draws)
        return self.finish(views, targets, draws, seed)


def _batch_of_one(target: object) -> Tensor:
    """Convert an item's target to a label (1,), a vector (1, K) or an int64 mask (1, H, W)."""
    try:
        tensor = target if isinstance(target, Tensor) else torch.from_numpy(np.array(target))
    except (TypeError, ValueError):
        raise UserError(_BAD_LABEL) from None
    if tensor.ndim < 2:
        return tensor[None]
    if tensor.shape[:-2] not in ((), (1,)) or tensor.is_floating_point():
        raise UserError(
            "A mask must be H×W and hold integer class indices; "
            f"got shape {tuple(tensor.shape)} and type {tensor.dtype}."
        )
    return tensor.as_subclass(Tensor).reshape(1, *ops.size_of(tensor)).long()


def check_targets(targets: Tensor, num_classes: int) -> Tensor:
    """Return `targets` with integers as int64. With `num_classes`, check the labels' range."""
    if num_classes and targets.ndim == 1:
        wrong = targets[(targets < 0) | (targets >= num_classes) | (targets != targets.long())]
        if len(wrong):
            raise UserError(
                f"A dataset has the label {wrong[0].item()}, but its {num_classes} classes are "
                f"numbered from 0 to {num_classes - 1}."
            )
        return targets.long()
    return targets if targets.is_floating_point() else targets.long()
