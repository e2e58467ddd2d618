"""Parsing, measuring and applying `INPUT.RANGE`, the stored values that map to 0 and 1."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.utils import UserError
from toolkit.utils.errors import CAVEAT

from .stored import Stored

logger = logging.getLogger(__name__)

Range = tuple[float, float]

#: The limits after scaling by a measured range. The range comes from only some of the images, so
#: values a little outside it are not clipped.
MEASURED_CLIP = (-1.0, 2.0)

_TAIL = 1e-4
# A value is an outlier if it lies further beyond the bulk of the values than this many times the
# bulk's width.
_REACH = 10
# If all bands together span more than this many times one band's range, each band is given its own.
_OTHER_UNITS = 50


def parse_ranges(written: Any, bands: int) -> tuple[Range, ...]:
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
    bands = range(extremes.shape[2])
    valid = [image.is_valid() for image in images]
    samples = [
        np.concatenate([i.values[..., b][v[..., b]] for i, v in zip(images, valid, strict=True)])
        for b in bands
    ]
    found = {
        b: _band_range(samples[b].astype(float), extremes[..., b]) for b in bands if len(samples[b])
    }
    if not found:
        raise UserError("DATASETS.TRAIN: the images hold nothing but NaN and no-data values.")
    lows, highs = zip(*found.values(), strict=True)
    ranges: tuple[Range, ...] = ((min(lows), max(highs)),)
    spans = [high - low for low, high in found.values() if high > low]
    if spans and max(highs) - min(lows) > _OTHER_UNITS * min(spans):
        ranges = tuple(found.get(band, (0.0, 1.0)) for band in bands)
    ranges = tuple((low, high if high > low else low + max(1, abs(low))) for low, high in ranges)
    _report(ranges, extremes, 1 - sum(map(np.sum, valid)) / sum(map(np.size, valid)), len(images))
    return ranges


def _band_range(sample: np.ndarray, extremes: np.ndarray) -> Range:
    """A band's least and greatest value, ignoring outliers such as a hot pixel or -9999."""
    least, most = np.nanmin(extremes), np.nanmax(extremes)
    # Leave the least and greatest value out of the bulk. A no-data marker or saturation is a single
    # value, which must not count as bulk however often it occurs.
    inner, peaks = (each[(least < each) & (each < most)] for each in (sample, extremes.ravel()))
    if not len(inner) or inner.min() == inner.max():
        return float(least), float(most)
    # Each image's own extremes count as bulk too, because the signal may be just a few bright
    # spots.
    bulk = [*np.quantile(inner, [_TAIL, 1 - _TAIL])]
    bulk += [*np.quantile(peaks, [0.1, 0.9])] if len(peaks) >= 10 else []
    reach = _REACH * (max(bulk) - min(bulk)) or math.inf
    values = np.concatenate([sample, extremes.ravel()])
    kept = values[(min(bulk) - reach <= values) & (values <= max(bulk) + reach)]
    return float(kept.min()), float(kept.max())


def _report(ranges: Sequence[Range], extremes: np.ndarray, invalid: float, count: int) -> None:
    shown = ", ".join(f"[{low:.7g}, {high:.7g}]" for low, high in ranges)
    logger.info(
        "INPUT.RANGE auto chose %s from %d training images: these stored values map to 0 and 1.%s",
        shown if len(ranges) == 1 else f"[{shown}]",
        count,
        f" {invalid:.2%} of the pixels are NaN, infinite or no-data, and become 0." * bool(invalid),
    )
    low, high = np.array(ranges).T
    outside = np.unique(extremes[(extremes < low) | (extremes > high)])
    if len(outside):
        logger.warning(
            "Values far from all others, such as %.7g, are taken for hot pixels or no-data markers "
            "and are clipped. If they are measurements, set an INPUT.RANGE that includes them.",
            outside[np.abs(outside).argmax()],
            extra=CAVEAT,
        )
