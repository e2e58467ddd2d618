"""Choosing the preprocessing for a training set, from the config, the model and the images."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.utils import Range, Settings, Size, UserError, logger, seeding

from ..index import DatasetLike, index_of
from ..stream import first_items
from . import ops
from .datasets.base import ImageFiles, ResidentImages, is_plain, read_item, split_item
from .decoding import FORMATS, ImageFile, ImageLike, UnreadableImageError, to_stored
from .spec import FAR_VALUE_CURE, FIELDS, MAX_SPREADS, MIXED, ImageSpec, configured_fields
from .stored import Stored

_MEASURED_IMAGES = 256
_THUMBNAIL = 64
_MAX_SAMPLED_BANDS = 16  # In images with more bands than this, fewer pixels are sampled.
_PER_CHANNEL = {"in_channels", "mean", "std"}

# A measured range is only a scale, which images that were not measured may well exceed. So the
# limits after scaling are those of float32.
_NO_CLIP = (-3.4e38, 3.4e38)
# If all bands together span more than this many times one band's range, each band is given its own.
_OTHER_UNITS = 50


class _Glance(NamedTuple):
    """The summary of one image that is kept for the measurements.

    Attributes:
        sample: an evenly spaced grid of the image's stored pixels.
        levels: rows of the sampled pixels' values, and of each band's least and greatest value in
            the whole image. Invalid values are NaN. An 8-bit image needs no levels, and has none.
        is_picture: whether the image was a file or a PIL image, and not an array or a tensor.
    """

    size: Size
    sample: Stored
    levels: np.ndarray
    is_picture: bool


@seeding.isolated_rng(0)
def describe_images(
    cfg: CfgNode, dataset: DatasetLike, preferred: Settings | None = None
) -> ImageSpec:
    """Choose the preprocessing for training on a dataset.

    Each field of the result comes from the first of these sources that has it:

    1. The `INPUT` keys.
    2. `preferred`.
    3. The dataset's `preprocessing` dict, then its `mean` and `std`.
    4. A measurement on up to 256 evenly spaced images, or on the first images of a stream.

    Images count as grey only if all of them are, and a stream of pictures never does.
    Images that are neither grey nor RGB keep all their bands, whatever `preferred` says. A band
    that most images mark as transparency is given up only after all images have been looked at.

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
    configured = configured_fields(cfg)
    preferred = preferred or {}
    declared = {"mean": index.fact("mean"), "std": index.fact("std")}
    own = _merged(declared, index.fact("preprocessing", {}))
    fields = _merged(own, preferred, configured)
    is_complete = {"image_size", *_PER_CHANNEL} <= set(fields)
    # Measuring reads from a copy of a stream, which may be costly or impossible. Setting the
    # channels, mean and std lets the user avoid that.
    if is_complete and isinstance(dataset, IterableDataset) and set(configured) >= _PER_CHANNEL:
        return _finished(fields | {"sample_type": MIXED}, configured)
    count = 1 if is_complete and is_plain(dataset, ResidentImages) else _MEASURED_IMAGES
    glances = list(map(_glance, _some_images(dataset, count)))
    samples = [glance.sample for glance in glances]
    if not samples:
        raise UserError("DATASETS.TRAIN has no images.")
    asked = configured.get("in_channels")
    bands = len(fields.get("bands", ())) or _count_bands(dataset, samples, asked)
    if bands not in (1, 3):
        suitable = {name: preferred[name] for name in preferred.keys() - _PER_CHANNEL}
        fields = _merged(own, suitable, configured)
    if "in_channels" not in fields:
        may_be_mixed = bands == 1 and "bands" not in fields and glances[0].is_picture
        fields["in_channels"] = 3 if may_be_mixed and _may_have_colour(dataset) else bands
    if "image_size" not in fields:
        fields["image_size"] = _choose_size(glances, cfg.INPUT.MAX_AUTO_SIZE)
    types = {sample.values.dtype.name for sample in samples}
    is_mixed = len(types) > 1 and "uint8" in types
    fields["sample_type"] = MIXED if is_mixed else np.result_type(*types).name
    if "value_range" not in fields and "uint8" not in types and _needs_a_range(glances):
        fields |= {"value_range": _measure_range(glances, _unnormalized(fields)), "clip": _NO_CLIP}
    return _finished(_statistics(samples, _unnormalized(fields)) | fields, configured)


def _merged(*layers: Settings) -> Settings:
    return {key: layer[key] for layer in layers for key in FIELDS if layer.get(key) is not None}


def _unnormalized(fields: Settings) -> ImageSpec:
    return ImageSpec.from_info(fields | {"mean": 0, "std": 1})


def _finished(fields: Settings, configured: Settings) -> ImageSpec:
    # Colour statistics are averaged when the images are turned grey.
    if fields["in_channels"] == 1:
        for name in {"mean", "std"} - set(configured):
            fields[name] = np.asarray(fields[name], float).mean()
    return ImageSpec(**fields)


def _some_images(dataset: DatasetLike, count: int) -> Iterator[ImageLike]:
    """Read evenly spaced images, or a stream's first."""
    if isinstance(dataset, IterableDataset):
        return (split_item(item)[0] for item in first_items(dataset, count))
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), count)).round()
    return (read_item(dataset, int(index))[0] for index in indices)


def _glance(image: ImageLike) -> _Glance:
    size = image.size if isinstance(image, ImageFile) else None
    whole = to_stored(image, min(size) / _THUMBNAIL if size else 1)
    height, width, bands = whole.values.shape
    side = _THUMBNAIL // math.ceil(math.sqrt(bands / _MAX_SAMPLED_BANDS))
    grid = np.s_[:: math.ceil(height / side), :: math.ceil(width / side)]
    levels = np.empty(0)
    if whole.values.dtype != np.uint8:
        valid = np.where(whole.is_valid(), whole.values, np.nan)
        levels = np.vstack(
            [*valid[grid], np.fmin.reduce(valid, (0, 1)), np.fmax.reduce(valid, (0, 1))]
        )
    sample = whole._replace(values=whole.values[grid].copy())
    return _Glance(
        size or (height, width), sample, levels, isinstance(image, ImageFile | Image.Image)
    )


def _may_have_colour(dataset: DatasetLike) -> bool:
    """Whether a dataset may have a colour image, though all that were measured are grey."""
    if isinstance(dataset, IterableDataset):
        return True
    if len(dataset) <= _MEASURED_IMAGES:
        return False
    logger.info("Checking that all images are grey. INPUT.CHANNELS 1 skips this.")
    images = dataset.paths if is_plain(dataset, ImageFiles) else _some_images(dataset, len(dataset))
    return any(map(_has_colour, images))


def _has_colour(image: ImageLike | str) -> bool:
    if isinstance(image, str):  # For most files, the header is enough.
        with suppress(Exception), Image.open(image, formats=FORMATS) as opened:
            return Image.getmodebase(opened.mode) != "L"
    with suppress(UnreadableImageError):  # The loader reports such a file.
        found = to_stored(ImageFile(image) if isinstance(image, str) else image, shrink=8)
        return found.bands - found.has_alpha == 3
    return False


def _count_bands(dataset: DatasetLike, samples: Sequence[Stored], asked: int | None) -> int:
    """Count the images' bands, without a band that is really transparency."""
    if asked in (2, 4) or (not asked and _alpha_is_a_band(dataset, samples)):
        counts = [statistics.mode(sample.bands for sample in samples)]
    else:
        counts = [sample.bands - sample.has_alpha for sample in samples]
    bands = max(counts) if set(counts) <= {1, 3} else statistics.mode(counts)
    if bands not in (1, 3) and not asked:
        logger.info(
            "The images have %d bands or pages, and all reach the model. INPUT.BANDS picks some.",
            bands,
        )
    return bands


def _alpha_is_a_band(dataset: DatasetLike, samples: Sequence[Stored]) -> bool:
    """Whether the band that is marked as transparency is a measurement instead.

    Real transparency is mostly either clear or opaque, and does not hide a whole image. Keeping the
    band loses nothing, so the samples may decide that. Giving it up takes a look at every image.
    """
    marked = [sample for sample in samples if sample.has_alpha]
    if not marked:
        return False
    bands = marked[0].bands
    could_be_kept = len(marked) > len(samples) / 2
    is_used, is_measurement = _judge_alpha(marked)
    is_unknown = False
    if could_be_kept and not is_measurement and len(samples) == _MEASURED_IMAGES:
        if isinstance(dataset, IterableDataset):
            is_unknown = True
        else:
            logger.info("Checking every image's transparency. INPUT.CHANNELS skips this.")
            is_used, is_measurement = _judge_alpha(
                map(to_stored, _some_images(dataset, len(dataset)))
            )
    if could_be_kept and is_measurement:
        logger.info(
            "The images' last band is marked as transparency, but looks like a measurement, so it "
            "reaches the model. If it is transparency, set INPUT.CHANNELS to 3, or 1 for grey."
        )
        return True
    # Programs that write TIFF files often mark a fourth band as transparency without being asked.
    is_tiff = any(sample.path.lower().endswith((".tif", ".tiff")) for sample in marked)
    if is_unknown or (is_used and is_tiff):
        raise UserError(
            "DATASETS.TRAIN: the images' last band may be transparency or a measurement. "
            f"Set INPUT.CHANNELS {bands} to keep it, or {bands - 1} to put the images on white."
        )
    if is_used:
        logger.info("Transparent parts are put on white. INPUT.CHANNELS %d keeps that band.", bands)
    return False


def _judge_alpha(images: Iterable[Stored]) -> tuple[bool, bool]:
    """Return whether any pixel is not opaque, and whether the band looks like a measurement."""
    opacities = (image.opacity() for image in images if image.has_alpha)
    facts = [((a != 1).any(), ((a != 0) & (a != 1)).mean(), not a.any()) for a in opacities]
    used, partial, hidden = np.mean(facts, axis=0)
    return used > 0, partial > 0.5 or hidden > 0.1


def _needs_a_range(glances: Sequence[_Glance]) -> bool:
    if any(glance.sample.path or glance.sample.values.dtype.kind != "f" for glance in glances):
        return True
    # Floats that a dataset holds in memory are taken to be on the scale of 0 to 1, or already
    # normalised, unless their values clearly show otherwise. NaN counts as showing that.
    largest = np.max([np.abs(glance.levels).max() for glance in glances])
    return not (largest == 0 or 0.01 <= largest <= 32)


def _measure_range(glances: Sequence[_Glance], spec: ImageSpec) -> list[Range]:
    """Choose and log one range for all bands, or one for each if they are in different units."""
    # Grey images among colour ones count for each of the three bands.
    levels = [glance.levels[:, spec.chosen_bands(glance.sample)] for glance in glances]
    count = max(each.shape[1] for each in levels)
    found = {}
    for band in range(count):
        values = np.concatenate([each[:, band % each.shape[1]] for each in levels], dtype=float)
        if not np.isnan(values).all():
            found[band] = _band_range(values)
    if not found:
        raise UserError("DATASETS.TRAIN: the images hold nothing but NaN and no-data values.")
    lows, highs = zip(*found.values(), strict=True)
    ranges = [(min(lows), max(highs))]
    if any(
        0 < _OTHER_UNITS * (high - low) < max(highs) - min(lows) for low, high in found.values()
    ):
        ranges = [found.get(band, (0, 1)) for band in range(count)]
    ranges = [(low, high if high > low else low + max(1, abs(low))) for low, high in ranges]
    shown = ", ".join(f"[{low:.7g}, {high:.7g}]" for low, high in ranges)
    logger.info(
        "INPUT.RANGE auto chose %s from %d training images: these stored values map to 0 and 1, "
        "and none is clipped.",
        shown if len(ranges) == 1 else f"[{shown}]",
        len(glances),
    )
    if any(np.isnan(each).any() for each in levels):
        logger.info("Pixels that are NaN, infinite or marked as no-data become 0.")
    return ranges


def _band_range(values: np.ndarray) -> Range:
    """Return a band's least and greatest value. One that would drown all the others is refused."""
    least, most = np.nanmin(values), np.nanmax(values)
    inner = values[(least < values) & (values < most)]
    if len(inner) and 0 < np.ptp(inner) * MAX_SPREADS < most - least:
        far = least if inner[0] - least > most - inner[0] else most
        raise UserError(
            f"DATASETS.TRAIN: the value {far:.7g} lies so far from the pixels of {inner.min():.7g} "
            f"to {inner.max():.7g} that the model could not tell those apart. {FAR_VALUE_CURE}"
        )
    return least, most


def _statistics(samples: Sequence[Stored], spec: ImageSpec) -> dict[str, np.ndarray]:
    images = (ops.to_floats(spec.from_stored(sample)[None]) for sample in samples)
    pixels = [ops.to_channels(image, spec.in_channels)[0].flatten(1) for image in images]
    # NumPy's sums, unlike torch's, do not depend on the number of threads.
    values = torch.cat(pixels, 1).double().numpy()
    digits = 7 if spec.value_range else 4
    mean, std = values.mean(1).round(digits), values.std(1).round(digits)
    return {"mean": mean, "std": np.where(std < 10 ** (1 - digits), 1.0, std)}


def _choose_size(glances: Sequence[_Glance], max_side: int) -> Size:
    """Choose the input size from the images' sizes.

    Images in memory that all have one size keep it. Otherwise the result is the common size or, for
    mixed sizes, a square of the median shorter side, scaled down to at most `max_side`.
    """
    sizes = {glance.size for glance in glances}
    height, width = glances[0].size
    if len(sizes) > 1:
        height = width = statistics.median_low(min(glance.size) for glance in glances)
    elif not glances[0].sample.path:
        return height, width
    factor = min(1.0, max_side / max(height, width))
    size = max(1, round(height * factor)), max(1, round(width * factor))
    if {size} != sizes:
        logger.info("Images are resized to %d×%d. INPUT.SIZE sets another size.", *size)
    return size
