"""Detecting class names that were meant as numbers, or as sets of labels."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from toolkit.data import Index
from toolkit.utils import UserError, log_caveat

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_MANY = 10


def check_class_names(index: Index) -> None:
    """Refuse labels that are clearly measurements, and warn if they look like numbers or sets."""
    classes = index.classes
    if all(map(_NUMBER.fullmatch, classes)):
        _check_numbers(classes, index.size or np.inf)
    elif combined := combination_among(classes):
        log_caveat(
            "The class %r looks like several labels, but is learned as a class of its own. If an "
            "image can have several labels, set TASK multilabel.",
            combined,
        )
    paths = index.paths
    labels = index.labels
    if paths is not None and labels is not None:
        # Sorted by their paths' hashes, the rows of one file are neighbours.
        hashes = np.fromiter(map(hash, paths), np.int64)
        order = hashes.argsort()
        repeated = order[1:][(np.diff(hashes[order]) == 0) & (np.diff(labels[order]) != 0)]
        if len(repeated):
            log_caveat(
                "%s is listed with two labels. If an image can have several, set TASK multilabel.",
                paths[int(repeated.min())],
            )


def _check_numbers(classes: Sequence[str], samples: float) -> None:
    values = sorted(float(name.replace(",", ".")) for name in classes)
    are_whole = all(value.is_integer() for value in values)
    are_mostly_alone = len(classes) >= _MANY and len(classes) > samples / 2
    message = (
        f"The labels are {len(classes)} different numbers, from {values[0]:g} to {values[-1]:g}, "
        "and each is learned as a class of its own. To predict a number, set TASK regression."
    )
    if are_mostly_alone and not are_whole:
        raise UserError(f"DATASETS.TRAIN: {message} If they are classes, give them names.")
    # Whole numbers that many samples share, such as years or product codes, are ordinary classes.
    if are_mostly_alone or not are_whole:
        log_caveat("%s", message)


def combination_among(classes: Sequence[str]) -> str | None:
    """Return a class name that looks like several labels, such as `cat|dog`, or None.

    A name of several parts qualifies if each part is a class too, or if it has a list's separator
    or brackets and shares a part with another class.
    """
    parts = {name: set(re.findall(r"[^\s|;,+\[\]'\"]+", name)) for name in classes}
    uses = Counter(part for own in parts.values() for part in own)
    for name, own in parts.items():
        is_marked = re.search(r"[|;]|^\[.*\]$", name) and any(uses[part] > 1 for part in own)
        if len(own) > 1 and (is_marked or own <= parts.keys()):
            return name
    return None
