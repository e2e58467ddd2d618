"""Drawing boxes, masks and keypoints on images."""

import colorsys
from collections.abc import Sequence

from PIL import ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from toolkit.utils import pictures

from . import masks
from .geometry import Objects, rescaled

Colour = str | tuple[int, ...]

_LONGEST_CAPTION = 60
_MASK_OPACITY = 96  # out of 255


def class_colour(label: int) -> Colour:
    return tuple(map(round, colorsys.hsv_to_rgb(label * 0.618 % 1, 0.9, 200)))


def caption(objects: Objects, row: int, classes: Sequence[str]) -> str:
    """An object's class, and its score if it has one."""
    name = classes[objects["labels"][row]]
    return f"{name} {objects['scores'][row]:.0%}" if "scores" in objects else name


def draw(
    pixels: Tensor, objects: Objects, classes: Sequence[str], colour: str = "", title: str = ""
) -> Tensor:
    """Draw objects on an RGB copy of an image (C, H, W), with lines and text scaled to fit.

    Args:
        pixels: the image.
        objects: a target or detections. Their coordinates refer to their `size`, if they have one.
        classes: the names for the captions, or none for no captions.
        colour: a name that Pillow knows. By default each class has its own colour.
        title: a text for the corner.
    """
    size = pixels.shape[1:]
    objects = rescaled(objects, objects.get("size", size), size)
    picture = to_pil_image(pictures.to_rgb(pixels))
    pen = ImageDraw.Draw(picture)
    unit = round(max(size) / 400) or 1
    text_size = max(10, 7 * unit)
    font = ImageFont.load_default(text_size)

    def write(left: float, top: float, text: str, ink: Colour) -> None:
        text = " ".join(text.split())[:_LONGEST_CAPTION]
        pen.rectangle(pen.textbbox((left, top), text, font), ink)
        pen.text((left, top), text, "white", font)

    # The first objects have the highest scores, so they are drawn last.
    for row in reversed(range(len(objects["boxes"]))):
        ink = colour or class_colour(int(objects["labels"][row]))
        if "masks" in objects:
            mask = objects["masks"][row]
            mask = mask.cpu() if isinstance(mask, Tensor) else masks.decode(mask)
            picture.paste(ink, mask=to_pil_image(mask * _MASK_OPACITY).resize(picture.size))
        left, top, right, bottom = objects["boxes"][row].tolist()
        pen.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), None, ink, unit)
        if classes:
            # The caption stands above the box, since it would hide a small object.
            write(left, max(top - text_size - unit, 0), caption(objects, row, classes), ink)
        if "keypoints" in objects:
            for *point, visibility in objects["keypoints"][row].tolist():
                if visibility:
                    pen.circle(point, 2 * unit, "yellow", ink)
    if title:
        write(0, 0, title, "black")
    return pil_to_tensor(picture)
