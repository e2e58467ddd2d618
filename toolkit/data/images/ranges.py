"""Parsing, measuring and applying `INPUT.RANGE`, the stored values that map to 0 and 1."""

import logging
from collections.abc import Sequence

import numpy as np

from toolkit.utils import UserError

from .stored import Stored

logger = logging.getLogger(__name__)

Range = tuple[float, float]

#: The limits after scaling by a measured range. They are those of float32, so nothing is clipped:
#: the range is only a scale, and images that were not measured may well exceed it.
MEASURED_CLIP = (-3.4e38, 3.4e38)

# float32 has 24 bits. Beside a value this many times their spread away, the others keep only 8.
MAX_SPREADS = 2**16
FAR_VALUE_CURE = (
    "If it marks missing data, save it as NaN, or set INPUT.RANGE to the least and the greatest "
    "real value."
)
# If all bands together span more than this many times one band's range, each band is given its own.
_OTHER_UNITS = 50


def parse_ranges(written: object, bands: int) -> tuple[Range, ...]:
    """Convert a pair, or a pair per band, to a tuple of pairs. Anything else raises UserError."""
    try:
        pairs = np.array(written.split(",") if isinstance(written, str) else written, dtype=float)
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if pairs.shape not in ((2,), (1, 2), (bands, 2)) or not (
        np.isfinite(pairs).all() and (np.diff(pairs) > 0).all()
    ):
        raise UserError(
            f"INPUT.RANGE must be auto, [low, high] with low < high, or such a pair for each of "
            f"the {bands} band(s); got {written!r:.200}."
        )
    return tuple((low, high) for low, high in pairs.reshape(-1, 2).tolist())


def to_unit_scale(image: Stored, ranges: Sequence[Range], clip: Range) -> np.ndarray:
    """Scale so that `ranges` map to 0 and 1, as float32 within `clip`. Invalid values become 0."""
    # float32 holds any value of up to 16 bits exactly.
    wide = np.result_type(image.values.dtype, np.float32)
    low, high = np.array(ranges, dtype=wide).T
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.clip((image.values - low) / (high - low), *clip).astype(np.float32, copy=False)
    if image.values.dtype.kind == "f" or image.no_data is not None:
        scaled[~image.is_valid()] = 0
    return scaled


def measure_ranges(images: Sequence[Stored], extremes: np.ndarray) -> tuple[Range, ...]:
    """Choose and log one range for all bands, or one for each if they are in different units.

    Args:
        images: a sample of the pixels of each image.
        extremes: an array (images, 2, bands) of the least and greatest valid value of each whole
            image.
    """
    found = {}
    for band in range(extremes.shape[2]):
        parts = [image.values[..., band][image.is_valid()[..., band]] for image in images]
        if any(map(len, parts)):
            found[band] = _band_range(np.concatenate(parts).astype(float), extremes[..., band])
    if not found:
        raise UserError("DATASETS.TRAIN: the images hold nothing but NaN and no-data values.")
    lows, highs = zip(*found.values(), strict=True)
    ranges: tuple[Range, ...] = ((min(lows), max(highs)),)
    spans = [high - low for low, high in found.values() if high > low]
    if spans and max(highs) - min(lows) > _OTHER_UNITS * min(spans):
        ranges = tuple(found.get(band, (0.0, 1.0)) for band in range(extremes.shape[2]))
    ranges = tuple((low, high if high > low else low + max(1, abs(low))) for low, high in ranges)
    shown = ", ".join(f"[{low:.7g}, {high:.7g}]" for low, high in ranges)
    logger.info(
        "INPUT.RANGE auto chose %s from %d training images: these stored values map to 0 and 1, "
        "and none is clipped.",
        shown if len(ranges) == 1 else f"[{shown}]",
        len(images),
    )
    if not all(image.is_valid().all() for image in images):
        logger.info("Pixels that are NaN, infinite or marked as no-data become 0.")
    return ranges


def _band_range(sample: np.ndarray, extremes: np.ndarray) -> Range:
    """A band's least and greatest value. One that would drown all the others is refused."""
    least, most = float(np.nanmin(extremes)), float(np.nanmax(extremes))
    inner = np.concatenate([sample, extremes.ravel()])
    inner = inner[(least < inner) & (inner < most)]
    if len(inner) and 0 < np.ptp(inner) * MAX_SPREADS < most - least:
        far = least if inner[0] - least > most - inner[0] else most
        raise UserError(
            f"DATASETS.TRAIN: the value {far:.7g} lies so far from the pixels of {inner.min():.7g} "
            f"to {inner.max():.7g} that the model could not tell those apart. {FAR_VALUE_CURE}"
        )
    return least, most
