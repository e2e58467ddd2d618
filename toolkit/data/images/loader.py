"""Batches of normalised images: augmented for training, and not augmented for evaluation."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from toolkit.config import CfgNode
from toolkit.data.loader import Chunk, MapLoader, StepIndices
from toolkit.data.plan import BatchPlan
from toolkit.data.samplers import Sampler
from toolkit.data.stream import StreamLoader, eval_batches
from toolkit.data.workers import map_in_workers
from toolkit.utils import UserError, seeding
from toolkit.utils import device as devices
from toolkit.utils.tree import to_device

from . import ops
from .batching import BatchMaker, ImageReader, Job, View, Views, check_targets, view_pipeline
from .datasets.base import ImageFiles, ResidentImages, is_plain, read_item
from .spec import ImageSpec
from .transforms.base import build_augmentations
from .transforms.pipeline import Pipeline

MAX_CACHE_BYTES = 16 * 2**30

_TRIALS = 64

# Resident images are augmented for several steps at once, in blocks of up to this many values. A
# block shares the overhead of each call among its steps, and its floats still fit in a CPU's cache.
_CPU_BLOCK_VALUES = 2**20
_GPU_BLOCK_VALUES = 2**24

_Step = tuple[int, list[Tensor], Tensor, Tensor]  # a step's number, views, targets and draws


class _PipelinesLoader(MapLoader):
    """Reads each image once, and runs all of a `BatchMaker`'s pipelines on it."""

    def __init__(
        self, dataset: Any, plan: BatchPlan, sampler: Sampler | None, maker: BatchMaker
    ) -> None:
        super().__init__(dataset, plan, sampler)
        self.maker, self.pipeline = maker, maker.pipelines[0]
        spec = self.pipeline.spec
        one_by_one = any(pipeline.needs_single_images for pipeline in maker.pipelines)
        self.resident = _is_resident(dataset, spec) and not one_by_one
        # Try the first sample now, so that unsuitable transforms are refused before training. One
        # that was made for photos may fail on other images for only some of its random choices.
        with seeding.isolated_rng(0):
            maker.check_target(read_item(dataset, 0)[1])
            if not self.resident:
                for trial in range(_TRIALS if one_by_one and not spec.is_for_photos else 1):
                    ImageReader(dataset, maker)(
                        Job((), trial, [0], maker.draw(0, trial, 1).numpy())
                    )
        if self.resident:
            self._images, self._targets = _place_images(dataset, plan.device, maker.num_classes)

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        plan, maker = self.plan, self.maker
        produce = self._resident_steps if self.resident else self._read_steps
        for step, views, targets, draws in produce(self.step_indices(start)):
            views, targets = maker.finish(views, targets, draws, plan.seed, step, plan.rank)
            yield [Chunk(maker.batch(views, targets, c), c.stop - c.start) for c in plan.chunks]

    def _draws(self, job: StepIndices) -> Tensor:
        plan, rows = self.plan, self.plan.rows
        own = self.maker.draw(plan.seed, job.step, plan.batch_size)[rows.start : rows.stop]
        return self.pipeline.tie_to_samples(own, plan.seed, job.epoch, job.indices)

    def _resident_steps(self, steps: Iterator[StepIndices]) -> Iterator[_Step]:
        maker, device, size = self.maker, self.plan.device, len(self.plan.rows)
        made = sum(
            each.spec.in_channels * math.prod(each.spec.image_size) for each in maker.pipelines
        )
        values = _CPU_BLOCK_VALUES if device == devices.CPU else _GPU_BLOCK_VALUES
        length = max(1, values // (size * max(self._images[0].numel(), made)))
        while block := list(itertools.islice(steps, length)):
            indices = torch.cat([job.indices for job in block])
            indices = indices.to(self._images.device, non_blocking=True)
            draws = torch.cat([self._draws(job) for job in block])
            rows = [whole.index_select(0, indices) for whole in (self._images, self._targets)]
            images, targets = to_device(rows, device)
            targets = targets if targets.is_floating_point() else targets.long()
            views, targets = maker.load_batch(images.permute(0, 3, 1, 2), targets, draws)
            views, targets = maker.augment(views, targets, draws)
            for number, job in enumerate(block):
                own = slice(number * size, (number + 1) * size)
                yield job.step, [view[own] for view in views], targets[own], draws[own]

    def _read_steps(self, steps: Iterator[StepIndices]) -> Iterator[_Step]:
        plan, pipelines = self.plan, self.maker.pipelines
        buffers = [self._shared_buffers(pipeline.spec) for pipeline in pipelines]
        free = list(range(len(buffers[0])))
        pending: collections.deque[tuple[int, Job]] = collections.deque()

        def jobs() -> Iterator[Job]:
            for planned in steps:
                step, epoch, position, indices = planned
                draws, buffer = self._draws(planned).numpy(), free.pop() if free else None
                job = Job((plan.seed, "sample", epoch), position, indices.tolist(), draws, buffer)
                pending.append((step, job))
                yield job

        # After each parallel operation, torch's threads spin for a while on cores that the workers
        # need, so one thread is used if the workers fill the cores. That is done only if images are
        # just normalised, because a transform's result may depend on the number of threads.
        has_many_workers = plan.num_workers >= torch.get_num_threads()
        spares_cores = has_many_workers and all(each.augment_only_normalizes for each in pipelines)
        read = ImageReader(self.dataset, self.maker, buffers)
        for sent, targets in map_in_workers(read, jobs(), plan):
            step, job = pending.popleft()
            views = [
                shared[job.buffer].permute(0, 3, 1, 2) if images is None else images
                for images, shared in zip(sent, buffers, strict=True)
            ]
            views, targets = to_device((views, targets), plan.device)
            draws = torch.tensor(job.draws)
            with _one_thread() if spares_cores else contextlib.nullcontext():
                views, targets = self.maker.augment(views, targets, draws)
            # The buffer can be used again, because `augment` returned copies.
            if job.buffer is not None:
                free.append(job.buffer)
            yield step, views, targets, draws

    def _shared_buffers(self, spec: ImageSpec) -> Tensor:
        """Reusable shared memory for the batches that the workers are preparing.

        Allocating new shared memory for each batch would cost a fifth as much as decoding the
        JPEGs. A run on a GPU has no buffers, because its batches go through pinned memory.
        """
        plan = self.plan
        count = 2 * plan.num_workers + 1 if plan.num_workers and plan.device == devices.CPU else 0
        shape = count, len(plan.rows), *spec.image_size, spec.in_channels
        buffers = torch.empty(shape, dtype=_decoded_type(spec))
        return buffers.share_memory_() if count else buffers


class ImageLoader(_PipelinesLoader):
    """A training loader of augmented, normalised images.

    Each batch is `(images, targets)`. The images are floats (N, C, H, W). The targets are labels
    (N,), vectors (N, K) or masks (N, H, W); after a `BatchMix` they are class probabilities (N, K).

    A `ResidentImages` dataset stays on the device, unless a transform needs one image at a time.
    Every other dataset is read by workers. A step's batch depends only on the seed and the step's
    number, so the loader has no state to save.

    Args:
        dataset: a dataset of known length whose items are `(image, target)`, or images alone.
        plan: the batch size, seed, device and workers.
        spec: the images' size, channels and normalisation.
        transforms: callables on one image, `BatchTransform`s and `BatchMix`es, in order.
        sampler: the order of each epoch, as for `MapLoader`. By default the samples are shuffled.
        num_classes: the number of classes, or 0 if there are none. Mixing needs it, and labels are
            checked against it.
        mask_fill: the label for a mask's padding. Give the label that the loss ignores.
        channels_last: whether the images are channels-last in memory.
        normalize: if false, 8-bit images stay uint8, for a model that normalises them itself.

    Raises:
        UserError: if the transforms do not suit the images or the targets, an image is unreadable,
            a label is out of range, or the dataset has fewer samples than one batch.
    """

    def __init__(
        self,
        dataset: Dataset,
        plan: BatchPlan,
        spec: ImageSpec,
        transforms: Sequence[Any] = (),
        sampler: Sampler | None = None,
        *,
        num_classes: int = 0,
        mask_fill: int = 255,
        channels_last: bool = True,
        normalize: bool = True,
    ) -> None:
        pipeline = Pipeline(transforms, spec, num_classes, mask_fill, normalize, knows_samples=True)
        super().__init__(dataset, plan, sampler, BatchMaker([pipeline], num_classes, channels_last))


class _StreamLoader(StreamLoader):
    """Gives the same kind of batches from a stream. The workers augment each chunk."""

    def __init__(self, dataset: IterableDataset, plan: BatchPlan, maker: BatchMaker) -> None:
        super().__init__(dataset, plan, maker.collate)
        self.pipeline = maker.pipelines[0]


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _is_resident(dataset: Dataset, spec: ImageSpec) -> bool:
    """Whether the dataset holds all its images in one tensor, and they need no decoding."""
    return is_plain(dataset, ResidentImages) and not (spec.bands or spec.value_range)


def _decoded_type(spec: ImageSpec) -> torch.dtype:
    return torch.float32 if spec.value_range else torch.uint8


def _place_images(
    dataset: ResidentImages, device: torch.device, num_classes: int
) -> tuple[Tensor, Tensor]:
    """The dataset's images as (N, H, W, C) and its targets, on `device` if there is room.

    They stay on the CPU if they would take more than a quarter of the device's memory.
    """
    images, targets = dataset.images.permute(0, 2, 3, 1), dataset.targets
    if targets.ndim == 1:
        targets = check_targets(targets, num_classes)
    if images.nbytes + targets.nbytes > devices.total_memory(device) / 4:
        device = devices.CPU
    return images.to(device).contiguous(), targets.to(device)


def build_image_loader(
    cfg: CfgNode,
    dataset: Dataset,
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
        A loader whose batches are those of `ImageLoader`.

    Raises:
        UserError: if an augmentation cannot be built, the cache would exceed 16 GiB, or
            `ImageLoader` refuses the data.
    """
    transforms = build_augmentations(cfg, spec, num_classes)
    dataset, spec = _cached(cfg, dataset, plan, spec)
    knows_samples = not isinstance(dataset, IterableDataset)
    pipeline = Pipeline(transforms, spec, num_classes, mask_fill, knows_samples=knows_samples)
    return _loader(dataset, plan, sampler, BatchMaker([pipeline], num_classes, channels_last))


def build_view_loader(
    cfg: CfgNode,
    dataset: Dataset,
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
        own = dataclasses.replace(spec, image_size=view.size or spec.image_size)
        transforms = build_augmentations(cfg, own) if view.transforms is None else view.transforms
        pipelines.append(view_pipeline(view, own, transforms))
    maker = BatchMaker(pipelines, num_classes, channels_last, gives_list=True)
    return _loader(dataset, plan, sampler, maker)


def _loader(
    dataset: Dataset, plan: BatchPlan, sampler: Sampler | None, maker: BatchMaker
) -> MapLoader | StreamLoader:
    if isinstance(dataset, IterableDataset):
        return _StreamLoader(dataset, plan, maker)
    return _PipelinesLoader(dataset, plan, sampler, maker)


def _cached(cfg: CfgNode, dataset: Any, plan: BatchPlan, spec: ImageSpec) -> tuple[Any, ImageSpec]:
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
        return torch.empty(shape, dtype=dtype).permute(0, 3, 1, 2)

    images, targets = allocate(_decoded_type(spec)), []
    uncropped = dataclasses.replace(spec, image_size=(height, width), crop_fraction=1.0)
    maker, start = BatchMaker([Pipeline((), uncropped)]), 0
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
    dataset: Any,
    plan: BatchPlan,
    spec: ImageSpec,
    *,
    num_classes: int = 0,
    channels_last: bool = True,
) -> Iterator[tuple[Tensor, Tensor]]:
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
    maker = BatchMaker([Pipeline((), spec)], num_classes, channels_last)
    if isinstance(dataset, IterableDataset):
        yield from eval_batches(dataset, plan, maker.collate)
        return
    read = _slice_in_order if _is_resident(dataset, spec) else _read_in_order
    for (images,), targets in read(dataset, plan.test_shard(len(dataset)), plan, maker):
        images, targets = (each.to(plan.device, non_blocking=True) for each in (images, targets))
        yield ops.in_layout(spec.normalize(images), channels_last), targets


def _batches_of(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _read_in_order(
    dataset: Dataset, indices: range, plan: BatchPlan, maker: BatchMaker
) -> Iterator[Views]:
    batches = _batches_of(indices, plan.test_batch_size)
    jobs = [Job((plan.seed, "evaluation"), batch.start, batch) for batch in batches]
    workers = min(plan.num_workers, max(len(jobs) - 1, 0))
    return map_in_workers(ImageReader(dataset, maker), jobs, plan, workers)


def _slice_in_order(
    dataset: ResidentImages, indices: range, plan: BatchPlan, maker: BatchMaker
) -> Iterator[Views]:
    for batch in _batches_of(indices, plan.test_batch_size):
        rows = slice(batch.start, batch.stop)
        targets = check_targets(dataset.targets[rows].clone(), maker.num_classes)
        images = dataset.images[rows].to(plan.device, non_blocking=True)
        yield maker.load_batch(images, targets, torch.empty(len(batch), 0))
