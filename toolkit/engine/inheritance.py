"""The preprocessing that a new run takes over from the checkpoint that it fine-tunes."""

import logging
from collections.abc import Mapping
from typing import Any

from toolkit.checkpoint.weights import trained_preprocessing
from toolkit.config import CfgNode

logger = logging.getLogger(__name__)


def inherited_preprocessing(cfg: CfgNode, info: Mapping[str, Any], stored: Any) -> dict[str, Any]:
    """Return the preprocessing that the weights in `stored` were trained with, as `info` entries.

    Pretrained weights expect images that are normalised as their training images were. The result
    is empty if the file does not tell how that was done, or if its channels do not suit the new
    data.
    """
    earlier = trained_preprocessing(stored) if stored else {}
    names: tuple[str, ...] = ("in_channels", "mean", "std")
    if cfg.RULES == 1 or not all(name in earlier and name in info for name in names):
        return {}
    if cfg.INPUT.CHANNELS not in ("auto", earlier["in_channels"]):
        return {}
    channels = {earlier["in_channels"], info["in_channels"]}
    if len(channels) > 1 and not channels <= {1, 3}:  # Only grey and RGB convert to each other.
        return {}
    if _covers(earlier.get("value_range"), info.get("value_range")) and info["clip"] != [0, 1]:
        # The new range was measured and not configured, and it resembles the old one, so the images
        # probably come from the same sensor.
        names += ("value_range",)
    if not (cfg.INPUT.MEAN and cfg.INPUT.STD):
        logger.info("Images are normalised as they were for %s.", cfg.MODEL.WEIGHTS)
    asked = {"mean": list(cfg.INPUT.MEAN), "std": list(cfg.INPUT.STD)}
    return {name: asked.get(name) or earlier[name] for name in names}


def _covers(earlier: Any, now: Any) -> bool:
    """Return whether each range in `now` fills much of its `earlier` one, and hardly exceeds it."""
    if not (earlier and now and len(earlier) == len(now)):
        return False
    return all(
        high - low > (top - bottom) / 4 and max(bottom - low, high - top) < (top - bottom) / 2
        for (bottom, top), (low, high) in zip(earlier, now, strict=True)
    )
