"""Merging the detections on several views of an image: its sizes, and their mirror images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import batched_nms, box_iou

from . import masks
from .geometry import Objects


def merge(views: Sequence[Objects], size: Sequence[int], threshold: float, limit: int) -> Objects:
    """Merge detections in the coordinates of an image of `size`, and paste their masks into it.

    Non-maximum suppression first picks the objects. Each view then votes for an object with the
    detection of the same class that overlaps it most, if their IoU is above `threshold`. Boxes,
    masks and keypoints are the means of the votes, weighted by their scores. The merged score is
    the mean over all views, so an object that only one view found ranks lower. The best `limit`
    objects are kept. A single view keeps its own detections.
    """
    keys = [key for key in views[0] if key not in ("masks", "mask_boxes")]
    found = {key: torch.cat([view[key] for view in views]) for key in keys}
    shares = torch.eye(len(found["boxes"]))
    if len(views) > 1:
        kept = batched_nms(found["boxes"], found["scores"], found["labels"], threshold)
        boxes = found["boxes"][kept]
        labels = found["labels"][kept]
        votes = torch.cat([_votes(view, boxes, labels, threshold) for view in views], 1)
        totals = votes.sum(1)
        best = totals.argsort(descending=True, stable=True)[: min(limit, int((totals > 0).sum()))]
        shares = votes[best] / totals[best, None]
        means = {"boxes", "keypoints"} & found.keys()
        found = {key: torch.tensordot(shares, found[key], 1) for key in means}
        found |= {"scores": totals[best] / len(views), "labels": labels[best]}
    if "masks" not in views[0]:
        return found
    grids = [pair for view in views for pair in zip(view["masks"], view["mask_boxes"], strict=True)]
    pasted = [
        masks.paste([(own[row] * grids[row][0][0], grids[row][1]) for row in own.nonzero()], size)
        for own in shares
    ]
    return found | {"masks": pasted}


def _votes(view: Objects, boxes: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """For each of `boxes`, a row that is zero but for the score of the view's vote for it."""
    overlaps = box_iou(boxes, view["boxes"]) * (labels[:, None] == view["labels"])
    votes = torch.zeros_like(overlaps)
    if len(view["boxes"]):
        overlap, nearest = overlaps.max(1, keepdim=True)
        votes.scatter_(1, nearest, view["scores"][nearest] * (overlap > threshold))
    return votes
