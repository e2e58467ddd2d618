"""Where text comes from: files of running text, tables of records, and a plugin's datasets."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from toolkit.utils import UserError, file_io, tables

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".md")
BLOCK = 2**15
"""Running text is read this many characters at a time."""

_MAX_LINE = 2**26
_MAX_LIST_BYTES = 2**28
_UNDECODED = re.compile("[\udc80-\udcff\0]")

Record = tuple[int, Mapping[str, Any]]


class Source:
    """A source of text: either one continuous document, or records with named columns.

    Attributes:
        name: The name that messages use for the source.
        digest: A hash of the content.
        is_running: True for a continuous document ("running text"), which is read with `blocks`.
            Other sources are read with `records`.
    """

    name: str
    digest: str
    is_running = False

    def blocks(self) -> Iterator[str]:
        """Yield a running document in blocks, which may end in the middle of a word."""
        raise NotImplementedError

    def records(self, expected: Collection[str] = ()) -> Iterator[Record]:
        """Yield each record with its number, from 1. `expected` helps to find a table's header."""
        raise NotImplementedError

    def place(self, number: int) -> str:
        return f"{self.name}, line {number}"


class TextFile(Source):
    """A CSV, JSON or JSON-lines file, told by its suffix. Any other file is UTF-8 running text."""

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.suffix = path, str(path), path.suffix.lower()
        self.is_running = self.suffix not in (*TABLE_SUFFIXES, *JSON_SUFFIXES)

    @functools.cached_property
    def digest(self) -> str:  # type: ignore[override]
        with self._open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        return f"{content} {self.is_running} {self.suffix in TABLE_SUFFIXES}"

    def blocks(self) -> Iterator[str]:
        line = 1
        with self._open_text() as file:
            while block := file.read(BLOCK):
                yield self._checked(block, line)
                line += block.count("\n")

    def records(self, expected: Collection[str] = ()) -> Iterator[Record]:
        if self.suffix in TABLE_SUFFIXES:
            return self._rows(expected)
        return self._list() if self._is_list else self._objects()

    def place(self, number: int) -> str:
        return f"{self.name}, item {number}" if self._is_list else super().place(number)

    @functools.cached_property
    def _is_list(self) -> bool:
        if self.suffix != ".json":
            return False
        with self._open_text() as file:
            return file.read(BLOCK).lstrip().startswith("[")

    def _list(self) -> Iterator[Record]:
        try:
            items = json.loads(file_io.read_text(self.path, _MAX_LIST_BYTES))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name} is not valid JSON: {error}.") from None
        return _numbered(items, self)

    def _rows(self, expected: Collection[str]) -> Iterator[Record]:
        table = tables.read_table(self.path, expected)
        for name in expected:
            # `find` refuses two columns with the same name, which the dict below would hide.
            table.find(name)
        for line, record in table.rows():
            yield line, {name: record[name] for name in record if not name.startswith("Unnamed: ")}

    def _objects(self) -> Iterator[Record]:
        with self._open_text() as file:
            for line, text in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
                if len(text) == _MAX_LINE:
                    raise UserError(
                        f"{self.place(line)} is longer than the limit of {_MAX_LINE:,} characters. "
                        "Put so long a text in a .txt file."
                    )
                if text.strip():
                    yield line, self._parsed(self._checked(text, line), line)

    def _parsed(self, text: str, line: int) -> Mapping[str, Any]:
        try:
            record, problem = json.loads(text), "it is no object"
        except (ValueError, RecursionError) as error:
            record, problem = None, getattr(error, "msg", "it cannot be parsed")
        if not isinstance(record, dict):
            raise UserError(
                f"{self.place(line)} is not a line of JSON-lines ({problem}). Write one whole "
                'object on each line, such as {"text": "Hello"}.'
            )
        return record

    def _checked(self, text: str, first_line: int) -> str:
        if (not text.isascii() or "\0" in text) and (found := _UNDECODED.search(text)):
            line = first_line + text.count("\n", 0, found.start())
            raise UserError(f"{self.place(line)} is not UTF-8 text. Save the file as UTF-8.")
        return text

    def _open_text(self) -> contextlib.AbstractContextManager[IO[str]]:
        # Invalid UTF-8 is let through here, so that `_checked` can report its line.
        return self._open("r", encoding="utf-8-sig", errors="surrogateescape")

    def _open(self, mode: str, **options: Any) -> Any:
        try:
            return open(self.path, mode, **options)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}.") from None


@dataclasses.dataclass
class Document(Source):
    """Running text in memory."""

    name: str
    text: str
    is_running = True

    def __post_init__(self) -> None:
        self.digest = hashlib.sha256(self.text.encode()).hexdigest()

    def blocks(self) -> Iterator[str]:
        return blocks_of(self.text)


@dataclasses.dataclass
class Items(Source):
    """A collection of dicts or of texts, such as a list or a Hugging Face dataset."""

    name: str
    items: Iterable[Any]

    def __post_init__(self) -> None:
        hasher = hashlib.sha256()
        for _, record in self.records():
            hasher.update(ascii(record).encode())
        self.digest = hasher.hexdigest()

    def records(self, expected: Collection[str] = ()) -> Iterator[Record]:
        return _numbered(self.items, self)

    def place(self, number: int) -> str:
        return f"{self.name}, item {number}"


def _numbered(items: Iterable[Any], source: Source) -> Iterator[Record]:
    for number, item in enumerate(items, 1):
        if not isinstance(item, str | Mapping):
            kind = type(item).__name__
            raise UserError(f"{source.place(number)} is a {kind}. Give texts, or dicts of them.")
        yield number, {"text": item} if isinstance(item, str) else item


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def sources_of(given: Any, name: str) -> list[Source]:
    """Return the sources of a dataset, which is a path, a `Source`, or a collection of items."""
    if isinstance(given, Source):
        return [given]
    if isinstance(given, str | os.PathLike):
        return files_at(file_io.local_path(given))
    return [Items(name, list(given) if isinstance(given, Iterator) else given)]


def files_at(path: Path) -> list[Source]:
    """Return the file at `path`, or the text files below that folder, sorted by name."""
    if not path.exists():
        raise UserError(f"There is no file or folder {path}.")
    if not path.is_dir():
        return [TextFile(path)]
    suffixes = tuple(itertools.chain(TEXT_SUFFIXES, TABLE_SUFFIXES, JSON_SUFFIXES))
    files = [
        file
        for file in sorted(path.rglob("*"))
        if file.suffix.lower() in suffixes
        and file.is_file()
        and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not files:
        raise UserError(f"{path} has no file that ends in {', '.join(suffixes)}.")
    return [TextFile(file) for file in files]
