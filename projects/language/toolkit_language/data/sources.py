"""Where text comes from: files of running text, tables of records, and a plugin's datasets."""

import dataclasses
import functools
import hashlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

from toolkit.data import LABEL_NAMES, find_files
from toolkit.utils import UserError, file_digest, file_io
from toolkit.utils.tables import TABLE_SUFFIXES, Table, read_table

from .columns import USUAL_NAMES

SUFFIXES = (".txt", ".md", *TABLE_SUFFIXES)
BLOCK = 2**15
"""Running text is read this many characters at a time."""


@dataclasses.dataclass
class Source:
    """Either a table of records, or one continuous document, which is called running text.

    Attributes:
        name: The name that messages use for the source.
        digest: A hash of the content.
        table: The records, or None for running text.
        open: Opens the running text.
    """

    name: str
    digest: str
    table: Table | None = None
    open: Callable[[], AbstractContextManager[IO[str]]] = io.StringIO

    def blocks(self) -> Iterator[str]:
        """Yield the running text in blocks, which may end in the middle of a word."""
        with self.open() as file:
            while block := file.read(BLOCK):
                yield block

    def place(self, number: int) -> str:
        return self.table.place(number) if self.table else f"{self.name}, line {number}"


def document(name: str, text: str) -> Source:
    """Return running text that is in memory."""
    content = hashlib.sha256(text.encode()).hexdigest()
    return Source(name, content, open=functools.partial(io.StringIO, text))


def sources_of(given: Any, name: str) -> list[Source]:
    """Return the sources of a dataset: a file, a folder, a `Source`, or a collection of items."""
    if isinstance(given, Source):
        return [given]
    if not isinstance(given, str | os.PathLike):
        table, hasher = read_table(given, name=name), hashlib.sha256()
        for _, record in table.rows():
            hasher.update(ascii(record).encode())
        return [Source(name, hasher.hexdigest(), table)]
    path = file_io.local_path(given)
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [_file(str(path))]
    files = sorted(find_files(path, SUFFIXES), key=lambda file: file.split(os.sep))
    if not files:
        raise UserError(f"{path} has no file that ends in {', '.join(SUFFIXES)}.")
    return list(map(_file, files))


def _file(path: str) -> Source:
    """A table if the suffix says so. Any other file is running text."""
    suffix = os.path.splitext(path)[1].lower()
    is_table = suffix in TABLE_SUFFIXES
    table = read_table(path, [*USUAL_NAMES, *LABEL_NAMES]) if is_table else None
    # The suffix is part of the digest, because it decides how the same bytes are read.
    content = f"{file_digest(path)} {not is_table} {suffix in ('.csv', '.tsv')}"
    return Source(path, content, table, functools.partial(file_io.open_text, path))
