"""Where text comes from: files of running text, tables of records, and a plugin's datasets."""

import hashlib
import io
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.data import LABEL_NAMES, find_files, index_of
from toolkit.utils import UserError, digest, file_digest, file_io
from toolkit.utils.tables import TABLE_SUFFIXES, Table, read_table

from .columns import USUAL_NAMES

SUFFIXES = (".txt", ".md", *TABLE_SUFFIXES)
BLOCK = 2**15
"""Running text is read at most this many characters at a time."""


@dataclass
class Source:
    """Either a table of records, or one continuous document, which is called running text.

    Attributes:
        name: The file's path, or else the name that messages use for the source.
        digest: A hash of the content.
        table: The records, or None for running text.
        text: The running text, if it is not in a file.
    """

    name: str
    digest: str
    table: Table | None = None
    text: str = ""

    def blocks(self) -> Iterator[str]:
        """Yield the running text in blocks, which may end in the middle of a word."""
        with io.StringIO(self.text) if self.text else file_io.open_text(self.name) as file:
            while block := file.read(BLOCK):
                yield block

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield all the text in pieces, each with the number of its line or its record."""
        if self.table:
            for number, record in self.table.rows():
                # Columns are joined by line breaks, even if no cell has any.
                yield number, "".join(f"{value}\n" for value in record.values())
            return
        number = 1
        for block in self.blocks():
            for line in io.StringIO(block):
                yield number, line
                number += line.endswith("\n")

    def place(self, number: int) -> str:
        return self.table.place(number) if self.table else f"{self.name}, line {number}"

    def table_of(self, wanted: str) -> Table:
        """Return the table, which is to hold what is `wanted`. Refuse running text."""
        if self.table is None:
            raise UserError(
                f"{self.name} is read as running text, which has no {wanted}. Give a .csv, .tsv or "
                f".jsonl file whose columns hold the texts and their {wanted}."
            )
        return self.table


def sources_of(given: Any, name: str) -> list[Source]:
    """Return the sources of a dataset: a file, a folder, a `Source`, or a collection of items."""
    if isinstance(given, Source):
        return [given]
    if not isinstance(given, str | os.PathLike):
        table = read_table(given, name=name)
        hasher = hashlib.sha256()
        for _, record in table.rows():
            hasher.update(ascii(record).encode())
        return [Source(name, hasher.hexdigest(), table)]
    path = file_io.local_path(given)
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    files = find_files(path, SUFFIXES) if path.is_dir() else [str(path)]
    if not files:
        raise UserError(f"{path} has no file that ends in {', '.join(SUFFIXES)}.")
    return [_file(file) for file in sorted(files, key=Path)]


def has_sequence(sources: list[Source]) -> bool:
    """Whether one of the sources is a registered dataset with `is_sequence`."""
    return any(each.table and index_of(each.table.source).fact("is_sequence") for each in sources)


def groups_of(sources: list[Source], labels: Collection[str] = ()) -> np.ndarray | None:
    """Return a digest of the group of each record of some tables, or None if none has groups.

    They come from a registered dataset's `groups`, or from a column `group` that is not among the
    columns of `labels`. A record without a group is a group of its own.
    """
    tables = [source.table_of("groups") for source in sources]
    found = [_groups(table, labels) for table in tables]
    if not any(found):
        return None
    names = []
    for source, table, own in zip(sources, tables, found, strict=True):
        for row, name in enumerate(own or ("" for _ in table.rows())):
            names.append(digest(name or (source.digest, row)))
    return np.array(names, "S")


def _groups(table: Table, labels: Collection[str]) -> list[str]:
    groups = index_of(table.source).groups
    if groups is not None:
        return list(map(str, groups))
    column = table.find("group", "group_id")
    if column is None or column in labels:
        return []
    return [table.text(number, record, column) for number, record in table.rows([column])]


def _file(path: str) -> Source:
    """A table if the suffix says so. Any other file is running text."""
    name = path.lower()
    is_table = name.endswith(TABLE_SUFFIXES)
    table = read_table(path, [*USUAL_NAMES, *LABEL_NAMES]) if is_table else None
    # The suffix is part of the digest, because it decides how the same bytes are read.
    return Source(path, f"{file_digest(path)} {not table} {name.endswith(('.csv', '.tsv'))}", table)
