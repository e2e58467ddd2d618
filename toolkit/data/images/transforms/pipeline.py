"""Running a list of augmentations in order, with each one at the stage where it costs least."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.data.images import ops
from toolkit.data.images.decoding import ImageFile, to_tensor
from toolkit.data.images.spec import ImageSpec
from toolkit.utils import UserError, seeding

from .base import BatchMix, BatchTransform
from .erasing import DualCutout
from .geometric import AlternatingFlip, HorizontalFlip, RandomResizedCrop

# Marks the pixels that come from the original mask. No transform uses this as a fill value.
_ORIGINAL = -12345
_SURELY_UNSCALED = 32


class PerImage:
    """Adapts a callable that takes one C×H×W tensor to the interface that `Pipeline` needs.

    The callable may have two optional attributes. If it has `size`, it is taken to set the output
    size, and receives the image before any resizing. If it has `geometric = False`, it is taken to
    move no pixel, and may be used on a dataset with masks.
    """

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transform = transform
        self.resizes = _sets_size(transform)
        self.geometric = getattr(transform, "geometric", True)
        self.moves_masks = _is_torchvision(transform)

    def __call__(
        self, image: Tensor, mask: Tensor | None, fill: int
    ) -> tuple[Tensor, Tensor | None]:
        if mask is None or not self.geometric:
            return self._checked(self._call(image), image), mask
        from torchvision import tv_tensors

        # torchvision pads a mask with 0, which is a real class. A second layer of markers shows
        # which pixels are padding, so that they can be set to `fill`.
        layers = torch.stack([mask, torch.full_like(mask, _ORIGINAL)]).int()
        result, layers = self._call(tv_tensors.Image(image), tv_tensors.Mask(layers))
        moved, marks = layers.as_subclass(Tensor).long()
        return self._checked(result, image), moved.masked_fill(marks != _ORIGINAL, fill)

    def _call(self, *inputs: Tensor) -> Any:
        try:
            return self.transform(*inputs)
        except (TypeError, ValueError, RuntimeError) as error:
            # The error is in a plugin's code, and its author needs the traceback.
            if not self.moves_masks:
                raise
            what = (
                "move a mask with its image"
                if len(inputs) > 1
                else f"take an image of {len(inputs[0])} band(s) of {inputs[0].dtype}"
            )
            raise UserError(
                f"INPUT.AUGMENTATIONS: {name_of(self.transform)} cannot {what}: {error}"
            ) from error

    def _checked(self, result: Any, image: Tensor) -> Tensor:
        where = f"INPUT.AUGMENTATIONS: {name_of(self.transform)}"
        try:
            pixels = to_tensor(result)
        except UserError as error:
            raise UserError(f"{where} must return one image. {error}") from None
        if len(image) not in (1, 3) and len(pixels) != len(image):
            raise UserError(
                f"{where} turns {len(image)} bands into {len(pixels)}. It is meant for grey and "
                "RGB images: remove it."
            )
        if image.dtype != pixels.dtype == torch.float32 and pixels.max() > _SURELY_UNSCALED:
            raise UserError(
                f"{where} turned uint8 into floats of up to {pixels.max():.0f}. Floats are taken "
                "to be on the scale of 0 to 1: divide by 255, or return uint8."
            )
        return pixels


def name_of(transform: object) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _members(transform: object) -> list[Any]:
    """The transforms inside a container such as Compose or RandomApply."""
    return list(getattr(transform, "transforms", ()))


def _sets_size(transform: object) -> bool:
    sized = getattr(transform, "size", None) is not None
    return sized or any(map(_sets_size, _members(transform)))


def _is_torchvision(transform: object) -> bool:
    """Whether the transform and all its members are torchvision v2 transforms, which move masks."""
    modules = (kind.__module__ for kind in type(transform).__mro__)
    is_v2 = any(module.startswith("torchvision.transforms.v2") for module in modules)
    return is_v2 and all(map(_is_torchvision, _members(transform)))


_FLIPS = (HorizontalFlip, AlternatingFlip)


class Pipeline:
    """Divides a list of transforms into three consecutive stages. It holds no state.

    1. `load` runs on each image as it is read. This stage ends with the last transform that needs
       one image at a time or the image at its original size. For resident data, `load_batch` runs
       the same stage on many images.
    2. `augment` runs on any number of images, on the device. It normalises the images just before
       the first transform that needs normalised input, or else at the end of the stage.
    3. `mix` runs on one process's part of the batch. This stage begins with the first `BatchMix`.

    In every method, targets are labels (N,), vectors (N, K) or masks (N, H, W), and `draws` holds
    the rows of the result of `draw` that belong to the given images.
    """

    def __init__(
        self,
        transforms: Sequence[Any],
        spec: ImageSpec,
        num_classes: int = 0,
        mask_fill: int = 255,
        normalize: bool = True,
        knows_samples: bool = False,
    ) -> None:
        self.spec, self.num_classes, self.mask_fill = spec, num_classes, mask_fill
        self.transforms, self.normalize = list(transforms), normalize
        steps: list[tuple[Any, slice]] = []
        self.num_draws = 0
        for transform in transforms:
            batched = isinstance(transform, BatchTransform | BatchMix)
            count = transform.num_draws if isinstance(transform, BatchTransform) else 0
            columns = slice(self.num_draws, self.num_draws + count)
            steps.append((transform if batched else PerImage(transform), columns))
            self.num_draws += count
        self._tied_to_samples = [pair for pair in steps if hasattr(pair[0], "draws_for")]
        if self._tied_to_samples and not knows_samples:
            raise UserError(
                f"{name_of(self._tied_to_samples[0][0])} follows each sample from epoch to epoch, "
                "which streams and multi-view loaders cannot do. Use a random transform instead, "
                "such as horizontal_flip."
            )
        kinds = [step for step, _ in steps]
        loaded = max(
            (
                i
                for i, step in enumerate(kinds, 1)
                if isinstance(step, PerImage | RandomResizedCrop)
            ),
            default=0,
        )
        if loaded and any(type(step) in _FLIPS for step in kinds[loaded : loaded + 1]):
            # Flipping is cheaper in the worker, where the image is still in the CPU's cache.
            loaded += 1
        floats = next((i for i, step in enumerate(kinds) if _needs_floats(step)), len(kinds))
        mixed = next((i for i, step in enumerate(kinds) if isinstance(step, BatchMix)), len(kinds))
        self._check_list(loaded, floats)
        self._kinds = kinds
        self._load, self._raw = steps[:loaded], steps[loaded:floats]
        self._normalized, self._mix = steps[floats:mixed], steps[mixed:]
        self._resizes = any(map(_resizes, kinds))
        self.augment_only_normalizes = not (self._raw or self._normalized)
        self.needs_single_images = any(isinstance(step, PerImage) for step in kinds)
        self.dual_cutout = next((step for step in kinds if isinstance(step, DualCutout)), None)

    def _check_list(self, loaded: int, floats: int) -> None:
        for transform in self.transforms:
            if not callable(transform):
                raise UserError(f"INPUT.AUGMENTATIONS: {name_of(transform)} is not callable.")
        if floats < len(self.transforms) and not self.normalize:
            raise UserError(f"{name_of(self.transforms[floats])} needs normalised images.")
        if floats < loaded:
            early, late = (name_of(self.transforms[index]) for index in (loaded - 1, floats))
            raise UserError(
                f"INPUT.AUGMENTATIONS: list {early} before {late}. {early} works on each image as "
                f"it is read, and {late} on the normalised batch."
            )
        if sum(isinstance(transform, DualCutout) for transform in self.transforms) > 1:
            raise UserError("INPUT.AUGMENTATIONS: dual_cutout can be listed only once.")

    def check_targets(self, masks: bool) -> None:
        """Raise UserError for a transform that cannot keep the targets in step with the images."""
        for transform, step in zip(self.transforms, self._kinds, strict=True):
            where = f"INPUT.AUGMENTATIONS: {name_of(transform)}"
            if masks and not _keeps_masks(step):
                raise UserError(
                    f"{where} cannot move a mask with its image. Remove it; or, if it is your own "
                    "and moves no pixel, give it the attribute `geometric = False`."
                )
            if isinstance(step, BatchMix) and not self.num_classes:
                raise UserError(f"{where} mixes class labels, which this task lacks. Remove it.")

    def draw(self, seed: int, step: int, count: int) -> Tensor:
        """The random numbers (count, num_draws) for a step's images in all processes together."""
        generator = seeding.generator(seed, "augment", step)
        return torch.rand(count, self.num_draws, generator=generator, dtype=torch.float64)

    def tie_to_samples(self, draws: Tensor, seed: int, epoch: int, indices: Tensor) -> Tensor:
        """Overwrite the draws of each transform that has `draws_for`, and return `draws`."""
        for transform, columns in self._tied_to_samples:
            draws[:, columns] = transform.draws_for(seed, epoch, indices)
        return draws

    def shrink(self, size: ops.Size, draws: Tensor) -> float:
        """The factor by which an image of `size` may be shrunk in decoding, losing no detail."""
        crop = next(iter(self.transforms), None)
        if not isinstance(crop, RandomResizedCrop):
            return 1.0
        *_, height, width = crop.box(size, draws[: crop.num_draws].tolist())
        return min(height / crop.size[0], width / crop.size[1])

    def load(self, image: Any, mask: Tensor | None, draws: Tensor) -> tuple[Tensor, Tensor | None]:
        """Run the first stage on one result of `spec.decode_unless_jpeg`.

        Returns:
            The image (1, C, H, W), and the mask (1, H, W) or None.
        """
        masks, steps = None if mask is None else mask[None], self._load
        if not self._resizes:
            image = self.spec.fit_decoded(image)
            masks = None if masks is None else self.spec.fit_masks(masks)
        elif not (isinstance(image, ImageFile) and isinstance(steps[0][0], RandomResizedCrop)):
            image = ops.to_channels(to_tensor(image)[None], self.spec.in_channels)
        for step, columns in steps:
            if isinstance(step, RandomResizedCrop):
                image, masks = self._resized_crop(step, image, masks, draws[columns])
                continue
            if type(step) in _FLIPS:
                # For one image, this needs neither the batch code nor a copy beforehand.
                if draws[columns.start].item() < step.p:
                    image, masks = image.flip(3), None if masks is None else masks.flip(2)
                continue
            # Copy, because the dataset may own these pixels and a transform may work in place.
            image, masks = image.clone(), None if masks is None else masks.clone()
            if isinstance(step, PerImage):
                image, mask = step(image[0], None if masks is None else masks[0], self.mask_fill)
                image, masks = image[None], None if mask is None else mask[None]
            else:
                image, masks = self._apply(step, image, masks, draws[None, columns])
        return ops.to_channels(image, self.spec.in_channels), masks

    def _resized_crop(
        self, crop: RandomResizedCrop, image: Any, masks: Tensor | None, draws: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        source = image.size if isinstance(image, ImageFile) else ops.size_of(image)
        top, left, h, w = crop.box(source, draws.tolist())
        if masks is not None:
            masks = ops.resize_masks(masks[:, top : top + h, left : left + w], crop.size)
        if isinstance(image, ImageFile):
            # With a mask, the file is decoded at full size. A box that is rounded to the pixels of
            # a smaller image would no longer line up with the mask's box.
            shrink = min(h / crop.size[0], w / crop.size[1]) if masks is None else 1
            image = image.to_tensor(shrink)[None]
            top, h = _scale_span(top, h, image.shape[2] / source[0])
            left, w = _scale_span(left, w, image.shape[3] / source[1])
        image = ops.resize(ops.cut(image, top, left, h, w), crop.size, self.spec.interpolation)
        return ops.to_channels(image, self.spec.in_channels), masks

    def load_batch(self, images: Tensor, targets: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Run the first stage on a batch of images of one size. `images` may be overwritten."""
        if not self._resizes:
            images = self.spec.fit(images)
            targets = self.spec.fit_masks(targets) if targets.ndim == 3 else targets
        images, targets = self._run(self._load, ops.channels_last(images), targets, draws)
        return ops.to_channels(images, self.spec.in_channels), targets

    def augment(self, images: Tensor, targets: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Run the second stage. It may overwrite `images`, and always returns a new tensor."""
        images, targets = self._run(self._raw, ops.channels_last(images), targets, draws)
        images = self.spec.normalize(images) if self.normalize else images.clone()
        return self._run(self._normalized, images, targets, draws)

    def mix(
        self, images: Tensor, targets: Tensor, draws: Tensor, *seed: int
    ) -> tuple[Tensor, Tensor]:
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

    def _run(
        self, steps: list[tuple[Any, slice]], images: Tensor, targets: Tensor, draws: Tensor
    ) -> tuple[Tensor, Tensor]:
        masks = targets if targets.ndim == 3 else None
        for step, columns in steps:
            images, masks = self._apply(step, images, masks, draws[:, columns])
        return images, targets if masks is None else masks

    def _apply(
        self, step: BatchTransform, images: Tensor, masks: Tensor | None, draws: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        if masks is not None and step.geometric:
            masks = step.move_masks(masks, draws, self.mask_fill)
        return step(images, draws), masks


def _scale_span(start: int, length: int, factor: float) -> tuple[int, int]:
    first = round(start * factor)
    return first, max(1, round((start + length) * factor) - first)


def _resizes(step: object) -> bool:
    return isinstance(step, RandomResizedCrop) or (isinstance(step, PerImage) and step.resizes)


def _needs_floats(step: object) -> bool:
    return isinstance(step, BatchMix) or (isinstance(step, BatchTransform) and step.normalized)


def _keeps_masks(step: Any) -> bool:
    if isinstance(step, BatchMix | DualCutout):
        return False
    if isinstance(step, PerImage):
        return step.moves_masks or not step.geometric
    return not step.geometric or type(step).move_masks is not BatchTransform.move_masks
