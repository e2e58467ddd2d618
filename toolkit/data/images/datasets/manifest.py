"""CSV manifests: a row of `path,label` for each image, and optionally a sampling `weight`."""

import csv
import io
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.data.images.decoding import IMAGE_EXTENSIONS
from toolkit.utils import UserError, file_io

from .base import ImageFiles, PathList
from .folder import class_name

MAX_MANIFEST_BYTES = 512 * 2**20
MANIFEST_EXTENSIONS = (".csv", ".tsv", ".txt")

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
# Best name first, as `_header_key` spells them.
_PATH_NAMES = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_LABEL_NAMES = ("label", "class", "classname", "category", "target")


@dataclass(frozen=True)
class _Layout:
    """How a manifest is written. Columns count from 0; data follows line `header_line`."""

    delimiter: str
    header_line: int
    width: int
    path: int
    label: int
    weight: int | None = None


def read_manifest(manifest: str | os.PathLike[str], allow_missing: bool = False) -> ImageFiles:
    """Index the images that a CSV file lists. Relative paths start at the file's folder."""
    name = os.path.abspath(manifest)
    text = file_io.read_text(name, MAX_MANIFEST_BYTES)
    try:
        return _read_rows(name, text, _find_layout(name, text), allow_missing)
    except csv.Error as error:
        raise UserError(f"{name} is not valid CSV: {error}. Check its quotes.") from None


def _read_rows(name: str, text: str, layout: _Layout, allow_missing: bool) -> ImageFiles:
    paths, labels, weights = PathList(), [], []
    spellings: dict[str, tuple[str, int]] = {}
    for line, cells in _rows(text, layout.delimiter, strict=True):
        if line <= layout.header_line:
            continue
        where = f"{name}, line {line}"
        cells = _checked_cells(where, cells, layout)
        path = _locate(os.path.dirname(name), cells[layout.path])
        if not allow_missing and not os.path.isfile(path):
            raise UserError(
                f"{where}: there is no file {path}. Relative paths start at the manifest's folder. "
                "Correct the row, or set DATASETS.SKIP_UNREADABLE true."
            )
        label = _parse_label(where, cells[layout.label])
        likeness = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        first, first_line = spellings.setdefault(likeness, (label, line))
        if first != label:
            raise UserError(
                f"{where}: the label {label!r} is nearly the same as {first!r} on line "
                f"{first_line}. Spell one class one way, and two classes differently."
            )
        paths.append(path)
        labels.append(first)
        if layout.weight is not None:
            weights.append(_parse_weight(where, cells[layout.weight]))
    if not labels:
        raise UserError(f"{name} lists no images. Add rows of path,label.")
    classes = {label: index for index, label in enumerate(sorted(set(labels)))}
    return ImageFiles(paths, [classes[label] for label in labels], list(classes), weights or None)


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that is not blank."""
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def _find_layout(name: str, text: str) -> _Layout:
    """Go by the header if its names are known, else by a row of just an image and a label."""
    start = text[: 2**16]
    tops = {
        mark: list(itertools.islice(_rows(start, mark), _MAX_TITLE_ROWS)) for mark in _DELIMITERS
    }
    for delimiter, rows in tops.items():
        for line, cells in itertools.takewhile(lambda row: not _image_columns(row[1]), rows):
            if layout := _layout_from_header(name, delimiter, line, cells):
                return layout
    for delimiter, rows in tops.items():
        for line, cells in rows:
            images, filled = _image_columns(cells), [i for i, cell in enumerate(cells) if cell]
            if len(images) == 1 and len(filled) == 2:
                filled.remove(images[0])
                return _Layout(delimiter, line - 1, max(*images, *filled) + 1, images[0], filled[0])
            if any(suffix in cell.lower() for cell in cells for suffix in IMAGE_EXTENSIONS):
                break  # a row of data must not be passed over as a title
    raise UserError(
        f"{name} is not a manifest. It needs rows of path,label; with other columns too, "
        "it needs a header that names `path` and `label`."
    )


def _layout_from_header(name: str, delimiter: str, line: int, cells: list[str]) -> _Layout | None:
    keys = [_header_key(cell) for cell in cells]
    found = [
        next((key for key in names if key in keys), None)
        for names in (_PATH_NAMES, _LABEL_NAMES, ("weight",))
    ]
    path, label, weight = (None if key is None else keys.index(key) for key in found)
    if path is None or label is None:
        return None
    for key in found:
        if key is not None and keys.count(key) > 1:
            raise UserError(f"{name}, line {line}: two columns are named {key}. Rename one.")
    width = max(index for index, cell in enumerate(cells) if cell) + 1
    return _Layout(delimiter, line, width, path, label, weight)


def _header_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _image_columns(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell.lower().endswith(IMAGE_EXTENSIONS)]


def _checked_cells(where: str, cells: list[str], layout: _Layout) -> list[str]:
    if any(cells[layout.width :]):
        raise UserError(
            f"{where}: more than {layout.width} columns. "
            f"Put a value that contains {layout.delimiter!r} in double quotes."
        )
    cells = cells + [""] * (layout.width - len(cells))
    for column, what in (layout.path, "path"), (layout.label, "label"):
        if not cells[column]:
            raise UserError(f"{where}: the {what} is missing. Fill it in, or delete the row.")
        if "\n" in cells[column] or "\r" in cells[column]:
            raise UserError(f"{where}: the {what} spans several lines. Close its quotes.")
    return cells


def _locate(folder: str, written: str) -> str:
    """The file that a cell means, even if another system's separators or accents were used."""
    slashed = written.replace("\\", "/")
    spellings = written, slashed, class_name(slashed), unicodedata.normalize("NFD", slashed)
    names = (os.fsdecode(text.encode()) for text in dict.fromkeys(spellings))  # in any locale
    paths = [os.path.join(folder, os.path.expanduser(name)) for name in names]
    return paths[0] if len(paths) == 1 else next(filter(os.path.isfile, paths), paths[0])


def _parse_label(where: str, text: str) -> str:
    if re.search(r"[\x00-\x1f]", text):
        raise UserError(f"{where}: the label {text!r} has a control character. Remove it.")
    return class_name(re.sub(r"^(\d+)\.0+$", r"\1", text))  # pandas writes the class 3 as 3.0


def _parse_weight(where: str, text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise UserError(
            f"{where}: the weight {text!r} must be a number like 0.5, and at least 0. "
            "If the column is not for sampling, rename it."
        )
    return weight
