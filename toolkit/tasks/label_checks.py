"""Detecting class names that were meant as numbers, or as sets of labels."""

import collections
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from toolkit.config import CfgNode
from toolkit.utils import CAVEAT, UserError

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_MANY = 10


def check_class_names(cfg: CfgNode, classes: Sequence[str], dataset: Any) -> None:
    """Refuse labels that are clearly measurements, and warn if they may be numbers or sets."""
    samples = len(dataset) if hasattr(dataset, "__len__") else np.inf
    if all(map(_NUMBER.fullmatch, classes)):
        _check_numbers(cfg, classes, samples)
    elif combined := combination_among(classes):
        logger.warning(
            "The class %r looks like several labels, but is learned as a class of its own. If an "
            "image can have several labels, set TASK multilabel.",
            combined,
            extra=CAVEAT,
        )
    if repeated := _with_two_labels(dataset):
        logger.warning(
            "%s is listed with two labels. If an image can have several, set TASK multilabel.",
            repeated,
            extra=CAVEAT,
        )


def _check_numbers(cfg: CfgNode, classes: Sequence[str], samples: float) -> None:
    values = sorted(float(name.replace(",", ".")) for name in classes)
    are_whole = all(value.is_integer() for value in values)
    are_rare = len(classes) >= _MANY and len(classes) > samples / 4
    are_indices = are_whole and values[0] in (0, 1) and values[-1] - values[0] < len(values)
    message = (
        f"The labels are {len(classes)} different numbers, from {values[0]:g} to {values[-1]:g}, "
        "and each is learned as a class of its own. To predict a number, set TASK regression."
    )
    if are_rare and not are_whole and len(classes) > samples / 2:
        raise UserError(f"DATASETS.TRAIN: {message} If they are classes, give them names.")
    measures_distance = re.search("mse|l1|huber", cfg.LOSS.NAME.lower())
    if (
        not are_whole
        or (len(classes) >= _MANY and not are_indices)
        or are_rare
        or measures_distance
    ):
        logger.warning("%s", message, extra=CAVEAT)


def combination_among(classes: Sequence[str]) -> str | None:
    """Return a class name that looks like several labels, such as `cat|dog`, or None.

    A name of several parts qualifies if it has a list's separator or brackets and shares a part
    with another class. It also qualifies if it shares all its parts, and either there are no more
    distinct parts than classes or each of its parts is a class.
    """
    parts = {name: set(re.findall(r"[^\s|;,+\[\]'\"]+", name)) for name in classes}
    uses = collections.Counter(part for own in parts.values() for part in own)
    for name, own in parts.items():
        shared = [part for part in own if uses[part] > 1]
        is_marked = bool(shared) and re.search(r"[|;]|^\[.*\]$", name)
        is_recombined = len(shared) == len(own) and (
            len(uses) <= len(classes) or own <= set(classes)
        )
        if len(own) > 1 and (is_marked or is_recombined):
            return name
    return None


def _with_two_labels(dataset: Any) -> str | None:
    paths, labels = getattr(dataset, "paths", None), getattr(dataset, "labels", None)
    if paths is None or labels is None or len(paths) != len(labels):
        return None
    hashes = np.fromiter(map(hash, paths), np.int64, len(paths))
    order = np.argsort(hashes, kind="stable")
    differs = (np.diff(hashes[order]) == 0) & (np.diff(np.asarray(labels)[order]) != 0)
    return str(paths[int(order[1:][differs].min())]) if differs.any() else None
