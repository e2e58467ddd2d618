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
from torch.utils.data import IterableDataset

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
from .datasets.base import ImageFiles, ResidentImages, is_plain, read_item
from .decoding import to_mask
from .reader import ImageReader, Job, StreamCollate, check_targets
from .spec import ImageSpec
from .transforms.pipeline import Pipeline
from .transforms.registry import build_augmentations

MAX_CACHE_BYTES = 16 * 2**30

_TRIALS = 64

# Resident images are augmented for several steps at once, in blocks of up to this many values. A
# block shares the overhead of each call among its steps, and its floats still fit in a CPU's cache.
_CPU_BLOCK_VALUES = 2**20
_GPU_BLOCK_VALUES = 2**24

_Step = tuple[int, Tensor, Tensor, Tensor]  # a step's number, images, targets and draws


class ImageLoader(MapLoader):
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
        dataset: Any,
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
        super().__init__(dataset, plan, sampler)
        self.pipeline = Pipeline(
            transforms, spec, num_classes, mask_fill, normalize, knows_samples=True
        )
        self.channels_last = channels_last
        self.resident = is_resident(dataset, spec) and not self.pipeline.needs_single_images
        # Try the first sample now, so that unsuitable transforms are refused before training.
        with seeding.isolated_rng(0):
            self.pipeline.check_targets(masks=to_mask(read_item(dataset, 0)[1]) is not None)
            if not self.resident:
                for trial in range(count_trials(self.pipeline)):
                    job = Job((), trial, [0], self.pipeline.draw(0, trial, 1).numpy())
                    ImageReader(dataset, self.pipeline)(job)
        if self.resident:
            self._images, self._targets = place_images(dataset, plan.device, num_classes)

    def steps(self, start: int) -> Iterator[list[Chunk]]:
        plan, produce = self.plan, self._resident_steps if self.resident else self._streamed_steps
        for step, images, targets, draws in produce(self.step_indices(start)):
            images, targets = self.pipeline.mix(images, targets, draws, plan.seed, step, plan.rank)
            images = ops.in_layout(images, self.channels_last)
            yield [Chunk((images[c], targets[c]), c.stop - c.start) for c in plan.chunks]

    def _draws(self, job: StepIndices) -> Tensor:
        plan, rows = self.plan, self.plan.rows
        own = self.pipeline.draw(plan.seed, job.step, plan.batch_size)[rows.start : rows.stop]
        return self.pipeline.tie_to_samples(own, plan.seed, job.epoch, job.indices)

    def _resident_steps(self, steps: Iterator[StepIndices]) -> Iterator[_Step]:
        pipeline, device, size = self.pipeline, self.plan.device, len(self.plan.rows)
        spec = pipeline.spec
        per_image = max(self._images[0].numel(), spec.in_channels * math.prod(spec.image_size))
        values = _CPU_BLOCK_VALUES if device == devices.CPU else _GPU_BLOCK_VALUES
        length = max(1, values // (size * per_image))
        while block := list(itertools.islice(steps, length)):
            numbers = [job.step for job in block]
            indices = torch.cat([job.indices for job in block])
            indices = indices.to(self._images.device, non_blocking=True)
            draws = torch.cat([self._draws(job) for job in block])
            rows = [whole.index_select(0, indices) for whole in (self._images, self._targets)]
            images, targets = to_device(rows, device)
            batch = pipeline.load_batch(images.permute(0, 3, 1, 2), _widen(targets), draws)
            parts = (tensor.split(size) for tensor in (*pipeline.augment(*batch, draws), draws))
            yield from zip(numbers, *parts, strict=True)

    def _streamed_steps(self, steps: Iterator[StepIndices]) -> Iterator[_Step]:
        plan, buffers = self.plan, self._shared_buffers()
        free, pending = list(range(len(buffers))), collections.deque[tuple[int, Job]]()

        def jobs() -> Iterator[Job]:
            for planned in steps:
                step, epoch, position, indices = planned
                seed_parts, draws = (plan.seed, "sample", epoch), self._draws(planned).numpy()
                job = Job(
                    seed_parts, position, indices.tolist(), draws, free.pop() if free else None
                )
                pending.append((step, job))
                yield job

        # After each parallel operation, torch's threads spin for a while on cores that the workers
        # need, so one thread is used if the workers fill the cores. That is done only if images are
        # just normalised, because a transform's result may depend on the number of threads.
        has_many_workers = plan.num_workers >= torch.get_num_threads()
        spares_cores = has_many_workers and self.pipeline.augment_only_normalizes
        read = ImageReader(self.dataset, self.pipeline, buffers)
        for images, targets in map_in_workers(read, jobs(), plan):
            step, job = pending.popleft()
            images = buffers[job.buffer].permute(0, 3, 1, 2) if images is None else images
            images, targets = to_device((images, targets), plan.device)
            draws = torch.tensor(job.draws)
            with _one_thread() if spares_cores else contextlib.nullcontext():
                images, targets = self.pipeline.augment(images, targets, draws)
            # The buffer can be used again, because `augment` returned a copy.
            free += [] if job.buffer is None else [job.buffer]
            yield step, images, targets, draws

    def _shared_buffers(self) -> Tensor:
        """Reusable shared memory for the batches that the workers are preparing.

        Allocating new shared memory for each batch would cost a fifth as much as decoding the
        JPEGs. A run on a GPU has no buffers, because its batches go through pinned memory.
        """
        plan, spec = self.plan, self.pipeline.spec
        count = 2 * plan.num_workers + 1 if plan.num_workers and plan.device == devices.CPU else 0
        shape = count, len(plan.rows), *spec.image_size, spec.in_channels
        buffers = torch.empty(shape, dtype=_decoded_type(spec))
        return buffers.share_memory_() if count else buffers


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def count_trials(pipeline: Pipeline) -> int:
    """How many times a loader runs `pipeline` on the first sample before training.

    A per-image transform made for photos may fail on other images for only some of its random
    choices, so one trial would not be enough for such images.
    """
    return _TRIALS if pipeline.needs_single_images and not pipeline.spec.is_for_photos else 1


def is_resident(dataset: Any, spec: ImageSpec) -> bool:
    """Whether the dataset holds all its images in one tensor, and they need no decoding."""
    return is_plain(dataset, ResidentImages) and not (spec.bands or spec.value_range)


def _decoded_type(spec: ImageSpec) -> torch.dtype:
    return torch.float32 if spec.value_range else torch.uint8


def place_images(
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


def _widen(targets: Tensor) -> Tensor:
    return targets if targets.is_floating_point() else targets.long()


class ImageStreamLoader(StreamLoader):
    """Gives batches like `ImageLoader`'s from a stream. The workers augment each chunk."""

    def __init__(
        self, dataset: Any, plan: BatchPlan, pipeline: Pipeline, channels_last: bool
    ) -> None:
        super().__init__(dataset, plan, StreamCollate(pipeline, channels_last))
        self.pipeline = pipeline


def build_image_loader(
    cfg: CfgNode,
    dataset: Any,
    plan: BatchPlan,
    spec: ImageSpec,
    sampler: Sampler | None = None,
    *,
    num_classes: int = 0,
    mask_fill: int = 255,
    channels_last: bool = True,
) -> ImageLoader | ImageStreamLoader:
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
        An `ImageLoader`, or for an `IterableDataset` a `StreamLoader` with the same kind of
        batches.

    Raises:
        UserError: if an augmentation cannot be built, the cache would exceed 16 GiB, or
            `ImageLoader` refuses the data.
    """
    transforms = build_augmentations(cfg, spec, num_classes)
    if isinstance(dataset, IterableDataset):
        pipeline = Pipeline(transforms, spec, num_classes, mask_fill)
        return ImageStreamLoader(dataset, plan, pipeline, channels_last)
    if cfg.DATASETS.CACHE and is_plain(dataset, ImageFiles):
        dataset, spec = decode_all(dataset, plan, spec), spec.after_decoding()
    options: dict[str, Any] = {"mask_fill": mask_fill, "channels_last": channels_last}
    return ImageLoader(dataset, plan, spec, transforms, sampler, num_classes=num_classes, **options)


def decode_all(dataset: ImageFiles, plan: BatchPlan, spec: ImageSpec) -> ResidentImages:
    """Decode all files into one tensor for `DATASETS.CACHE`, before the centre crop."""
    height, width = (int(side / spec.crop_fraction) for side in spec.image_size)
    shape = len(dataset), height, width, spec.in_channels
    size = math.prod(shape) * _decoded_type(spec).itemsize
    if size > MAX_CACHE_BYTES:
        raise UserError(
            f"DATASETS.CACHE would take {size / 2**30:.0f} GiB in each process; the "
            f"limit is {MAX_CACHE_BYTES // 2**30}. Turn it off, or lower INPUT.SIZE."
        )
    images = torch.empty(shape, dtype=_decoded_type(spec)).permute(0, 3, 1, 2)
    uncropped = dataclasses.replace(spec, image_size=(height, width), crop_fraction=1.0)
    batches = _read_in_order(dataset, range(len(dataset)), plan, Pipeline((), uncropped))
    targets = []
    for place, (batch, own) in zip(images.split(plan.test_batch_size), batches, strict=True):
        # A batch arrives as floats if there is even one 16-bit photo among its 8-bit ones.
        place.copy_(batch if batch.dtype == place.dtype else (batch * 255).round())
        # Copy the targets, because each tensor from a worker keeps a file descriptor open.
        targets.append(own.clone())
    return ResidentImages(images, torch.cat(targets), dataset.classes)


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
    pipeline = Pipeline((), spec, num_classes)
    if isinstance(dataset, IterableDataset):
        yield from eval_batches(dataset, plan, StreamCollate(pipeline, channels_last))
        return
    read = _slice_in_order if is_resident(dataset, spec) else _read_in_order
    for batch in read(dataset, plan.test_shard(len(dataset)), plan, pipeline):
        images, targets = (tensor.to(plan.device, non_blocking=True) for tensor in batch)
        yield ops.in_layout(spec.normalize(images), channels_last), targets


def _batches_of(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def _read_in_order(
    dataset: Any, indices: range, plan: BatchPlan, pipeline: Pipeline
) -> Iterator[tuple[Tensor, Tensor]]:
    batches = _batches_of(indices, plan.test_batch_size)
    jobs = [Job((plan.seed, "evaluation"), batch.start, batch) for batch in batches]
    workers = min(plan.num_workers, max(len(jobs) - 1, 0))
    return map_in_workers(ImageReader(dataset, pipeline), jobs, plan, workers)


def _slice_in_order(
    dataset: ResidentImages, indices: range, plan: BatchPlan, pipeline: Pipeline
) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in _batches_of(indices, plan.test_batch_size):
        rows = slice(batch.start, batch.stop)
        targets = check_targets(dataset.targets[rows].clone(), pipeline.num_classes)
        images = dataset.images[rows].to(plan.device, non_blocking=True)
        yield pipeline.load_batch(images, targets, torch.empty(len(batch), 0))
