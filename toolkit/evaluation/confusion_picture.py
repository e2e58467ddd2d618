"""The picture of a confusion matrix."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageOps

from toolkit.utils.pictures import GAP, LINE, draw_text, fitted, font

NAME_WIDTH = 150
MATRIX_SIDE = 1000
INK = np.array([8, 48, 107])


def confusion_picture(counts: Mapping[tuple[int, int], int], names: Sequence[str]) -> Image.Image:
    """Draw the confusion matrix from the count of each pair of a label and a prediction.

    A cell's shade shows its share of its row. Counts and names are written where they fit. With
    more than 1,000 classes, neighbouring classes share a pixel.
    """
    bins = min(len(names), MATRIX_SIDE)
    matrix = np.zeros((bins, bins), int)
    for (label, predicted), count in counts.items():
        matrix[label * bins // len(names), predicted * bins // len(names)] += count
    # The square root keeps rare confusions visible beside the diagonal.
    shade = np.sqrt(matrix / matrix.sum(1, keepdims=True).clip(1))
    cell = min(48, max(MATRIX_SIDE // bins, LINE - 2 if bins <= 120 else 1))
    side = cell * bins
    colours = (255 + shade[..., None] * (INK - 255)).astype(np.uint8)
    cells = Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
    if font().getlength(str(matrix.max())) < cell and cell >= 2 * LINE:
        for row, column in np.argwhere(matrix):
            colour = "white" if shade[row, column] > 0.6 else "black"
            draw_text(
                cells,
                ((column + 0.5) * cell, (row + 0.5) * cell),
                str(matrix[row, column]),
                "mm",
                colour,
            )

    labels = [fitted(name, NAME_WIDTH) for name in names] if cell >= LINE - 2 else []
    left = _axis("label", labels, side)
    margin = left.width
    picture = Image.new("RGB", (margin + side + GAP,) * 2, "white")
    picture.paste(left, (0, margin))
    # A clockwise turn puts the last name first.
    picture.paste(_axis("predicted", labels[::-1], side).rotate(-90, expand=True), (margin, 0))
    picture.paste(ImageOps.expand(cells, 1, "grey"), (margin - 1, margin - 1))
    return picture


def _axis(title: str, labels: list[str], side: int) -> Image.Image:
    """Draw a title and the class names, as a strip for the left of the matrix."""
    width = LINE + 3 * GAP + int(max(map(font().getlength, labels), default=0))
    strip = Image.new("RGB", (side, width), "white")
    draw_text(strip, (side / 2, GAP), title, "mt", "grey")
    strip = strip.rotate(90, expand=True)
    for index, label in enumerate(labels):
        draw_text(strip, (width - GAP, (index + 0.5) * side / len(labels)), label, "rm")
    return strip
