"""Drawing boxes, masks and keypoints on images."""

import colorsys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from PIL import ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.v2 import functional

from . import masks
from .geometry import Objects, rescaled

_LONGEST_CAPTION = 60
_MASK_OPACITY = 96  # out of 255


class Mark(NamedTuple):
    """One row of `objects` to draw, with its caption and a colour that Pillow accepts."""

    objects: Objects
    row: int
    caption: str
    colour: Any


def class_colour(label: int) -> tuple[int, ...]:
    return tuple(round(part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.9, 200))


def class_marks(objects: Objects, classes: Sequence[str], min_score: float = 0) -> list[Mark]:
    """Mark each object with its class, and with its score if it has one."""
    marks = []
    for row, label in enumerate(objects["labels"].tolist()):
        caption = classes[label]
        if "scores" in objects:
            if objects["scores"][row] < min_score:
                continue
            caption += f" {objects['scores'][row]:.0%}"
        marks.append(Mark(objects, row, caption, class_colour(label)))
    return marks


def draw(
    pixels: Tensor, marks: Iterable[Mark], size: Sequence[int] = (), title: str = ""
) -> Tensor:
    """Draw `marks` on an RGB copy of an image (C, H, W), with lines and text scaled to fit.

    `size` is the (H, W) to which the marks' coordinates refer, if it is not the image's.
    """
    shown = pixels[:3] if len(pixels) > 2 else pixels[:1]
    picture = functional.to_pil_image(shown.cpu()).convert("RGB")
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    text_size = max(10, 7 * unit)
    font = ImageFont.load_default(text_size)

    def write(left: float, top: float, text: str, colour: Any) -> None:
        text = " ".join(text.split())[:_LONGEST_CAPTION]
        pen.rectangle(pen.textbbox((left, top), text, font), colour)
        pen.text((left, top), text, "white", font)

    for objects, row, caption, colour in marks:
        objects = rescaled(objects, size or pixels.shape[1:], pixels.shape[1:])
        if "masks" in objects:
            mask = objects["masks"][row]
            mask = mask.cpu() if isinstance(mask, Tensor) else masks.decode(mask)
            opacity = functional.to_pil_image(mask * _MASK_OPACITY).resize(picture.size)
            picture.paste(colour, mask=opacity)
        left, top, right, bottom = objects["boxes"][row].tolist()
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, colour, unit)
        if caption:
            # The caption stands above the box, since it would hide a small object.
            write(left, max(top - text_size - unit, 0), caption, colour)
        if "keypoints" in objects:
            for x, y, visibility in objects["keypoints"][row].tolist():
                if visibility:
                    pen.circle((x, y), 2 * unit, "yellow", colour)
    if title:
        write(0, 0, title, "black")
    drawn: Tensor = functional.pil_to_tensor(picture)
    return drawn
