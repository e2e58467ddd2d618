"""Reading batches of a dataset's images by index, from one tensor or in worker processes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import UserError, seeding, to_device
from toolkit.utils.device import CPU

from ..batches import Request
from ..index import MapDataset
from ..plan import BatchPlan
from ..workers import map_in_workers
from . import ops
from .batching import BatchMaker, Views, check_targets
from .datasets.base import ImageFiles, ResidentImages, is_plain, read_item
from .datasets.screening import SKIP_HINT
from .decoding import ImageLike, UnreadableImageError

#: The items to read as one batch, and their rows of draws. As in a `Request`, the array is NumPy's.
Job = tuple[Request, np.ndarray]


def is_resident(dataset: MapDataset, maker: BatchMaker) -> TypeGuard[ResidentImages]:
    """Whether the images are in one tensor, and need neither decoding nor per-image transforms."""
    pipeline = maker.pipeline
    needs_work = pipeline.spec.bands or pipeline.spec.value_range or pipeline.needs_single_images
    return is_plain(dataset, ResidentImages) and not needs_work


def read_batches(
    dataset: MapDataset, maker: BatchMaker, jobs: Iterable[Job], plan: BatchPlan, size: int = 0
) -> Iterator[Views]:
    """Run the first stage on each job's images.

    If `size` gives the number of images in every job, memory is reused. A batch may then be
    overwritten as soon as the next is asked for.
    """
    if is_resident(dataset, maker):
        columns = [ops.to_nhwc(dataset.images), dataset.targets]
        if dataset.targets.ndim == 1:
            columns[1] = check_targets(dataset.targets, maker.pipeline.num_classes)
        for request, draws in jobs:
            indices = torch.from_numpy(request.indices)
            rows = [each.index_select(0, to_device(indices, each.device)) for each in columns]
            pixels, own = to_device(rows, plan.device)
            yield maker.load_batch(
                ops.to_nchw(pixels), check_targets(own, 0), torch.from_numpy(draws)
            )
        return
    # Allocating new shared memory for each batch would cost a fifth as much as decoding the JPEGs,
    # so each view has a buffer with a slot for every batch that can be under way. A run on a GPU
    # has no slots, because its batches go through pinned memory.
    count = 2 * plan.num_workers + 1 if plan.num_workers and plan.device == CPU else 0
    specs = [pipeline.spec for pipeline in maker.pipelines]
    buffers = [
        torch.empty(
            count, size, *spec.image_size, spec.in_channels, dtype=spec.dtype
        ).share_memory_()
        for spec in specs
    ]
    free = list(range(count))
    with_slots = ((job, free.pop() if free else None) for job in jobs)
    read = partial(_read, dataset, maker, buffers)
    for slot, sent, targets in map_in_workers(read, with_slots, plan):
        views = [
            ops.to_nchw(buffer[slot]) if images is None else images
            for images, buffer in zip(sent, buffers, strict=True)
        ]
        yield views, targets
        if slot is not None:
            free.append(slot)


def _read(
    dataset: MapDataset,
    maker: BatchMaker,
    buffers: Sequence[Tensor],
    with_slot: tuple[Job, int | None],
) -> tuple[int | None, list[Tensor | None], Tensor]:
    """Load a job's images. A view that fits into its slot is written there, and given as None."""
    (request, draws), slot = with_slot
    may_draw = maker.pipeline.needs_single_images or not is_plain(dataset, ImageFiles)

    # This is a generator so that an item's transforms run before the next item's seed is set.
    def items() -> Iterator[tuple[ImageLike, object]]:
        for position, index in enumerate(request.indices.tolist(), request.position):
            if may_draw:
                seeding.seed_host(seeding.derive_seed(*request.seed, position))
            yield read_item(dataset, index)

    def stack(images: list[Tensor], buffer: Tensor) -> Tensor | None:
        rows = list(map(ops.to_nhwc, images))
        shapes = {(row.dtype, len(rows), *row.shape[1:]) for row in rows}
        if slot is None or shapes != {(buffer.dtype, *buffer.shape[1:])}:
            return ops.stack(images)
        torch.cat(rows, out=buffer[slot])
        return None

    try:
        views, targets = maker.load(items(), torch.from_numpy(draws))
    except UnreadableImageError as error:
        raise UserError(f"{error}\n{SKIP_HINT}") from error
    return slot, list(map(stack, views, buffers)), targets
