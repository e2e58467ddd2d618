"""What the final evaluation adds to a run's folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image

from toolkit.data import ImageSpec
from toolkit.utils import file_io, seeding

from .bank import FeatureBank
from .features import Extracted

QUERIES, NEIGHBOURS = 8, 7
_TILE, _CAPTION, _GAP = 84, 18, 8
_SAME, _OTHER = (0, 110, 60), (200, 30, 30)


class _Tile(NamedTuple):
    image: Any
    caption: str
    colour: tuple[int, int, int]


def write_tuning(path: Path, table: Tensor) -> None:
    """The held-out accuracy of every setting, from rows of k, temperature, mix and accuracy."""
    rows = (f"{k:.0f},{tau:g},{mix:g},{accuracy:.6f}" for k, tau, mix, accuracy in table.tolist())
    file_io.write_text(path, "\n".join(["k,temperature,mix,accuracy", *rows, ""]))


def write_neighbours(
    path: Path,
    bank: FeatureBank,
    train_data: Any,
    dataset: Any,
    features: Extracted,
    spec: ImageSpec,
    classes: Sequence[str],
) -> None:
    """A random sample of `dataset`, one query a row, each beside its nearest training images."""
    order = torch.randperm(len(features.labels), generator=seeding.generator("neighbours"))
    queries = order[:QUERIES]
    found = bank.neighbours(features.vectors[queries], NEIGHBOURS)
    rows = []
    for query, ids in zip(queries.tolist(), found.indices.tolist(), strict=True):
        truth = int(features.labels[query])
        row = [_Tile(dataset[query][0], classes[truth], (0, 0, 0))]
        for index, label in zip(ids, bank.labels[ids].tolist(), strict=True):
            row.append(
                _Tile(train_data[index][0], classes[label], _SAME if label == truth else _OTHER)
            )
        rows.append(row)
    with file_io.atomic_write(path) as file:
        _draw(rows, spec).save(file, "PNG")


def _draw(rows: list[list[_Tile]], spec: ImageSpec) -> Image.Image:
    across, down, font = _TILE + _GAP, _TILE + _CAPTION + _GAP, _font()
    size = len(rows[0]) * across + 3 * _GAP, len(rows) * down + _CAPTION + _GAP
    sheet = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((_GAP, _GAP // 2), "query", "grey", font)
    pen.text((across + 3 * _GAP, _GAP // 2), "training images, nearest first", "grey", font)
    for line, row in enumerate(rows):
        for column, (image, caption, colour) in enumerate(row):
            x, y = column * across + (3 if column else 1) * _GAP, line * down + _CAPTION + _GAP
            pixels = spec.to_uint8(spec.preprocess(image)[None])[0]
            picture = to_pil_image(pixels[:3] if len(pixels) >= 3 else pixels[:1])
            sheet.paste(ImageOps.contain(picture, (_TILE, _TILE)), (x, y))
            label = Image.new("RGB", (_TILE, _CAPTION), "white")  # cuts a long name off
            ImageDraw.Draw(label).text((0, 2), " ".join(caption[:40].split()), colour, font)
            sheet.paste(label, (x, y + _TILE))
    return sheet


def _font() -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12)  # it covers more scripts
    except OSError:
        return ImageFont.load_default(12)
