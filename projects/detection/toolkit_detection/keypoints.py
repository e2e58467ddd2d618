"""Which keypoints change places in a mirror image."""

import re
from collections.abc import Sequence

from torch import Tensor

from toolkit.utils import UserError

_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def order_from_names(names: Sequence[str]) -> list[int]:
    """Pair names such as `left_eye` and `right_eye`. The result is empty if they do not pair up."""
    spaced = (re.sub("([a-z])([A-Z])", r"\1 \2", name).lower() for name in names)
    words = [re.findall(r"[^\W_\d]+|\d+", name) for name in spaced]
    mirrored = [[_OTHER_SIDE.get(word, word) for word in name] for name in words]
    if mirrored == words or sorted(mirrored) != sorted(words):
        return []
    return [words.index(name) for name in mirrored]


def swapped(points: Tensor, order: Sequence[int]) -> Tensor:
    """Exchange each of `points` (N, K, ...) for its counterpart, whose index `order` gives."""
    count = points.shape[1]
    if sorted(order) != list(range(count)):
        raise UserError(
            "Images are mirrored, but it is not known which keypoints change places. Set "
            f"DETECTION.KEYPOINT_FLIP to the index of the counterpart of each of the {count} "
            f"keypoints, which is {list(range(count))} if none has one."
        )
    return points[:, list(order)]
