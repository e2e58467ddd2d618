"""Batches of normalised images: augmented for training, and not augmented for evaluation."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.utils import Range, Size, UserError, map_tensors, seeding, to_device
from toolkit.utils import device as devices

from ..batches import Chunk, Request, in_order
from ..index import DatasetLike, MapDataset
from ..loader import MapLoader, StepIndices, Steps
from ..plan import BatchPlan
from ..samplers import Sampler
from ..stream import StreamLoader, eval_batches
from . import ops
from .batching import BatchMaker, Views
from .datasets.base import ImageFiles, ResidentImages, is_plain, read_item
from .reading import Job, is_resident, read_batches
from .spec import ImageSpec
from .transforms.base import BatchMix, LabelledImages, build_augmentations
from .transforms.erasing import DualCutout
from .transforms.geometric import RandomResizedCrop
from .transforms.per_image import refusal
from .transforms.pipeline import Pipeline

MAX_CACHE_BYTES = 16 * 2**30

_TRIALS = 64

# Resident images are augmented for several steps at once, in blocks of up to this many values. A
# block shares the overhead of each call among its steps, and its floats still fit in a CPU's cache.
_CPU_BLOCK_VALUES = 2**20
_GPU_BLOCK_VALUES = 2**24


class ImageLoader(MapLoader):
    """A training loader that reads each image once, and runs all of `maker`'s pipelines on it.

    A `ResidentImages` dataset stays on the device, unless a transform needs one image at a time.
    Every other dataset is read by workers. A step's batch depends only on the seed and the step's
    number, so the loader has no state to save.
    """

    def __init__(
        self,
        dataset: MapDataset,
        plan: BatchPlan,
        maker: BatchMaker,
        sampler: Sampler | None = None,
    ) -> None:
        super().__init__(dataset, plan, sampler)
        self.maker = maker
        self.pipeline = maker.pipeline
        self._source = dataset
        self._block_steps = 1
        # Try the first sample now, so that unsuitable transforms are refused before training. One
        # that was made for photos may fail on other images for only some of its random choices.
        with seeding.isolated_rng(0):
            maker.check_target(read_item(dataset, 0)[1])
        is_doubtful = self.pipeline.needs_single_images and not self.pipeline.spec.is_for_photos
        count = _TRIALS if is_doubtful else 1
        trials = [
            (Request((), i, np.array([0])), maker.draw(0, i, 1).numpy()) for i in range(count)
        ]
        list(read_batches(dataset, maker, trials, BatchPlan(1)))
        if not is_resident(dataset, maker):
            return
        # The images go to the device, unless they would take over a quarter of its memory.
        images = dataset.images
        targets = dataset.targets
        device = plan.device
        specs = [pipeline.spec for pipeline in maker.pipelines]
        made = sum(spec.in_channels * math.prod(spec.image_size) for spec in specs)
        values = _CPU_BLOCK_VALUES if device == devices.CPU else _GPU_BLOCK_VALUES
        self._block_steps = max(1, values // (len(plan.rows) * max(images[0].numel(), made)))
        if images.nbytes + targets.nbytes > devices.total_memory(device) / 4:
            device = devices.CPU
        self._source = ResidentImages(ops.channels_last(images.to(device)), targets.to(device), ())

    def steps(self, start: int) -> Steps:
        plan = self.plan
        maker = self.maker
        size = len(plan.rows)
        step = start
        # After each parallel operation, torch's threads spin for a while on cores that the workers
        # need, so one thread is used if the workers fill the cores. That is done only if images are
        # just normalised, because a transform's result may depend on the number of threads.
        spares_cores = (
            plan.num_workers >= torch.get_num_threads()
            and not is_resident(self._source, maker)
            and self.pipeline.augment_only_normalizes
        )
        jobs, jobs_ahead = itertools.tee(self._jobs(start))
        for loaded in read_batches(self._source, maker, jobs_ahead, plan, size):
            views, targets = to_device(loaded, plan.device)
            draws = torch.from_numpy(next(jobs)[1])
            with devices.using_threads(1) if spares_cores else nullcontext():
                views, targets = maker.augment(views, targets, draws)
            for first in range(0, len(draws), size):
                own = _rows((views, targets, draws), slice(first, first + size))
                batch = maker.finish(*own, plan.seed, step, plan.rank)
                yield [Chunk(_rows(batch, rows), rows.stop - rows.start) for rows in plan.chunks]
                step += 1

    def _jobs(self, start: int) -> Iterator[Job]:
        steps = self.step_indices(start)
        while True:
            block = list(itertools.islice(steps, self._block_steps))
            indices = np.concatenate([each.indices for each in block])
            draws = np.concatenate([self._draws(each) for each in block])
            yield (
                Request((self.plan.seed, "sample", block[0].epoch), block[0].position, indices),
                draws,
            )

    def _draws(self, step: StepIndices) -> Tensor:
        plan = self.plan
        rows = plan.rows
        draws = self.maker.draw(plan.seed, step.step, plan.batch_size)[rows.start : rows.stop]
        for transform, columns in self.pipeline.tied_to_samples:
            draws[:, columns] = transform.draws_for(plan.seed, step.epoch, step.indices)
        return draws


def _rows(batch: object, rows: slice) -> Any:
    return map_tensors(operator.itemgetter(rows), batch)


class _StreamLoader(StreamLoader):
    """Gives the same kind of batches from a stream. The workers augment each chunk."""

    def __init__(self, dataset: IterableDataset, plan: BatchPlan, maker: BatchMaker) -> None:
        super().__init__(dataset, plan, maker.collate)
        self.pipeline = maker.pipeline


def build_image_loader(
    cfg: CfgNode,
    dataset: DatasetLike,
    plan: BatchPlan,
    spec: ImageSpec,
    sampler: Sampler | None = None,
    *,
    num_classes: int = 0,
    mask_fill: int = 255,
    channels_last: bool = True,
) -> MapLoader | StreamLoader:
    """Build the training loader for an image dataset, as the config describes it.

    The loader applies `INPUT.AUGMENTATIONS`. With `DATASETS.CACHE`, an `ImageFiles` dataset is
    first decoded into memory.

    Args:
        cfg: the run's config.
        dataset: a dataset or a stream whose items are `(image, target)`, or images alone.
        plan: the batch size, seed, device and workers.
        spec: the images' size, channels and normalisation.
        sampler: the order of each epoch, as for `MapLoader`. A stream does not use it.
        num_classes: the number of classes, or 0 if there are none. Mixing needs it, and labels are
            checked against it.
        mask_fill: the label for a mask's padding. Give the label that the loss ignores.
        channels_last: whether the images are channels-last in memory.

    Returns:
        A loader whose batches are `(images, targets)`. The images are normalised floats (N, C, H,
        W). The targets are labels (N,), vectors (N, K) or masks (N, H, W); after a `BatchMix` they
        are class probabilities (N, K).

    Raises:
        UserError: if the transforms cannot be built or do not suit the data, the cache would exceed
            16 GiB, an image is unreadable, a label is out of range, or the dataset has fewer
            samples than one batch.
    """
    transforms = build_augmentations(cfg, spec, num_classes)
    dataset, spec = _cached(cfg, dataset, plan, spec)
    pipeline = Pipeline(transforms, spec, num_classes, mask_fill)
    return _loader(dataset, plan, sampler, BatchMaker([pipeline], channels_last))


@dataclass(frozen=True)
class View:
    """Describes one of the views that `build_view_loader` makes of every image.

    A view is augmented by `INPUT.AUGMENTATIONS`, with its own random numbers.

    Attributes:
        size: the view's height and width, in pixels. None uses the model's input size.
        scale: the least and greatest fraction of an image's area to crop. It replaces the `scale`
            of `random_resized_crop`, which must then be listed exactly once.
    """

    size: Size | None = None
    scale: Range | None = None


def build_view_loader(
    cfg: CfgNode,
    dataset: DatasetLike,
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
    dataset, spec = _cached(cfg, dataset, plan, spec)
    pipelines = []
    for view in views:
        own = replace(spec, image_size=view.size or spec.image_size)
        transforms = build_augmentations(cfg, own)
        for transform in transforms:
            if isinstance(transform, BatchMix | DualCutout):
                raise refusal(transform, "does not give one view of one image. Remove it.")
        crops = [each for each in transforms if isinstance(each, RandomResizedCrop)]
        if view.scale:
            if len(crops) != 1:
                raise UserError(
                    "INPUT.AUGMENTATIONS must list random_resized_crop once, for the views that "
                    "crop another share of the image."
                )
            crop = RandomResizedCrop(own.image_size, view.scale, crops[0].ratio)
            transforms[transforms.index(crops[0])] = crop
        pipelines.append(Pipeline(transforms, own, num_classes))
    return _loader(dataset, plan, sampler, BatchMaker(pipelines, channels_last, gives_list=True))


def _loader(
    dataset: DatasetLike, plan: BatchPlan, sampler: Sampler | None, maker: BatchMaker
) -> MapLoader | StreamLoader:
    tied = maker.pipeline.tied_to_samples
    if tied and (maker.gives_list or isinstance(dataset, IterableDataset)):
        raise refusal(
            tied[0][0],
            "follows each sample from epoch to epoch, which streams and multi-view loaders cannot "
            "do. Use a random transform instead, such as horizontal_flip.",
        )
    if isinstance(dataset, IterableDataset):
        return _StreamLoader(dataset, plan, maker)
    return ImageLoader(dataset, plan, maker, sampler)


def _cached(
    cfg: CfgNode, dataset: DatasetLike, plan: BatchPlan, spec: ImageSpec
) -> tuple[DatasetLike, ImageSpec]:
    """With `DATASETS.CACHE`, decode all files into one tensor, before the centre crop."""
    if not (cfg.DATASETS.CACHE and is_plain(dataset, ImageFiles)):
        return dataset, spec
    height, width = (int(side / spec.crop_fraction) for side in spec.image_size)

    def allocate(dtype: torch.dtype) -> Tensor:
        shape = len(dataset), height, width, spec.in_channels
        size = math.prod(shape) * dtype.itemsize
        if size > MAX_CACHE_BYTES:
            raise UserError(
                f"DATASETS.CACHE would take {size / 2**30:.0f} GiB in each process; the "
                f"limit is {MAX_CACHE_BYTES // 2**30}. Turn it off, or lower INPUT.SIZE."
            )
        return ops.to_nchw(torch.empty(shape, dtype=dtype))

    images = allocate(spec.dtype)
    targets = []
    start = 0
    uncropped = replace(spec, image_size=(height, width), crop_fraction=1.0)
    maker = BatchMaker([Pipeline((), uncropped)])
    for (batch,), own in _read_in_order(dataset, range(len(dataset)), plan, maker):
        # A batch arrives as floats if there is even one 16-bit photo among its 8-bit ones.
        if batch.is_floating_point() and not images.is_floating_point():
            images = torch.div(images, 255, out=allocate(torch.float32))
        images[start : start + len(batch)] = batch if batch.dtype == images.dtype else batch / 255
        start += len(batch)
        # Copy the targets, because each tensor from a worker keeps a file descriptor open.
        targets.append(own.clone())
    return ResidentImages(images, torch.cat(targets), dataset.classes), spec.after_decoding()


def image_eval_batches(
    dataset: DatasetLike,
    plan: BatchPlan,
    spec: ImageSpec,
    *,
    num_classes: int = 0,
    channels_last: bool = True,
) -> Iterator[LabelledImages]:
    """Read this rank's part of an image dataset for evaluation, without augmentation.

    Each rank reads a consecutive part of a dataset of known length, and no sample is repeated to
    make the parts equal. A stream is divided as in `eval_batches`.

    Args:
        dataset: a dataset or a stream whose items are `(image, target)`, or images alone.
        plan: the evaluation batch size, device, workers and rank.
        spec: the images' size, channels and normalisation.
        num_classes: the number of classes, which labels are checked against. 0 skips the check.
        channels_last: whether the images are channels-last in memory.

    Yields:
        Normalised images (N, C, H, W) and their targets, both on the device.

    Raises:
        UserError: if an image is unreadable or does not suit `spec`, or a label is out of range.
    """
    maker = BatchMaker([Pipeline((), spec, num_classes)], channels_last)
    if isinstance(dataset, IterableDataset):
        yield from eval_batches(dataset, plan, maker.collate)
        return
    for loaded in _read_in_order(dataset, plan.test_shard(len(dataset)), plan, maker):
        (images,), targets = to_device(loaded, plan.device)
        yield ops.in_layout(spec.normalize(images), channels_last), targets


def _read_in_order(
    dataset: MapDataset, indices: range, plan: BatchPlan, maker: BatchMaker
) -> Iterator[Views]:
    requests, plan = in_order(indices, plan)
    jobs = ((each, np.empty((len(each.indices), 0))) for each in requests)
    return read_batches(dataset, maker, jobs, plan)
