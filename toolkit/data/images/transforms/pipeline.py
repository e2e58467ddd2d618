"""Running a list of augmentations in order, with each one at the stage where it costs least."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from toolkit.utils import Size, UserError, seeding

from ..decoding import ImageFile
from ..ops import channels_last, resize, size_of, to_channels
from ..spec import ImageSpec
from . import per_image
from .base import BatchMix, BatchTransform, LabelledImages, Transform
from .erasing import DualCutout
from .geometric import AlternatingFlip, HorizontalFlip, RandomResizedCrop
from .per_image import name_of, refusal

#: Transforms, each with its columns among the draws.
_Steps = list[tuple[Any, slice]]

_FLIPS = (HorizontalFlip, AlternatingFlip)


@dataclass
class Pipeline:
    """Divides a list of transforms into three consecutive stages. It holds no state.

    1. `load` runs on each image as it is read. This stage ends with the last transform that needs
       one image at a time or the image at its original size. For resident data, `load_batch` runs
       the same stage on many images.
    2. `augment` runs on any number of images, on the device. It normalises the images just before
       the first transform that needs normalised input, or else at the end of the stage.
    3. `mix` runs on one process's part of the batch. This stage begins with the first `BatchMix`.

    In every method, `draws` has a row of `num_draws` random numbers for each of the given images.

    Attributes:
        num_classes: the number of classes, which mixing needs and labels are checked against, or 0.
        mask_fill: the label for a mask's padding.
        normalize: if false, 8-bit images stay uint8. No transform may then need them normalised.
    """

    transforms: Sequence[Transform]
    spec: ImageSpec
    num_classes: int = 0
    mask_fill: int = 255
    normalize: bool = True

    def __post_init__(self) -> None:
        self._load: _Steps = []
        self._raw: _Steps = []
        self._normalized: _Steps = []
        self._mix: _Steps = []
        self.tied_to_samples: _Steps = []
        self.dual_cutout: DualCutout | None = None
        self.num_draws = 0
        self.needs_single_images = self._resizes = False
        for transform in self.transforms:
            self._add(transform)
        if self._load and self._raw and type(self._raw[0][0]) in _FLIPS:
            # Flipping is cheaper in the worker, where the image is still in the CPU's cache.
            self._load.append(self._raw.pop(0))
        self.augment_only_normalizes = not (self._raw or self._normalized)

    def _add(self, transform: Transform) -> None:
        if not callable(transform):
            raise refusal(transform, "is not callable.")
        if isinstance(transform, DualCutout):
            if self.dual_cutout:
                raise UserError("INPUT.AUGMENTATIONS: dual_cutout can be listed only once.")
            self.dual_cutout = transform
        first = self.num_draws
        if isinstance(transform, BatchTransform):
            self.num_draws += transform.num_draws
        step = transform, slice(first, self.num_draws)
        if hasattr(transform, "draws_for"):
            self.tied_to_samples.append(step)
        is_single = not isinstance(transform, BatchTransform | BatchMix)
        on_floats = self._normalized + self._mix
        if is_single or isinstance(transform, RandomResizedCrop):
            if on_floats:
                early = name_of(transform)
                late = name_of(on_floats[0][0])
                raise UserError(
                    f"INPUT.AUGMENTATIONS: list {early} before {late}. {early} works on each image "
                    f"as it is read, and {late} on the normalised batch."
                )
            self._load += [*self._raw, step]
            self._raw = []
            self.needs_single_images |= is_single
            self._resizes |= not is_single or per_image.sets_size(transform)
        elif self._mix or isinstance(transform, BatchMix):
            self._mix.append(step)
        elif on_floats or (isinstance(transform, BatchTransform) and transform.normalized):
            self._normalized.append(step)
        else:
            self._raw.append(step)

    def check_targets(self, masks: bool) -> None:
        """Raise UserError for a transform that cannot keep the targets in step with the images."""
        for transform in self.transforms:
            if masks and not _keeps_masks(transform):
                raise refusal(
                    transform,
                    "cannot move a mask with its image. Remove it; or, if it is your own and moves "
                    "no pixel, give it the attribute `geometric = False`.",
                )
            if isinstance(transform, BatchMix) and not self.num_classes:
                raise refusal(transform, "mixes class labels, which this task lacks. Remove it.")

    def shrink(self, size: Size, draws: Tensor) -> float:
        """Return the factor by which decoding may shrink an image of `size`, losing no detail."""
        crop = next(iter(self.transforms), None)
        if not isinstance(crop, RandomResizedCrop):
            return 1.0
        *_, height, width = crop.box(size, draws[: crop.num_draws].tolist())
        return min(height / crop.image_size[0], width / crop.image_size[1])

    def load(self, image: Any, target: Tensor, draws: Tensor) -> LabelledImages:
        """Run the first stage on a result of `spec.decode_unless_jpeg`, as a batch of one."""
        if not self._resizes:
            image, target = self._fit(image, target)
        elif not (isinstance(image, ImageFile) and isinstance(self._load[0][0], RandomResizedCrop)):
            image = image.to_tensor()[None] if isinstance(image, ImageFile) else image
            image = to_channels(image, self.spec.in_channels)
        for step, columns in self._load:
            if isinstance(step, RandomResizedCrop):
                image, target = self._crop(step, image, target, draws[0, columns])
            elif type(step) not in _FLIPS:
                # The dataset may own these pixels, and a transform may work in place.
                image, target = self._run([(step, columns)], image.clone(), target.clone(), draws)
            elif draws[0, columns.start].item() < step.p:
                # For one image, a flip needs neither the batch code nor a copy beforehand.
                image = image.flip(3)
                target = target.flip(2) if target.ndim == 3 else target
        return to_channels(image, self.spec.in_channels), target

    def _crop(
        self, crop: RandomResizedCrop, image: Tensor | ImageFile, target: Tensor, draws: Tensor
    ) -> LabelledImages:
        """Cut out the box of one image, and resize it. A JPEG is decoded no larger than needed."""
        source = size_of(image)
        size = crop.image_size
        top, left, h, w = crop.box(source, draws.tolist())
        shrink = min(h / size[0], w / size[1])
        if target.ndim == 3:
            # A box that is rounded to the pixels of a smaller image would not match the mask's.
            target = resize(target[:, top : top + h, left : left + w], size)
            shrink = 1
        if isinstance(image, ImageFile):
            image = image.to_tensor(shrink)[None]
            top, h = _scale_span(top, h, image.shape[2] / source[0])
            left, w = _scale_span(left, w, image.shape[3] / source[1])
        image = resize(image[..., top : top + h, left : left + w], size, self.spec.interpolation)
        return to_channels(image, self.spec.in_channels), target

    def load_batch(self, images: Tensor, targets: Tensor, draws: Tensor) -> LabelledImages:
        """Run the first stage on a batch of images of one size. `images` may be overwritten."""
        if not self._resizes:
            images, targets = self._fit(images, targets)
        images, targets = self._run(self._load, channels_last(images), targets, draws)
        return to_channels(images, self.spec.in_channels), targets

    def augment(self, images: Tensor, targets: Tensor, draws: Tensor) -> LabelledImages:
        """Run the second stage. It may overwrite `images`, and always returns a new tensor."""
        images, targets = self._run(self._raw, channels_last(images), targets, draws)
        images = self.spec.normalize(images) if self.normalize else images.clone()
        return self._run(self._normalized, images, targets, draws)

    def mix(self, images: Tensor, targets: Tensor, draws: Tensor, *seed: int) -> LabelledImages:
        """Run the third stage. If it has any transform, labels become probabilities (N, K)."""
        if not self._mix:
            return images, targets
        rng = np.random.default_rng(seeding.derive_seed("mix", *seed))
        if targets.ndim == 1:
            targets = F.one_hot(targets, self.num_classes).float()
        for step, columns in self._mix:
            if isinstance(step, BatchMix):
                images, targets = step(images, targets, rng)
            else:
                images = step(images, draws[:, columns])
        return images, targets

    def _fit(self, images: Tensor | ImageFile, targets: Tensor) -> LabelledImages:
        return self.spec.fit(images), self.spec.fit(targets) if targets.ndim == 3 else targets

    def _run(self, steps: _Steps, images: Tensor, targets: Tensor, draws: Tensor) -> LabelledImages:
        for step, columns in steps:
            if not isinstance(step, BatchTransform):
                images, targets = per_image.apply(step, images, targets, self.mask_fill)
                continue
            if targets.ndim == 3 and step.geometric:
                targets = step.move_masks(targets, draws[:, columns], self.mask_fill)
            images = step(images, draws[:, columns])
        return images, targets


def _scale_span(start: int, length: int, factor: float) -> tuple[int, int]:
    first = round(start * factor)
    return first, max(1, round((start + length) * factor) - first)


def _keeps_masks(transform: Transform) -> bool:
    if not getattr(transform, "geometric", True):
        return not isinstance(transform, BatchMix | DualCutout)
    if isinstance(transform, BatchTransform):
        return type(transform).move_masks is not BatchTransform.move_masks
    return per_image.is_torchvision(transform)
