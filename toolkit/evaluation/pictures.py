"""The pictures of an evaluation report, drawn with Pillow."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

TILE = 112
COLUMNS = 8
LINE = 15
GAP = 8
NAME_WIDTH = 150
MATRIX_SIDE = 1000
INK = np.array([8, 48, 107])


def thumbnail(
    image: Tensor, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Image.Image:
    """A C×H×W image as a tile. Without `mean` and `std`, floats are stretched to full contrast."""
    pixels = image.detach().float().cpu()
    if image.dtype == torch.uint8:
        pixels = pixels / 255
    elif mean is not None and std is not None:
        pixels = pixels * torch.tensor(std).view(-1, 1, 1) + torch.tensor(mean).view(-1, 1, 1)
    else:
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp_min(1e-12)
    rgb = pixels[:3] if len(pixels) >= 3 else pixels[:1].expand(3, -1, -1)
    picture = Image.fromarray((rgb * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())
    scale = TILE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)


def captioned_grid(tiles: Sequence[Image.Image], captions: Sequence[Sequence[str]]) -> Image.Image:
    """Rows of thumbnails, each with lines of text below it."""
    tile_height = max(tile.height for tile in tiles)
    across, down = TILE + GAP, tile_height + LINE * max(map(len, captions)) + 2 * GAP
    columns, rows = min(len(tiles), COLUMNS), math.ceil(len(tiles) / COLUMNS)
    sheet = Image.new("RGB", (GAP + columns * across, GAP + rows * down), "white")
    draw = ImageDraw.Draw(sheet)
    for number, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        x, y = GAP + number % COLUMNS * across, GAP + number // COLUMNS * down
        sheet.paste(tile, (x, y))
        for row, line in enumerate(lines):
            _write(draw, (x, y + tile_height + 3 + row * LINE), _fitted(line, TILE), "la")
    return sheet


def confusion_picture(pairs: np.ndarray, counts: np.ndarray, names: Sequence[str]) -> Image.Image:
    """The confusion matrix, from (2, P) pairs of label and prediction and their P counts.

    A cell's shade is its share of its row. Counts and names are written where they fit, and
    beyond 1,000 classes neighbouring ones share a pixel.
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

    labels = [_fitted(name, NAME_WIDTH) for name in names] if cell >= LINE - 2 else []
    left, top = _axis("label", labels, side, cell), _axis("predicted", labels, side, cell, top=True)
    picture = Image.new("RGB", (left.width + side + GAP, top.height + side + GAP), "white")
    picture.paste(left, (0, top.height))
    picture.paste(top, (left.width, 0))
    picture.paste(ImageOps.expand(cells, 1, "grey"), (left.width - 1, top.height - 1))
    draw = ImageDraw.Draw(picture)
    if _font().getlength(str(matrix.max())) < cell and cell >= 2 * LINE:
        for row, column in np.argwhere(matrix):
            centre = left.width + (column + 0.5) * cell, top.height + (row + 0.5) * cell
            colour = "white" if shade[row, column] > 0.6 else "black"
            _write(draw, centre, str(matrix[row, column]), "mm", colour)
    return picture


def _axis(title: str, labels: list[str], side: int, cell: int, top: bool = False) -> Image.Image:
    """The strip of class names left of the matrix or, turned upright, above it."""
    longest = math.ceil(max(map(_font().getlength, labels), default=0))
    strip = Image.new("RGB", (LINE + longest + 3 * GAP, side), "white")
    draw = ImageDraw.Draw(strip)
    x, anchor = (GAP, "lm") if top else (strip.width - GAP, "rm")
    for index, label in enumerate(labels):
        _write(draw, (x, (index + 0.5) * cell), label, anchor)
    heading = Image.new("RGB", (side, LINE + GAP), "white")
    _write(ImageDraw.Draw(heading), (side / 2, heading.height / 2), title, "mm", "grey")
    if top:
        strip = strip.transpose(Image.Transpose.ROTATE_90)
    strip.paste(heading if top else heading.transpose(Image.Transpose.ROTATE_90))
    return strip


def _write(draw: Any, at: tuple[float, float], text: str, anchor: str, fill: str = "black") -> None:
    draw.text(at, text, fill=fill, font=_font(), anchor=anchor)


def _fitted(text: str, width: int) -> str:
    """`text` on one line of at most `width` pixels."""
    text = "".join(letter if letter.isprintable() else " " for letter in text[:width])
    while _font().getlength(text) > width:
        text = text[:-2] + "…"
    return text


@functools.cache
def _font() -> Any:
    for name in "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf":  # they cover more scripts
        try:
            return ImageFont.truetype(name, 12)
        except OSError:
            continue
    return ImageFont.load_default(12)
