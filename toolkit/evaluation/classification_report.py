"""The tables and pictures of a classifier's results, written a block of samples at a time."""

import textwrap
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from toolkit.evaluation.class_counts import IGNORED, ClassCounts
from toolkit.evaluation.confusion_picture import confusion_picture
from toolkit.evaluation.spool import PIECE_BYTES, Spool
from toolkit.utils.csv_text import csv_row
from toolkit.utils.file_io import atomic_write
from toolkit.utils.pictures import captioned_grid, write_png

Blocks = Callable[[], Iterator[np.ndarray]]


class Mistake(NamedTuple):
    sample: int
    label: int
    predicted: int
    confidence: float
    picture: Image.Image


def sample_record(num_logits: int) -> np.dtype[Any]:
    """The NumPy record type of the values that a report needs for each sample."""
    fields = [("labels", "i8"), ("predicted", "i8"), ("confidence", "f4"), ("loss", "f4")]
    return np.dtype([*fields, ("logits", "f4", (num_logits,))] if num_logits else fields)


def write_report(
    folder: Path,
    names: Sequence[str],
    counts: ClassCounts,
    samples: Spool,
    record: np.dtype[Any],
    mistakes: Sequence[Mistake],
    paths: Sequence[str] | None,
) -> None:
    """Write the tables and pictures. An earlier `mistakes.png` is removed if there are none now.

    Args:
        samples: one `record` for each sample, in the dataset's order.
    """

    def blocks() -> Iterator[np.ndarray]:
        size = PIECE_BYTES // record.itemsize * record.itemsize
        return (np.frombuffer(piece, record) for piece in samples.pieces(size))

    _write_csv(folder / "per_class.csv", [{"class": names, **counts.per_class()}])
    _write_csv(folder / "predictions.csv", _sample_columns(blocks, names, paths))

    pairs, times = _confusions(blocks, len(names))
    true, predicted = ((names[index] for index in row) for row in pairs)
    _write_csv(
        folder / "confusion_matrix.csv", [{"label": true, "predicted": predicted, "count": times}]
    )

    drawn = [_for_picture(name, number) for number, name in enumerate(names)]
    write_png(folder / "confusion_matrix.png", confusion_picture(pairs, times, drawn))

    if mistakes:
        captions = [_caption(drawn, mistake, paths) for mistake in mistakes]
        write_png(folder / "mistakes.png", captioned_grid([m.picture for m in mistakes], captions))
    else:
        (folder / "mistakes.png").unlink(missing_ok=True)
    if "logits" in (record.names or ()):
        _write_logits(folder / "logits.npz", blocks, record, sum(map(len, blocks())), names)


def _confusions(blocks: Blocks, num_classes: int) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of label and prediction that occur, as an array (2, P), and their P counts."""
    cells, times = np.zeros((2, 0), dtype=np.int64)
    for block in blocks():
        block = block[block["labels"] != IGNORED]
        new = block["labels"] * num_classes + block["predicted"]
        cells, places = np.unique(np.concatenate([cells, new]), return_inverse=True)
        times = np.bincount(places, np.concatenate([times, np.ones_like(new)])).astype(np.int64)
    return np.stack(np.divmod(cells, num_classes)), times


def _write_logits(
    path: Path, blocks: Blocks, record: np.dtype[Any], count: int, names: Sequence[str]
) -> None:
    """Write the same file as `np.savez` would, without holding the whole arrays in memory."""
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key in "logits", "labels":
            kind = record[key]
            header = {"descr": kind.base.str, "fortran_order": False, "shape": (count, *kind.shape)}
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array_header_1_0(entry, header)
                for block in blocks():
                    entry.write(block[key].tobytes())
        with archive.open("classes.npy", "w") as entry:
            np.save(entry, np.array(names))


def csv_line(cells: Iterable[Any]) -> str:
    """Format one row of a report, with floats to six digits and NaN as an empty cell."""
    return csv_row(map(_cell, cells))


def _cell(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.6g}"
    return value


def _sample_columns(
    blocks: Blocks, names: Sequence[str], paths: Sequence[str] | None
) -> Iterator[dict[str, Any]]:
    start = 0
    for whole in blocks():
        scored = np.flatnonzero(whole["labels"] != IGNORED)
        block, indices = whole[scored], (start + scored).tolist()
        start += len(whole)
        yield {
            "index": indices,
            **({} if paths is None else {"path": (str(paths[index]) for index in indices)}),
            "label": (names[label] for label in block["labels"]),
            "predicted": (names[label] for label in block["predicted"]),
            "probability": block["confidence"],
            "label_probability": np.exp(-block["loss"]),
            "correct": (block["labels"] == block["predicted"]).astype(int),
        }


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


def _write_csv(path: Path, blocks: Iterable[dict[str, Any]]) -> None:
    """Write blocks of rows. Each block is a dict from the same column names to their values."""
    with atomic_write(path) as file:
        for number, columns in enumerate(blocks):
            if number == 0:
                file.write(csv_line(columns).encode())
            for row in zip(*columns.values(), strict=True):
                file.write(csv_line(row).encode(errors="backslashreplace"))
