"""Choosing the preprocessing for a training set, from the config, the model and the images."""

import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from toolkit.config import CfgNode
from toolkit.data.index import index_of
from toolkit.data.stream import first_items
from toolkit.utils import UserError, seeding

from . import ops
from .datasets.base import ImageFiles, ResidentImages, is_plain, read_item, split_item
from .decoding import ImageFile, ImageLike, has_colour, to_stored
from .ops import Size
from .ranges import MEASURED_CLIP, Range, measure_ranges
from .spec import FIELDS, MIXED, ImageSpec, configured_fields
from .stored import Stored

logger = logging.getLogger(__name__)

_MEASURED_IMAGES = 256
_THUMBNAIL = 64
_MAX_SAMPLED_BANDS = 16  # In images with more bands than this, fewer pixels are sampled.
_PER_CHANNEL = ("in_channels", "mean", "std")


class _Glance(NamedTuple):
    """The summary of one image that is kept for the measurements.

    Attributes:
        sample: an evenly spaced grid of the image's stored pixels.
        extremes: an array (2, bands) of the least and greatest valid value of each band, or NaN.
        path: the image's file, or "" if the image was in memory.
        is_picture: whether the image was a file or a PIL image, and not an array or a tensor.
    """

    size: Size
    sample: Stored
    extremes: np.ndarray
    path: str
    is_picture: bool


def describe_images(
    cfg: CfgNode, dataset: Dataset, preferred: Mapping[str, Any] | None = None
) -> ImageSpec:
    """Choose the preprocessing for training on a dataset.

    Each field of the result comes from the first of these sources that has it:

    1. The `INPUT` keys.
    2. `preferred`.
    3. The dataset's `preprocessing` dict, then its `mean` and `std`.
    4. A measurement on up to 256 evenly spaced images, or on the first images of a stream.

    Images count as grey only if all of them are, and a stream of pictures never does.
    Images that are neither grey nor RGB keep all their bands, whatever `preferred` says.

    Args:
        cfg: the run's config.
        dataset: the training data, a dataset or a stream of images.
        preferred: values for fields of `ImageSpec`, by name, such as those that a pretrained model
            was trained with.

    Returns:
        The preprocessing.

    Raises:
        UserError: if the dataset has no images, an `INPUT` key is invalid, or a measured image is
            unreadable or has other bands or another depth than the rest.
    """
    index = index_of(dataset)
    declared = {name: index.fact(name) for name in ("mean", "std")}
    configured = configured_fields(cfg)
    own = _merged(declared, index.fact("preprocessing", {}))
    fields = _merged(own, preferred or {}, configured)
    is_complete = {"image_size", *_PER_CHANNEL} <= set(fields)
    # Measuring reads from a copy of a stream, which may be costly or impossible. Setting the
    # channels, mean and std lets the user avoid that.
    if (
        is_complete
        and isinstance(dataset, IterableDataset)
        and set(_PER_CHANNEL) <= set(configured)
    ):
        return _finished(fields | {"sample_type": MIXED}, configured)
    with seeding.isolated_rng(0):
        count = 1 if is_complete and is_plain(dataset, ResidentImages) else _MEASURED_IMAGES
        glances = [_glance(image) for image, _ in _some_items(dataset, count)]
    if not glances:
        raise UserError("DATASETS.TRAIN has no images.")
    bands = len(fields.get("bands", ())) or _count_bands(glances, configured.get("in_channels"))
    if bands not in (1, 3):
        suitable = {k: v for k, v in (preferred or {}).items() if k not in _PER_CHANNEL}
        fields = _merged(own, suitable, configured)
    if "in_channels" not in fields:
        may_be_mixed = bands == 1 and "bands" not in fields and glances[0].is_picture
        fields["in_channels"] = 3 if may_be_mixed and _may_have_colour(dataset) else bands
    if "image_size" not in fields:
        fields["image_size"] = _choose_size(dataset, glances, cfg.INPUT.MAX_AUTO_SIZE)
    fields["sample_type"] = _sample_type(glances)
    trial = ImageSpec.from_info(fields | {"mean": 0, "std": 1})
    if "value_range" not in fields and _needs_a_range(glances):
        fields |= {"value_range": _measure_range(glances, trial), "clip": MEASURED_CLIP}
        trial = ImageSpec.from_info(fields | {"mean": 0, "std": 1})
    return _finished(_statistics(glances, trial) | fields, configured)


def _merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    return {key: layer[key] for layer in layers for key in FIELDS if layer.get(key) is not None}


def _finished(fields: dict[str, Any], configured: Mapping[str, Any]) -> ImageSpec:
    for name in {"mean", "std"} - set(configured):
        # Colour statistics are averaged when the images are turned grey.
        if fields["in_channels"] == 1:
            fields[name] = [float(np.mean(np.asarray(fields[name], dtype=float)))]
    return ImageSpec(**fields)


def _some_items(dataset: Any, count: int) -> Iterator[tuple[Any, Any]]:
    if isinstance(dataset, IterableDataset):
        return map(split_item, first_items(dataset, count))
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), count)).round()
    return (read_item(dataset, int(index)) for index in indices)


def _glance(image: ImageLike) -> _Glance:
    path = image.path if isinstance(image, ImageFile) else ""
    if isinstance(image, ImageFile):
        whole, size = image.to_stored(shrink=min(image.size) / _THUMBNAIL), image.size
    else:
        whole = to_stored(image)
        size = whole.values.shape[:2]
    height, width, bands = whole.values.shape
    side = _THUMBNAIL // math.ceil(math.sqrt(bands / _MAX_SAMPLED_BANDS))
    sample = whole.values[:: math.ceil(height / side), :: math.ceil(width / side)].copy()
    extremes = np.full((2, bands), np.nan)
    if whole.values.dtype != np.uint8:
        valid = np.where(whole.is_valid(), whole.values, np.nan)
        extremes[:] = np.fmin.reduce(valid, (0, 1)), np.fmax.reduce(valid, (0, 1))
    is_picture = isinstance(image, ImageFile | Image.Image)
    return _Glance(size, whole._replace(values=sample), extremes, path, is_picture)


def _may_have_colour(dataset: Any) -> bool:
    """Whether a dataset may have a colour image, though all that were measured are grey."""
    if isinstance(dataset, IterableDataset):
        return True
    if len(dataset) <= _MEASURED_IMAGES:
        return False
    logger.info("Checking that all images are grey. INPUT.CHANNELS 1 skips this.")
    if is_plain(dataset, ImageFiles):
        return any(map(has_colour, dataset.paths))
    with seeding.isolated_rng(0):
        return any(has_colour(read_item(dataset, index)[0]) for index in range(len(dataset)))


def _count_bands(glances: Sequence[_Glance], asked: int | None) -> int:
    """The number of bands in the images, not counting a band that is really transparency."""
    samples = [glance.sample for glance in glances]
    counts = [sample.values.shape[2] for sample in samples]
    if (asked is None and _alpha_is_a_band(glances)) or asked in (2, 4):
        counts = [statistics.mode(counts)]
    else:
        counts = [count - sample.has_alpha for count, sample in zip(counts, samples, strict=True)]
    bands = max(counts) if set(counts) <= {1, 3} else statistics.mode(counts)
    if bands not in (1, 3) and asked is None:
        logger.info(
            "The images have %d bands or pages, and all reach the model. INPUT.BANDS picks some.",
            bands,
        )
    return bands


def _alpha_is_a_band(glances: Sequence[_Glance]) -> bool:
    """Whether the band that is marked as transparency looks like a measurement instead.

    Real transparency is mostly either clear or opaque, and does not hide a whole image.
    """
    opacities = [glance.sample.opacity() for glance in glances if glance.sample.has_alpha]
    if all((opacity == 1).all() for opacity in opacities):
        return False
    partial = np.mean([((opacity != 0) & (opacity != 1)).mean() for opacity in opacities])
    hidden = np.mean([not opacity.any() for opacity in opacities])
    if len(opacities) > len(glances) / 2 and (partial > 0.5 or hidden > 0.1):
        logger.info(
            "The images' last band is marked as transparency, but looks like a measurement, so it "
            "reaches the model. If it is transparency, set INPUT.CHANNELS to 3, or 1 for grey."
        )
        return True
    bands = max(glance.sample.values.shape[2] for glance in glances)
    # Programs that write TIFF files often mark a fourth band as transparency without being asked.
    if any(glance.path.lower().endswith((".tif", ".tiff")) for glance in glances):
        raise UserError(
            "DATASETS.TRAIN: the last band of the TIFF files may be transparency or a measurement. "
            f"Set INPUT.CHANNELS {bands} to keep it, or {bands - 1} to put the images on white."
        )
    logger.info("Transparent parts are put on white. INPUT.CHANNELS %d keeps that band.", bands)
    return False


def _sample_type(glances: Sequence[_Glance]) -> str:
    types = {glance.sample.values.dtype for glance in glances}
    return MIXED if len(types) > 1 and np.dtype(np.uint8) in types else np.result_type(*types).name


def _needs_a_range(glances: Sequence[_Glance]) -> bool:
    types = {glance.sample.values.dtype for glance in glances}
    if np.dtype(np.uint8) in types:
        return False
    if any(glance.path for glance in glances) or any(kind.kind != "f" for kind in types):
        return True
    # Floats that a dataset holds in memory are taken to be on the scale of 0 to 1, or already
    # normalised, unless their values clearly show otherwise.
    largest = max(np.abs(np.nan_to_num(glance.extremes)).max() for glance in glances)
    return bool(largest > 32 or 0 < largest < 0.01) or not all(
        glance.sample.is_valid().all() for glance in glances
    )


def _measure_range(glances: Sequence[_Glance], spec: ImageSpec) -> tuple[Range, ...]:
    chosen = [spec.chosen_bands(glance.sample, glance.path) for glance in glances]
    # Grey images among colour ones count for each of the three bands.
    count = max(map(len, chosen))
    chosen = [bands * (count // len(bands)) for bands in chosen]
    pairs = list(zip(glances, chosen, strict=True))
    samples = [glance.sample._replace(values=glance.sample.values[..., b]) for glance, b in pairs]
    return measure_ranges(samples, np.stack([glance.extremes[:, b] for glance, b in pairs]))


def _statistics(glances: Sequence[_Glance], spec: ImageSpec) -> dict[str, Any]:
    images = (spec.from_stored(glance.sample, glance.path)[None] for glance in glances)
    floats = (image / (1 if image.is_floating_point() else 255) for image in images)
    values = torch.cat(
        [ops.to_channels(each, spec.in_channels)[0].flatten(1) for each in floats], 1
    )
    digits = 7 if spec.value_range else 4
    # NumPy's sums, unlike torch's, do not depend on the number of threads.
    mean, std = (f(values.double().numpy(), axis=1).round(digits) for f in (np.mean, np.std))
    return {"mean": mean, "std": np.where(std < 10 ** (1 - digits), 1.0, std)}


def _choose_size(dataset: Dataset, glances: Sequence[_Glance], max_side: int) -> Size:
    """Choose the input size from the images' sizes.

    Images in memory that all have one size keep it. Otherwise the result is the common size or, for
    mixed sizes, a square of the median shorter side, scaled down to at most `max_side`.
    """
    sizes = {glance.size for glance in glances}
    is_in_memory = not any(glance.path for glance in glances)
    if is_plain(dataset, ResidentImages) or (len(sizes) == 1 and is_in_memory):
        return glances[0].size
    side = statistics.median_low(min(glance.size) for glance in glances)
    height, width = glances[0].size if len(sizes) == 1 else (side, side)
    factor = min(1.0, max_side / max(height, width))
    size = max(1, round(height * factor)), max(1, round(width * factor))
    if {size} != sizes:
        logger.info("Images are resized to %d×%d. INPUT.SIZE sets another size.", *size)
    return size
