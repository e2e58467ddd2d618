"""CSV manifests: a row for each image, with its class, its numbers or its set of labels."""

import dataclasses
import hashlib
import logging
import math
import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.data.images.decoding import FILE_EXTENSIONS
from toolkit.utils import UserError
from toolkit.utils.tables import Table, column_key, read_table

from .base import ImageFiles, PathList
from .label_columns import LABEL_NAMES, READERS, Expected, TargetKind
from .locating import Locator

logger = logging.getLogger(__name__)

MANIFEST_EXTENSIONS = (".csv", ".tsv", ".txt")

# The names are in order of preference, spelt as `column_key` returns them.
_PATH_NAMES = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_ID_NAMES = ("imagename", "imageid", "imgid", "fileid", "fname", "id", "idcode", "name")
_GROUP_NAMES = ("group", "groupid")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The options for reading a CSV file of images. They are the `ARGS` of its `DATASETS` entry.

    Attributes:
        label: the column or columns to learn.
        path: the column with each image's path or id.
        images: the folder that those paths are relative to, if it is not the CSV file's own.
        group: a column of groups, such as patients. Rows with the same value stay on the same side
            of a split.
        separator: the text between the labels in one cell.
    """

    label: Sequence[str] = ()
    path: str = ""
    images: Path | None = None
    group: str = ""
    separator: str = ""


def read_manifest(
    file: str | os.PathLike[str],
    options: Manifest = Manifest(),
    kind: TargetKind = "class",
    expected: Expected = Expected(),  # noqa: B008
    *,
    key: str = "DATASETS",
    allow_missing: bool = False,
) -> ImageFiles:
    """Build a dataset of the images that a CSV file lists.

    Args:
        kind: whether each image has one `class`, `numbers`, or `sets` of labels.
        expected: what is known from the training data. It supplies what `options` leaves unset.
        key: the dataset's place in the config, for messages that name an argument.
        allow_missing: keep a row whose file does not exist, instead of raising a UserError.
    """
    names = [*_PATH_NAMES, *_ID_NAMES, *LABEL_NAMES, *options.label, *filter(None, [options.path])]
    table = read_table(file, names, is_data=lambda cells: bool(_image_columns(cells)))
    path = _path_column(table, options, key)
    group = table.index(options.group) if options.group else table.find(*_GROUP_NAMES)
    weight = table.find("weight")
    others = [index for index in range(len(table.columns)) if index != path]
    others = [index for index in others if not _is_bookkeeping(table.columns[index])] or others
    special = {group} if kind == "numbers" else {group, weight}
    candidates = [index for index in others if index not in special] or others
    targets = READERS[kind](table, candidates, options.label, options.separator, expected, key)
    group = None if group in targets.columns else group
    weight = None if weight in targets.columns else weight

    locate = Locator(table.path, options.images, expected.images, key)
    paths, weights, groups = PathList(), array("d"), array("q")
    for line, cells in table.rows():
        where = f"{table.path}, line {line}"
        paths.append(locate(where, _cell(where, cells[path], "path"), allow_missing))
        targets.add(where, line, cells)
        if weight is not None:
            weights.append(_parse_weight(where, cells[weight]))
        if group is not None:
            groups.append(_group_number(_cell(where, cells[group], "group")))
    if not paths:
        raise UserError(f"{table.path} lists no images. Add rows of path,label.")
    return targets.dataset(
        paths, np.array(weights) if weights else None, np.array(groups) if groups else None
    )


def _image_columns(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell.lower().endswith(FILE_EXTENSIONS)]


def _path_column(table: Table, options: Manifest, key: str) -> int:
    if options.path:
        return table.index(options.path)
    first = next(table.rows(), (0, []))[1]
    with_extension = _image_columns(first)
    choices = table.find(*_PATH_NAMES), *with_extension[:1], table.find(*_ID_NAMES)
    found = next((index for index in choices if index is not None), None)
    if found is not None and len(table.columns) > 1:
        return found
    raise UserError(
        f"{table.path} is not a manifest. It needs rows of path,label, or a header with a column "
        f"named `path` or `id`. If another column names the images, set {key}.ARGS.path to it."
    )


def _is_bookkeeping(name: str) -> bool:
    """Whether a column holds another name for the image, or the row numbers that pandas writes."""
    key = column_key(name)
    return not name or key.startswith("unnamed") or key in (*_PATH_NAMES, *_ID_NAMES[:-1], "index")


def _cell(where: str, text: str, what: str) -> str:
    if not text:
        raise UserError(f"{where}: the {what} is missing. Fill it in, or delete the row.")
    if "\n" in text or "\r" in text:
        raise UserError(f"{where}: the {what} spans several lines. Close its quotes.")
    return text


def _group_number(name: str) -> int:
    """A hash of a group's name. It is the same in every file, and takes less memory than text."""
    same = name.casefold().removesuffix(".0").encode()
    return int.from_bytes(hashlib.blake2b(same, digest_size=8).digest(), signed=True)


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
