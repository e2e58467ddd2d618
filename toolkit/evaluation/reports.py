"""The tables and pictures of an evaluation, written a batch of samples at a time."""

import itertools
import textwrap
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from toolkit.utils import csv_row, file_io
from toolkit.utils.pictures import GAP, LINE, captioned_grid, draw_text, fitted, font, write_png

from .batches import IGNORED
from .spool import Spool

MISTAKES_SHOWN = 32
NAME_WIDTH = 150
MATRIX_SIDE = 1000
INK = np.array([8, 48, 107])


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a report's table. A NaN becomes an empty cell."""
    with file_io.atomic_write(path) as file:
        for row in itertools.chain([header], rows):
            line = csv_row(cell if cell == cell else "" for cell in row)
            file.write(line.encode(errors="backslashreplace"))


def write_classification_report(
    folder: Path, names: Sequence[str], batches: Spool, paths: Sequence[str] | None
) -> None:
    """Write the tables and pictures. An earlier `mistakes.png` is removed if there are none now.

    Args:
        batches: a dict of arrays for each batch, in the dataset's order. Its entry `pictures` holds
            those of some mistakes, by their rows.
    """
    # A name in a non-European script gets its class's number, since the font may lack the script.
    drawn = [
        f"#{number} {name}" if max(name, default="") > "\u052f" else name
        for number, name in enumerate(names)
    ]
    confusions = Counter[tuple[int, int]]()
    mistakes = []

    def samples() -> Iterator[list[object]]:
        indices = itertools.count()
        for batch in batches:
            columns = map(batch.get, ["labels", "predicted", "confidence", "loss"])
            for row, (label, predicted, confidence, loss) in enumerate(zip(*columns, strict=True)):
                index = next(indices)
                if label == IGNORED:
                    continue
                confusions[label, predicted] += 1
                if row in batch["pictures"]:
                    source = f"index {index}" if paths is None else Path(paths[index]).name
                    caption = [f"{confidence:.0%} {drawn[predicted]}", f"label: {drawn[label]}"]
                    caption += textwrap.wrap(source, 15, max_lines=3, placeholder="…")
                    mistakes.append((-confidence, index, batch["pictures"][row], caption))
                start = [index] if paths is None else [index, str(paths[index])]
                yield [
                    *start,
                    names[label],
                    names[predicted],
                    confidence,
                    np.exp(-loss),
                    int(label == predicted),
                ]

    header = ["index"] if paths is None else ["index", "path"]
    header += ["label", "predicted", "probability", "label_probability", "correct"]
    write_csv(folder / "predictions.csv", header, samples())
    cells = [
        (names[label], names[predicted], count)
        for (label, predicted), count in sorted(confusions.items())
    ]
    write_csv(folder / "confusion_matrix.csv", ["label", "predicted", "count"], cells)
    write_png(folder / "confusion_matrix.png", confusion_picture(confusions, drawn))
    (folder / "mistakes.png").unlink(missing_ok=True)
    if mistakes:
        _, _, pictures, captions = zip(*sorted(mistakes)[:MISTAKES_SHOWN], strict=True)
        write_png(folder / "mistakes.png", captioned_grid(pictures, captions))
    if "logits" in next(iter(batches)):
        _write_logits(folder / "logits.npz", batches, names)


def _write_logits(path: Path, batches: Spool, names: Sequence[str]) -> None:
    """Write the same file as `np.savez` would, without holding the whole arrays in memory."""
    count = sum(len(batch["labels"]) for batch in batches)
    with file_io.atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, kind, shape in ("logits", "<f4", (count, len(names))), ("labels", "<i8", (count,)):
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array_header_1_0(
                    entry, {"descr": kind, "fortran_order": False, "shape": shape}
                )
                entry.writelines(batch[key].tobytes() for batch in batches)
        with archive.open("classes.npy", "w") as entry:
            np.save(entry, names)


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
