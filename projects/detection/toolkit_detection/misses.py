"""A picture of the images on which a detector did worst."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from toolkit.utils import pictures

from .drawing import Mark, draw
from .samples import rescale, scaled, to_pixels

_SHOWN, _COLUMNS, _TILE = 9, 3, (480, 480)
_MATCHING_IOU = 0.5
_COLOURS = {"missed": "red", "false": "blue", "found": "green"}


class Outcome(NamedTuple):
    """For one image, the indices of the missed true boxes and of false and correct detections."""

    missed: list[int]
    false: list[int]
    found: list[int]


def match(target: Mapping[str, Any], found: Mapping[str, Tensor], min_score: float) -> Outcome:
    """Match detections to true boxes of their class in order of falling score, as AP50 does.

    A crowd region or a difficult object never counts as missed, and a detection that lies mostly
    inside one does not count as false.
    """
    truth = torch.tensor(target["boxes"], dtype=torch.float32).view(-1, 4)
    excusing = torch.tensor(target["iscrowd"]).bool() | torch.tensor(target["difficult"]).bool()
    boxes, unmatched = found["boxes"].float(), ~excusing
    same_class = found["labels"][:, None] == torch.tensor(target["labels"])
    overlaps = box_iou(boxes, truth).nan_to_num() * same_class
    sides = boxes[:, None, 2:].minimum(truth[:, 2:]) - boxes[:, None, :2].maximum(truth[:, :2])
    inside = sides.clamp(0).prod(2) / (boxes[:, None, 2:] - boxes[:, None, :2]).prod(2)
    excused = ((inside >= _MATCHING_IOU) & same_class & excusing).any(1)
    false, right = [], []
    order = found["scores"].argsort(descending=True, stable=True)
    for row in order[found["scores"][order] >= min_score].tolist():
        candidates = overlaps[row] * unmatched
        if (candidates >= _MATCHING_IOU).any():
            unmatched[candidates.argmax()] = False
            right.append(row)
        elif not excused[row]:
            false.append(row)
    return Outcome(unmatched.nonzero().flatten().tolist(), false, right)


def draw_worst_misses(
    dataset: Any, seen: Sequence[tuple[Any, Any]], classes: Sequence[str], min_score: float
) -> Tensor | None:
    """Draw the images with the most missed objects (red) and false detections (blue).

    `seen` holds each image's target and detections, in the image's own coordinates. The result is
    None if no image has a mistake.
    """
    outcomes = [(match(target, found, min_score), target, found) for target, found in seen]
    outcomes.sort(key=lambda entry: -len(entry[0].missed) - len(entry[0].false))
    tiles = []
    for outcome, target, found in outcomes[:_SHOWN]:
        if not (outcome.missed or outcome.false):
            break
        pixels = scaled(to_pixels(dataset[target["index"]][0]), _TILE)
        true_boxes, boxes = (
            rescale(each, target["size"], pixels.shape[1:]).tolist()
            for each in (torch.tensor(target["boxes"]).view(-1, 4), found["boxes"])
        )
        marks = [Mark(boxes[row], "", _COLOURS["found"]) for row in outcome.found]
        for row in outcome.false:
            caption = f"{classes[found['labels'][row]]} {found['scores'][row]:.2f}"
            marks.append(Mark(boxes[row], caption, _COLOURS["false"]))
        for row in outcome.missed:
            marks.append(Mark(true_boxes[row], classes[target["labels"][row]], _COLOURS["missed"]))
        name = os.path.basename(target.get("path", str(target["image_id"])))
        title = f"{len(outcome.missed)} missed, {len(outcome.false)} false: {name}"
        tiles.append(draw(pixels, marks, title))
    return pictures.grid(tiles, _COLUMNS, background=255) if tiles else None
