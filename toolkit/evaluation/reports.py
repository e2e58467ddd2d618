"""The tables and pictures of an evaluation, written a batch of samples at a time."""

import collections
import itertools
import textwrap
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from toolkit.utils import csv_row
from toolkit.utils.file_io import atomic_write
from toolkit.utils.pictures import captioned_grid, write_png

from .batches import IGNORED
from .confusion_picture import confusion_picture
from .spool import Spool


class Mistake(NamedTuple):
    sample: int
    label: int
    predicted: int
    confidence: float
    picture: Image.Image


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a report's table. A NaN becomes an empty cell."""
    with atomic_write(path) as file:
        for row in itertools.chain([header], rows):
            line = csv_row(cell if cell == cell else "" for cell in row)
            file.write(line.encode(errors="backslashreplace"))


def write_classification_report(
    folder: Path,
    names: Sequence[str],
    per_class: dict[str, np.ndarray],
    batches: Spool,
    mistakes: Sequence[Mistake],
    paths: Sequence[str] | None,
) -> None:
    """Write the tables and pictures. An earlier `mistakes.png` is removed if there are none now.

    Args:
        batches: a dict of arrays for each batch, in the dataset's order.
    """
    rows = zip(names, *per_class.values(), strict=True)
    write_csv(folder / "per_class.csv", ["class", *per_class], rows)
    confusions = collections.Counter[tuple[int, int]]()

    def samples() -> Iterator[list[Any]]:
        keys = "labels", "predicted", "confidence", "loss"
        rows = (row for batch in batches for row in zip(*map(batch.get, keys), strict=True))
        for index, (label, predicted, confidence, loss) in enumerate(rows):
            if label != IGNORED:
                confusions[label, predicted] += 1
                source = [index] if paths is None else [index, str(paths[index])]
                scores = [confidence, np.exp(-loss), int(label == predicted)]
                yield [*source, names[label], names[predicted], *scores]

    header = ["index"] if paths is None else ["index", "path"]
    header += ["label", "predicted", "probability", "label_probability", "correct"]
    write_csv(folder / "predictions.csv", header, samples())

    cells = [(*pair, count) for pair, count in sorted(confusions.items())]
    named = [(names[label], names[predicted], count) for label, predicted, count in cells]
    write_csv(folder / "confusion_matrix.csv", ["label", "predicted", "count"], named)
    drawn = [_for_picture(name, number) for number, name in enumerate(names)]
    table = np.array(cells, dtype=np.int64).reshape(-1, 3).T
    write_png(folder / "confusion_matrix.png", confusion_picture(table[:2], table[2], drawn))

    if mistakes:
        captions = [_caption(drawn, mistake, paths) for mistake in mistakes]
        write_png(folder / "mistakes.png", captioned_grid([m.picture for m in mistakes], captions))
    else:
        (folder / "mistakes.png").unlink(missing_ok=True)
    if "logits" in next(iter(batches)):
        _write_logits(folder / "logits.npz", batches, names)


def _write_logits(path: Path, batches: Spool, names: Sequence[str]) -> None:
    """Write the same file as `np.savez` would, without holding the whole arrays in memory."""
    count = sum(len(batch["labels"]) for batch in batches)
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, kind, shape in ("logits", "<f4", (count, len(names))), ("labels", "<i8", (count,)):
            header = {"descr": kind, "fortran_order": False, "shape": shape}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array_header_1_0(entry, header)
                entry.writelines(batch[key].tobytes() for batch in batches)
        with archive.open("classes.npy", "w") as entry:
            np.save(entry, np.array(names))


def _for_picture(name: str, number: int) -> str:
    """Add the class's number to a name in a non-European script, which the font may lack."""
    return f"#{number} {name}" if any(letter > "\u052f" for letter in name) else name


def _caption(names: Sequence[str], mistake: Mistake, paths: Sequence[str] | None) -> list[str]:
    source = f"index {mistake.sample}" if paths is None else Path(paths[mistake.sample]).name
    return [
        f"{mistake.confidence:.0%} {names[mistake.predicted]}",
        f"label: {names[mistake.label]}",
        *textwrap.wrap(source, 15, max_lines=3, placeholder="…"),
    ]
