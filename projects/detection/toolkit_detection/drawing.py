"""Drawing boxes on images."""

import colorsys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from PIL import ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.v2 import functional

_LONGEST_CAPTION = 60


class Mark(NamedTuple):
    """A box to draw: its corners in pixels, its caption, and a colour that Pillow accepts."""

    corners: Sequence[float]
    caption: str
    colour: Any


def class_colour(label: int) -> tuple[int, ...]:
    return tuple(round(part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.9, 200))


def draw(pixels: Tensor, marks: Iterable[Mark], title: str = "") -> Tensor:
    """Draw `marks` on a copy of uint8 pixels (3, H, W), with lines and text scaled to fit."""
    picture = functional.to_pil_image(pixels.cpu())
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 400))
    font = ImageFont.load_default(max(10, 7 * unit))

    def write(left: float, top: float, text: str, colour: Any) -> None:
        text = " ".join(text.split())[:_LONGEST_CAPTION]
        pen.rectangle(pen.textbbox((left, top), text, font), colour)
        pen.text((left, top), text, "white", font)

    for (left, top, right, bottom), caption, colour in marks:
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, colour, unit)
        if caption:
            write(left + unit, top, caption, colour)
    if title:
        write(0, 0, title, "black")
    drawn: Tensor = functional.pil_to_tensor(picture)
    return drawn
