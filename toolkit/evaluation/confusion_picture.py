"""The picture of a confusion matrix."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from toolkit.utils.pictures import GAP, LINE, draw_text, fitted, font

NAME_WIDTH = 150
MATRIX_SIDE = 1000
INK = np.array([8, 48, 107])


def confusion_picture(pairs: np.ndarray, counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """Draw the confusion matrix from (2, P) pairs of label and prediction and their P counts.

    A cell's shade shows its share of its row. Counts and names are written where they fit. With
    more than 1,000 classes, neighbouring classes share a pixel.
    """
    bins = min(len(names), MATRIX_SIDE)
    matrix = np.zeros((bins, bins), dtype=np.int64)
    np.add.at(matrix, tuple(pairs * bins // len(names)), counts)
    # The square root keeps rare confusions visible beside the diagonal.
    shade = np.sqrt(matrix / np.maximum(matrix.sum(1, keepdims=True), 1))
    cell = min(48, max(MATRIX_SIDE // bins, LINE - 2 if bins <= 120 else 1))
    side = cell * bins
    colours = (255 + shade[..., None] * (INK - 255)).astype(np.uint8)
    cells = Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)

    labels = [fitted(name, NAME_WIDTH) for name in names] if cell >= LINE - 2 else []
    left, top = _axis("label", labels, side, cell), _axis("predicted", labels, side, cell, top=True)
    picture = Image.new("RGB", (left.width + side + GAP, top.height + side + GAP), "white")
    picture.paste(left, (0, top.height))
    picture.paste(top, (left.width, 0))
    picture.paste(ImageOps.expand(cells, 1, "grey"), (left.width - 1, top.height - 1))
    if font().getlength(str(matrix.max())) < cell and cell >= 2 * LINE:
        for row, column in np.argwhere(matrix):
            centre = left.width + (column + 0.5) * cell, top.height + (row + 0.5) * cell
            colour = "white" if shade[row, column] > 0.6 else "black"
            draw_text(picture, centre, str(matrix[row, column]), "mm", colour)
    return picture


def _axis(title: str, labels: list[str], side: int, cell: int, top: bool = False) -> Image.Image:
    """Draw the strip of class names for the left of the matrix or, with `top`, for above it."""
    longest = math.ceil(max(map(font().getlength, labels), default=0))
    strip = Image.new("RGB", (LINE + longest + 3 * GAP, side), "white")
    x, anchor = (GAP, "lm") if top else (strip.width - GAP, "rm")
    for index, label in enumerate(labels):
        draw_text(strip, (x, (index + 0.5) * cell), label, anchor)
    heading = Image.new("RGB", (side, LINE + GAP), "white")
    draw_text(heading, (side / 2, heading.height / 2), title, "mm", "grey")
    if top:
        strip = strip.transpose(Image.Transpose.ROTATE_90)
    strip.paste(heading if top else heading.transpose(Image.Transpose.ROTATE_90))
    return strip
