"""Detections in the form of a COCO results file."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


def coco_results(
    image_id: int | str, found: Mapping[str, Tensor], category_ids: Sequence[int | None]
) -> list[dict[str, Any]]:
    """One COCO result for each detection, leaving out classes that have no category id."""
    columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
    return [
        {
            "image_id": image_id,
            "category_id": category_ids[label],
            "bbox": [round(value, 3) for value in to_bbox(corners)],
            "score": round(score, 6),
        }
        for corners, score, label in zip(*columns, strict=True)
        if category_ids[label] is not None
    ]


def to_bbox(corners: Sequence[float]) -> list[float]:
    """Convert (left, top, right, bottom) to COCO's (left, top, width, height)."""
    left, top, right, bottom = corners
    return [left, top, right - left, bottom - top]
