"""Batches that hold several independently augmented views of each image."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from toolkit.config import CfgNode
from toolkit.data.loader import Chunk, MapLoader, StepIndices
from toolkit.data.plan import BatchPlan
from toolkit.data.samplers import Sampler
from toolkit.data.stream import StreamLoader
from toolkit.data.workers import map_in_workers
from toolkit.utils import UserError, seeding
from toolkit.utils.tree import to_device

from . import ops
from .datasets.base import ImageFiles, is_plain, read_item, split_item
from .datasets.screening import SKIP_HINT
from .decoding import ImageFile, UnreadableImageError, to_mask
from .loader import count_trials, decode_all, is_resident, place_images
from .reader import Job, check_targets
from .spec import ImageSpec
from .transforms.base import BatchMix
from .transforms.erasing import DualCutout
from .transforms.geometric import RandomResizedCrop
from .transforms.per_image import name_of
from .transforms.pipeline import Pipeline
from .transforms.registry import build_augmentations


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


def build_view_loader(
    cfg: CfgNode,
    dataset: Any,
    plan: BatchPlan,
    spec: ImageSpec,
    views: Sequence[View],
    sampler: Sampler | None = None,
    *,
    num_classes: int = 0,
    channels_last: bool = True,
) -> MapLoader | StreamLoader:
    """Build a training loader that gives several differently augmented views of each image.

    An image is read once, however many views it has. With `DATASETS.CACHE`, an `ImageFiles` dataset
    is first decoded into memory.

    Args:
        cfg: the run's config, for `INPUT.AUGMENTATIONS` and `DATASETS.CACHE`.
        dataset: a dataset or a stream whose items are `(image, label)`, or images alone.
        plan: the batch size, seed, device and workers.
        spec: the images' size, channels and normalisation.
        views: one `View` for each view to make.
        sampler: the order of each epoch, as for `MapLoader`. A stream does not use it.
        num_classes: the number of classes, which labels are checked against. 0 skips the check.
        channels_last: whether the images are channels-last in memory.

    Returns:
        A loader whose batches are `(views, labels)`. `views` is a list with normalised images
        (N, C, H, W) for each view. `labels` has shape (N,), and is -1 for an unlabelled image.

    Raises:
        UserError: if the dataset has masks, a transform mixes images or does not suit them, or a
            view has a `scale` and its transforms do not have exactly one `random_resized_crop`.
    """
    if cfg.DATASETS.CACHE and is_plain(dataset, ImageFiles):
        dataset, spec = decode_all(dataset, plan, spec), spec.after_decoding()
    maker = _ViewMaker([_pipeline(cfg, spec, view) for view in views], num_classes, channels_last)
    if isinstance(dataset, IterableDataset):
        return StreamLoader(dataset, plan, maker.collate)
    return _ViewLoader(dataset, plan, sampler, maker)


def _pipeline(cfg: CfgNode, spec: ImageSpec, view: View) -> Pipeline:
    spec = dataclasses.replace(spec, image_size=view.size or spec.image_size)
    given = build_augmentations(cfg, spec) if view.transforms is None else view.transforms
    if mixer := next((each for each in given if isinstance(each, BatchMix | DualCutout)), None):
        raise UserError(
            f"INPUT.AUGMENTATIONS: {name_of(mixer)} does not give one view of one image. Remove it."
        )
    transforms = list(given)
    if view.scale:
        crops = [i for i, each in enumerate(given) if isinstance(each, RandomResizedCrop)]
        if len(crops) != 1:
            raise UserError(
                "INPUT.AUGMENTATIONS must list random_resized_crop once, for the views that crop "
                "another share of the image."
            )
        transforms[crops[0]] = RandomResizedCrop(spec.image_size, view.scale, given[crops[0]].ratio)
    return Pipeline(transforms, spec)


@dataclasses.dataclass
class _ViewMaker:
    """Runs each view's pipeline. An image's row of draws has the columns of all views in order."""

    pipelines: list[Pipeline]
    num_classes: int
    channels_last: bool

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        seeds = (seeding.derive_seed(seed, "view", view) for view in itertools.count())
        return torch.cat([each.draw(next(seeds), step, count) for each in self.pipelines], 1)

    def _with_draws(self, draws: Tensor) -> Iterator[tuple[Pipeline, Tensor]]:
        columns = draws.split([each.num_draws for each in self.pipelines], dim=-1)
        return zip(self.pipelines, columns, strict=True)

    def load(self, items: Iterable[tuple[Any, Any]], draws: Tensor) -> tuple[list[Tensor], Tensor]:
        """Run each view's per-image stage. Returns each view's batch, and the labels."""
        loaded, labels = [], []
        for (image, label), row in zip(items, draws, strict=True):
            if to_mask(label) is not None:
                raise UserError("DATASETS.TRAIN has masks, but views are made of images alone.")
            image = self.pipelines[0].spec.decode_unless_jpeg(image)
            if isinstance(image, ImageFile):
                image = image.to_tensor(self._shrink(image.size, row))
            loaded.append([each.load(image, None, own)[0] for each, own in self._with_draws(row)])
            labels.append(label)
        views = [list(images) for images in zip(*loaded, strict=True)]
        if any(len({ops.size_of(image) for image in images}) > 1 for images in views):
            raise UserError("INPUT.AUGMENTATIONS gave one view several sizes. Add a crop to them.")
        return list(map(ops.stack, views)), check_targets(default_collate(labels), self.num_classes)

    def _shrink(self, size: ops.Size, row: Tensor) -> float:
        """The factor by which a file may be shrunk in decoding without any view losing detail."""
        factors = []
        for pipeline, own in self._with_draws(row):
            crop = next(iter(pipeline.transforms), None)
            if not isinstance(crop, RandomResizedCrop):
                return 1.0
            *_, height, width = crop.box(size, own[: crop.num_draws].tolist())
            factors += [height / crop.size[0], width / crop.size[1]]
        return min(factors)

    def load_batch(self, images: Tensor, labels: Tensor, draws: Tensor) -> list[Tensor]:
        """Like `load`, for a batch of resident images."""
        pairs = self._with_draws(draws)
        return [each.load_batch(images.clone(), labels, own)[0] for each, own in pairs]

    def augment(self, views: list[Tensor], labels: Tensor, draws: Tensor) -> list[Tensor]:
        return [
            ops.in_layout(pipeline.augment(images, labels, own)[0], self.channels_last)
            for images, (pipeline, own) in zip(views, self._with_draws(draws), strict=True)
        ]

    def collate(self, samples: list[Any]) -> tuple[list[Tensor], Tensor]:
        """Load and augment a stream's samples, seeded from torch's global generator."""
        draws = self.draw(int(torch.randint(2**31, ())), 0, len(samples))
        views, labels = self.load(map(split_item, samples), draws)
        return self.augment(views, labels, draws), labels


@dataclasses.dataclass
class _ViewReader:
    """Reads the images of a `Job` and makes their views. It runs in the loader workers."""

    dataset: Any
    maker: _ViewMaker

    def __call__(self, job: Job) -> tuple[list[Tensor], Tensor]:
        try:
            return self.maker.load(self._items(job), torch.tensor(job.draws))
        except UnreadableImageError as error:
            raise UserError(f"{error}\n{SKIP_HINT}") from error

    def _items(self, job: Job) -> Iterator[tuple[Any, Any]]:
        for position, index in enumerate(job.indices, job.position):
            seeding.seed_host(seeding.derive_seed(*job.seed_parts, position))
            yield read_item(self.dataset, index)


class _ViewLoader(MapLoader):
    """Like `ImageLoader`, it keeps resident images on the device, and has no state to save."""

    def __init__(
        self, dataset: Any, plan: BatchPlan, sampler: Sampler | None, maker: _ViewMaker
    ) -> None:
        super().__init__(dataset, plan, sampler)
        self.maker, self.read = maker, _ViewReader(dataset, maker)
        # Try the first sample now, so that unsuitable transforms are refused before training.
        with seeding.isolated_rng(0):
            for trial in range(max(map(count_trials, maker.pipelines))):
                self.read(Job((), trial, [0], maker.draw(0, trial, 1).numpy()))
        one_by_one = any(pipeline.needs_single_images for pipeline in maker.pipelines)
        self.resident = is_resident(dataset, maker.pipelines[0].spec) and not one_by_one
        if self.resident:
            self._images, self._labels = place_images(dataset, plan.device, maker.num_classes)

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        produce = self._resident_steps if self.resident else self._read_steps
        for views, labels, draws in produce(self.step_indices(start)):
            views = self.maker.augment(views, labels, draws)
            yield [
                Chunk(([view[rows] for view in views], labels[rows]), rows.stop - rows.start)
                for rows in self.plan.chunks
            ]

    def _draws(self, step: int) -> Tensor:
        plan = self.plan
        return self.maker.draw(plan.seed, step, plan.batch_size)[plan.rows.start : plan.rows.stop]

    def _resident_steps(self, steps: Iterator[StepIndices]) -> Iterator[Any]:
        for step in steps:
            indices = step.indices.to(self._images.device, non_blocking=True)
            rows = [whole.index_select(0, indices) for whole in (self._images, self._labels)]
            (images, labels), draws = to_device(rows, self.plan.device), self._draws(step.step)
            yield self.maker.load_batch(images.permute(0, 3, 1, 2), labels, draws), labels, draws

    def _read_steps(self, steps: Iterator[StepIndices]) -> Iterator[Any]:
        plan = self.plan
        ahead, behind = itertools.tee(
            Job((plan.seed, "sample", epoch), position, indices.tolist(), self._draws(step).numpy())
            for step, epoch, position, indices in steps
        )
        for loaded, job in zip(map_in_workers(self.read, ahead, plan), behind, strict=True):
            yield *to_device(loaded, plan.device), torch.tensor(job.draws)
