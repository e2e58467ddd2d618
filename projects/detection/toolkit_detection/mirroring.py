"""`TEST.FLIP`: merging the detections on an image with those on its mirror image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

Detections = dict[str, Tensor]


def fuse(views: Sequence[Detections], threshold: float, limit: int) -> Detections:
    """Merge several views' detections, given in the same coordinates, and keep the best `limit`.

    Non-maximum suppression first picks the objects. Each view then votes for an object with the
    detection of the same class that overlaps it most, if their IoU is above `threshold`. The merged
    box is the mean of the votes, weighted by their scores. The merged score is the mean over all
    views, so an object that only one view found ranks lower.
    """
    boxes, scores, labels = (
        torch.cat([view[key] for view in views]) for key in ("boxes", "scores", "labels")
    )
    kept = batched_nms(boxes, scores, labels, threshold)
    boxes, labels = boxes[kept], labels[kept]
    sums, weights = torch.zeros_like(boxes), torch.zeros_like(scores[kept])
    for view in views:
        if len(view["boxes"]):
            overlaps = box_iou(boxes, view["boxes"]) * (labels[:, None] == view["labels"])
            overlap, nearest = overlaps.max(1)
            votes = view["scores"][nearest] * (overlap > threshold)
            sums += votes[:, None] * view["boxes"][nearest]
            weights += votes
    best = weights.argsort(descending=True, stable=True)[: min(limit, int((weights > 0).sum()))]
    return {
        "boxes": sums[best] / weights[best, None],
        "scores": weights[best] / len(views),
        "labels": labels[best],
    }
