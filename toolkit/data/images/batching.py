"""Making a batch from images, with one pipeline or with one for each of several views.

Most of this code runs in the loader workers.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from toolkit.utils import UserError, seeding

from . import ops
from .datasets.base import ImageFiles, is_plain, read_item, split_item
from .datasets.screening import SKIP_HINT
from .decoding import ImageFile, ImageLike, UnreadableImageError, to_mask
from .spec import ImageSpec
from .transforms.base import BatchMix
from .transforms.erasing import DualCutout
from .transforms.geometric import RandomResizedCrop
from .transforms.pipeline import Pipeline, name_of

#: Images (N, C, H, W) for each pipeline, and their targets.
Views = tuple[list[Tensor], Tensor]
#: What a loader gives a task: the images, or a list of them for each view, and the targets.
ImageBatch = tuple[Tensor | list[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class View:
    """Describes one of the views that `build_view_loader` makes of every image.

    By default a view is augmented by `INPUT.AUGMENTATIONS`, with its own random numbers.

    Attributes:
        size: the view's height and width, in pixels. None uses the model's input size.
        scale: the least and greatest fraction of an image's area to crop. It replaces the `scale`
            of `random_resized_crop`, which must then be listed exactly once.
        transforms: transform objects to use in place of `INPUT.AUGMENTATIONS`.
    """

    size: tuple[int, int] | None = None
    scale: tuple[float, float] | None = None
    transforms: Sequence[Any] | None = None


def view_pipeline(view: View, spec: ImageSpec, transforms: Sequence[Any]) -> Pipeline:
    """The pipeline of `view`. `spec` and `transforms` are already those of the view."""
    for transform in transforms:
        if isinstance(transform, BatchMix | DualCutout):
            raise UserError(
                f"INPUT.AUGMENTATIONS: {name_of(transform)} does not give one view of one image. "
                "Remove it."
            )
    transforms = list(transforms)
    if view.scale:
        crops = [i for i, each in enumerate(transforms) if isinstance(each, RandomResizedCrop)]
        if len(crops) != 1:
            raise UserError(
                "INPUT.AUGMENTATIONS must list random_resized_crop once, for the views that crop "
                "another share of the image."
            )
        ratio = transforms[crops[0]].ratio
        transforms[crops[0]] = RandomResizedCrop(spec.image_size, view.scale, ratio)
    return Pipeline(transforms, spec)


@dataclasses.dataclass
class BatchMaker:
    """Runs the stages of several pipelines on the same images.

    An image's row of draws has the columns of all pipelines, in order.

    Attributes:
        num_classes: the number of classes that labels are checked against, or 0.
        gives_list: whether a batch holds a list of views. Otherwise there is one pipeline.
    """

    pipelines: Sequence[Pipeline]
    num_classes: int = 0
    channels_last: bool = True
    gives_list: bool = False

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        """The random numbers for a step's `count` images, in all processes together."""
        draws = []
        for view, pipeline in enumerate(self.pipelines):
            own_seed = seeding.derive_seed(seed, "view", view) if self.gives_list else seed
            draws.append(pipeline.draw(own_seed, step, count))
        return torch.cat(draws, 1)

    def _with_draws(self, draws: Tensor) -> list[tuple[Pipeline, Tensor]]:
        columns = draws.split([each.num_draws for each in self.pipelines], dim=1)
        return list(zip(self.pipelines, columns, strict=True))

    def check_target(self, target: object) -> None:
        """Raise UserError unless the pipelines can keep such a target in step with its image."""
        is_mask = to_mask(target) is not None
        if is_mask and self.gives_list:
            raise UserError("DATASETS.TRAIN has masks, but views are made of images alone.")
        self.pipelines[0].check_targets(is_mask)

    def load(
        self, items: Iterable[tuple[ImageLike, Any]], draws: Tensor
    ) -> tuple[list[list[Tensor]], Tensor]:
        """Run the per-image stage. Returns each view's images (1, C, H, W), and the targets."""
        parts, targets = self._with_draws(draws), []
        views: list[list[Tensor]] = [[] for _ in parts]
        for row, (source, target) in enumerate(items):
            mask, image = to_mask(target), self.pipelines[0].spec.decode_unless_jpeg(source)
            if mask is not None:
                _check_same_size(source, image, mask)
            if self.gives_list and isinstance(image, ImageFile):
                # Decode once for all views, as small as the most detailed one allows.
                size = image.size
                image = image.to_tensor(min(each.shrink(size, own[row]) for each, own in parts))
            for images, (pipeline, own) in zip(views, parts, strict=True):
                loaded, masks = pipeline.load(image, mask, own[row])
                images.append(loaded)
            targets.append(target if masks is None else masks[0])
        for images in views:
            sizes = set(map(ops.size_of, images))
            if len(sizes) > 1:
                raise UserError(
                    f"INPUT.AUGMENTATIONS gave images of different sizes, such as "
                    f"{sorted(sizes)[:2]}. End the per-image transforms with one that sets the "
                    "size, such as RandomCrop."
                )
        return views, check_targets(default_collate(targets), self.num_classes)

    def load_batch(self, images: Tensor, targets: Tensor, draws: Tensor) -> Views:
        """Like `load`, for a batch of resident images, which may be overwritten."""
        views = []
        for pipeline, own in self._with_draws(draws):
            source = images.clone() if self.gives_list else images
            view, targets = pipeline.load_batch(source, targets, own)
            views.append(view)
        return views, targets

    def augment(self, views: list[Tensor], targets: Tensor, draws: Tensor) -> Views:
        """Run the second stage. The results are always new tensors."""
        results = []
        for images, (pipeline, own) in zip(views, self._with_draws(draws), strict=True):
            images, targets = pipeline.augment(images, targets, own)
            results.append(images)
        return results, targets

    def finish(self, views: list[Tensor], targets: Tensor, draws: Tensor, *seed: int) -> Views:
        """Run the mixing stage, which views do not have, and set the layout in memory."""
        first, targets = self.pipelines[0].mix(views[0], targets, draws, *seed)
        return [ops.in_layout(each, self.channels_last) for each in (first, *views[1:])], targets

    def batch(self, views: list[Tensor], targets: Tensor, rows: slice = slice(None)) -> ImageBatch:
        images = [view[rows] for view in views]
        return images if self.gives_list else images[0], targets[rows]

    def collate(self, samples: list[Any]) -> ImageBatch:
        """Run all stages on a stream's samples, seeded from torch's global generator."""
        items, seed = list(map(split_item, samples)), int(torch.randint(2**31, ()))
        draws = self.draw(seed, 0, len(items))
        self.check_target(items[0][1])
        singles, targets = self.load(items, draws)
        views, targets = self.augment(list(map(ops.stack, singles)), targets, draws)
        return self.batch(*self.finish(views, targets, draws, seed))


class Job(NamedTuple):
    """A request to read the dataset's items at `indices` as one batch.

    The i-th item is read with a seed derived from `(*seed_parts, position + i)`.
    """

    seed_parts: tuple[Any, ...]
    position: int
    indices: Sequence[int]
    # A NumPy array, because a tensor would be sent to the worker through shared memory.
    draws: np.ndarray | None = None
    buffer: int | None = None


@dataclasses.dataclass
class ImageReader:
    """Turns a `Job` into each view's images (N, C, H, W), not yet normalised, and the targets.

    If the job names one of each view's shared `buffers`, each (N, H, W, C), and the images have
    that buffer's shape and type, they are written there and None is returned in their place.
    """

    dataset: Dataset
    maker: BatchMaker
    buffers: Sequence[Tensor] = ()

    def __call__(self, job: Job) -> tuple[list[Tensor | None], Tensor]:
        draws = torch.empty(len(job.indices), 0) if job.draws is None else torch.tensor(job.draws)
        try:
            views, targets = self.maker.load(self._items(job), draws)
        except UnreadableImageError as error:
            raise UserError(f"{error}\n{SKIP_HINT}") from error
        return [self._stack(images, view, job) for view, images in enumerate(views)], targets

    def _stack(self, images: list[Tensor], view: int, job: Job) -> Tensor | None:
        if job.buffer is not None:
            rows = [image.permute(0, 2, 3, 1) for image in images]
            buffer = self.buffers[view][job.buffer]
            if all((row.dtype, row.shape[1:]) == (buffer.dtype, buffer.shape[1:]) for row in rows):
                torch.cat(rows, out=buffer)
                return None
        return ops.stack(images)

    def _items(self, job: Job) -> Iterator[tuple[ImageLike, Any]]:
        # This is a generator so that an item's transforms run before the next item's seed is set.
        may_draw = any(pipeline.needs_single_images for pipeline in self.maker.pipelines)
        for position, index in enumerate(job.indices, job.position):
            if may_draw or not is_plain(self.dataset, ImageFiles):
                seeding.seed_host(seeding.derive_seed(*job.seed_parts, position))
            yield read_item(self.dataset, index)


def _check_same_size(source: ImageLike, image: ImageFile | Tensor, mask: Tensor) -> None:
    size = image.size if isinstance(image, ImageFile) else ops.size_of(image)
    if size != ops.size_of(mask):
        name = source.path if isinstance(source, ImageFile) else "An image"
        raise UserError(f"{name} is of size {size}, but its mask is of size {ops.size_of(mask)}.")


def check_targets(targets: object, num_classes: int) -> Tensor:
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
