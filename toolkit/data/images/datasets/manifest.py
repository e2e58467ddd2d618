"""Manifests: tables with a row for each image, with its class, its numbers or its labels."""

import hashlib
import math
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from toolkit.config import CfgNode, build_component, reads
from toolkit.data.index import MapDataset, PackedStrings
from toolkit.data.subsets import select
from toolkit.data.targets import GROUP_NAMES, LABEL_NAMES, TargetKind, read_targets, to_number
from toolkit.utils import Registry, UserError, logger
from toolkit.utils.tables import TABLE_SUFFIXES, Table, read_table

from ..decoding import ARRAY_EXTENSION, FILE_EXTENSIONS
from .base import ImageFiles
from .vectors import FilesWithVectors

# The names are in order of preference, spelt as `column_key` returns them.
_PATH_NAMES = ("path", "filepath", "imagepath", "file", "filename", "image", "img")
_ID_NAMES = ("imagename", "imageid", "imgid", "fileid", "fname", "id", "idcode")


@dataclass(frozen=True)
class Manifest:
    """The options for reading a table of images. They are the `ARGS` of its `DATASETS` entry.

    Attributes:
        label: the column or columns to learn.
        path: the column with each image's path or id.
        images: the folder that those paths are relative to, if it is not the table's own.
        group: a column of groups, such as patients. Rows with the same value stay on the same side
            of a split.
        classes: the names of the classes, which labels that are whole numbers then count from 0.
        separator: the text between the labels in one cell.
        uncertain: what -1 and missing values count as in columns of 0 and 1.
    """

    label: Sequence[str] = ()
    path: str = ""
    images: Path | None = None
    group: str = ""
    classes: Sequence[str] = ()
    separator: str = ""
    uncertain: Literal[0, 1] | None = None


# This registry exists only to check a CSV file's ARGS, so it is hidden from lists of registries.
_OPTIONS = Registry("CSV options", fallback=lambda name: Manifest)
Registry.instances.remove(_OPTIONS)


def is_manifest(name: str) -> bool:
    return name.lower().endswith((*TABLE_SUFFIXES, ".txt"))


def read_manifest(
    cfg: CfgNode,
    file: Path,
    entry: Mapping[str, object],
    key: str,
    kind: TargetKind,
    names: Sequence[str],
) -> MapDataset:
    """Build a dataset of the images that a table lists. The arguments are `build_dataset`'s.

    A validation or test file most likely has the training file's layout, so that file's options
    supply what `entry` leaves unset.
    """
    split = key.partition(".")[2]
    training = Manifest()
    listed = reads.peek(cfg.DATASETS, split) if split in cfg.DATASETS else ()
    if entry in listed:
        key += f".{listed.index(entry)}"
    files = [each for each in reads.peek(cfg.DATASETS, "TRAIN") if is_manifest(each.NAME)]
    if files and split != "TRAIN":
        training = build_component(_OPTIONS, files[0], "DATASETS.TRAIN.0")
    options = build_component(_OPTIONS, entry, key)
    allow_missing = cfg.DATASETS.SKIP_UNREADABLE
    expected = [*_PATH_NAMES, *_ID_NAMES, *LABEL_NAMES, "name", *options.label]
    table = read_table(file, expected, file_suffixes=FILE_EXTENSIONS)
    path = _path_column(table, options.path or table.find(training.path), key)
    # A column that is named as the group is no target, but one that only has a usual name may be.
    group = table.find(training.group)
    if options.group:
        (group,) = table.pick([options.group], (), f"{key}.ARGS.group")
    paths = PackedStrings(_locate(table, path, options.images, training.images, key, allow_missing))
    # A file may give an image's labels on several rows, of which only the first is then kept.
    hashes = np.fromiter(map(hash, paths), np.int64, len(paths))
    targets = read_targets(
        table,
        kind,
        f"{key}.ARGS.label",
        label=options.label or (training.label if all(map(table.find, training.label)) else ()),
        ignore=[path, group] if group else [path],
        names=names,
        classes=options.classes or training.classes,
        separator=options.separator or training.separator,
        uncertain=training.uncertain if options.uncertain is None else options.uncertain,
        samples=hashes.tolist() if kind == "sets" else (),
    )
    weight = table.find("weight")
    group = group or table.find(*GROUP_NAMES)
    weights = groups = None
    if weight and weight not in targets.columns:
        weights = np.array([_weight(*cell) for cell in _cells(table, weight)])
    if group and group not in targets.columns:
        groups = np.array([_group_number(text) for _, text in _cells(table, group)])
    dataset = ImageFiles(paths, targets.labels, targets.names, weights, groups)
    if targets.vectors is not None:
        dataset = FilesWithVectors(dataset, targets.vectors)
    if kind == "sets":
        return select(dataset, np.sort(np.unique(hashes, return_index=True)[1]))
    return dataset


def _path_column(table: Table, asked: str | None, key: str) -> str:
    if asked:
        return table.pick([asked], (), f"{key}.ARGS.path")[0]
    _, first = next(table.rows(), (0, {}))
    if not first:
        raise UserError(f"{table.name} lists no images. Add rows of path,label.")
    with_extension = (c for c in first if str(first[c]).lower().endswith(FILE_EXTENSIONS))
    found = table.find(*_PATH_NAMES) or next(with_extension, None) or table.find(*_ID_NAMES, "name")
    if found is None or len(table.columns) < 2:
        raise UserError(
            f"{table.name} is not a manifest. It needs rows of path,label, or a header with a "
            f"column named `path` or `id`. If another of its columns ({', '.join(table.columns)}) "
            f"names the images, set {key}.ARGS.path to it."
        )
    return found


def _cells(table: Table, column: str) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each cell of a column that must be filled in."""
    for number, record in table.rows([column]):
        where = table.place(number)
        text = table.text(number, record, column)
        if not text:
            raise UserError(f"{where}: the {column} is missing. Fill it in, or delete the row.")
        if "\n" in text:
            raise UserError(f"{where}: the {column} spans several lines. Close its quotes.")
        yield where, text


def _group_number(name: str) -> int:
    """Hash a group's name. The number is the same in every file, and is smaller than the text."""
    same = name.casefold().removesuffix(".0").encode()
    return int.from_bytes(hashlib.blake2b(same, digest_size=8).digest(), signed=True)


def _weight(where: str, text: str) -> float:
    if not 0 <= to_number(text) < math.inf:
        raise UserError(
            f"{where}: the weight {text!r} must be a number like 0.5, and at least 0. "
            "If the column is not for sampling, rename it."
        )
    return float(text)


def _locate(
    table: Table, column: str, images: Path | None, also: Path | None, key: str, allow_missing: bool
) -> Iterator[str]:
    """Yield the image file that each cell of a table's path column means.

    A cell may be a path, or an id without an extension. It may use another operating system's path
    separators or encoding of accents.

    Relative paths start at `images` if that is given, and otherwise at the table's folder. If the
    first image is not in the table's folder, the usual image folders beside the table and the
    folder `also` are searched, and the one that has the image is used for all rows.
    """
    if images and not images.is_dir():
        raise UserError(f"{key}.ARGS.images: there is no folder {images}.")
    beside = Path(table.name).parent
    stem = Path(table.name).stem
    bare = stem.lower().replace("labels", "").strip("_- ")
    names = stem, bare, f"{bare}_images", f"images/{bare}", "images", also or ""
    usual = {os.path.abspath(beside / name) for name in names}
    folder = str(images or beside)
    is_settled = bool(images)
    extensions_in = lru_cache(1024)(_extensions_in)

    def matches(folder: str, written: str) -> list[str]:
        for path in _spellings(folder, written):
            if os.path.isfile(path):
                return [path]
            tried = [path + extension for extension in extensions_in(os.path.dirname(path))]
            found = list(filter(os.path.isfile, tried))
            if found:  # An array that is named after a picture is not the image.
                return [each for each in found if not each.endswith(ARRAY_EXTENSION)] or found
        return []

    for where, written in _cells(table, column):
        if not (is_settled or matches(folder, written)):
            hits = [each for each in sorted(usual) if matches(each, written)]
            if len(hits) > 1:
                raise UserError(
                    f"{where}: {written!r} is in {' and in '.join(hits)}. "
                    f"Set {key}.ARGS.images to the folder that is meant."
                )
            if hits:
                folder = hits[0]
                logger.info("%s: the images are taken from %s.", key, folder)
        found = matches(folder, written)
        if len(found) > 1:
            raise UserError(
                f"{where}: {written!r} could mean {found[0]} or {found[1]}. Add the extension."
            )
        is_settled |= bool(found)
        path = found[0] if found else next(_spellings(folder, written))
        if not (found or allow_missing):
            raise UserError(
                f"{where}: there is no file {path}, with or without an image extension. If the "
                f"images are in another folder, set {key}.ARGS.images to it. Otherwise correct the "
                "row, or set DATASETS.SKIP_UNREADABLE true."
            )
        yield path


def _spellings(folder: str, written: str) -> Iterator[str]:
    slashed = written.replace("\\", "/")
    accents = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    for text in dict.fromkeys([written, slashed, *accents]):
        # Going through UTF-8 bytes makes a name with accents work in any locale.
        yield os.path.join(folder, os.path.expanduser(os.fsdecode(text.encode())))


def _extensions_in(folder: str) -> list[str]:
    """List the image extensions that occur in `folder`, as they are spelt there."""
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        suffixes = {os.path.splitext(entry.name)[1] for entry in entries}
        return sorted(suffix for suffix in suffixes if suffix.lower() in FILE_EXTENSIONS)
    return []
