"""The token cache. Each file is written once, and named by a digest of all its inputs."""

import array
import collections
import json
import logging
import mmap
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from toolkit.utils import CAVEAT, UserError, digest, file_io

from .sources import Source
from .tokenizer import Tokenizer, UnknownCharacterError

logger = logging.getLogger(__name__)

_VERSION = 2  # Increase this whenever the same inputs would produce different tokens.
_BATCH_CHARACTERS = 2**19
_READS_BETWEEN_RELEASES = 64
_MANY_UNKNOWN = 0.05

Encoded = TypeVar("Encoded")


class Entry(NamedTuple):
    """Texts waiting to be tokenized, with the index of their source and their line in it."""

    source: int
    line: int
    texts: Sequence[Any]
    extra: Any = None


class TokenWriter:
    """Tokenizes texts and writes the tokens to a cache file.

    Attributes:
        facts: JSON-compatible data that is stored with the tokens.
        counts: The number of tokens written, and of times that each event was passed to `note`.
    """

    def __init__(self, file: IO[bytes], sources: Sequence[Source], tokenizer: Tokenizer) -> None:
        self.sources, self.tokenizer, self._file = sources, tokenizer, file
        self.facts: dict[str, Any] = {"first": {}}
        self.counts: collections.Counter[str] = collections.Counter()
        self.ends, self.records = array.array("q"), array.array("q")
        self._dtype, self._unknown = _dtype_for(tokenizer), tokenizer.special_id("unk_token")
        if self._unknown == tokenizer.end:  # GPT-2 uses one token for both "unknown" and "end".
            self._unknown = None

    def encode(
        self, entries: Iterable[Entry], encode: Callable[[list[Any]], list[Encoded]]
    ) -> Iterator[tuple[Entry, list[Encoded]]]:
        """Yield each entry with the results of `encode` for its texts, which it gets in batches."""
        batch, size = [], 0
        for entry in entries:
            batch.append(entry)
            size += sum(map(len, entry.texts)) + 64
            if size > _BATCH_CHARACTERS:
                yield from self._encode(batch, encode)
                batch, size = [], 0
        yield from self._encode(batch, encode)

    def _encode(
        self, batch: list[Entry], encode: Callable[[list[Any]], list[Encoded]]
    ) -> Iterator[tuple[Entry, list[Encoded]]]:
        try:
            results = iter(encode([text for each in batch for text in each.texts]))
        except UnknownCharacterError as error:
            entry = next(each for each in batch if error.character in "".join(each.texts))
            source, line = self.sources[entry.source], entry.line
            if source.table is None:
                line += entry.texts[-1].split(error.character)[0].count("\n")
            raise UnknownCharacterError(error.character, source.place(line)) from None
        return ((entry, [next(results) for _ in entry.texts]) for entry in batch)

    def write(self, tokens: Any) -> None:
        stored = np.asarray(tokens).astype(self._dtype)
        self._file.write(stored.tobytes())
        self.counts["tokens"] += len(stored)
        if self._unknown is not None:
            self.counts["unknown"] += int((stored == self._unknown).sum())

    def write_row(self, tokens: np.ndarray, flags: np.ndarray, record: int = 0) -> None:
        """Write a row's tokens, a small number for each, and the number of the row's record."""
        self.write(tokens)
        self._file.write(np.asarray(flags).astype(self._dtype).tobytes())
        self.ends.append(self.counts["tokens"])
        self.records.append(record)

    def note(self, event: str, entry: Entry) -> None:
        """Count an event, and remember where it first happened."""
        self.counts[event] += 1
        self.facts["first"].setdefault(event, [entry.source, entry.line])


class Tokens:
    """The tokens of some sources, memory-mapped from the cache and written there if missing.

    Args:
        settings: Everything that the tokens depend on besides the sources and the tokenizer.
        fill: Writes the tokens. It is called only if the cache does not have them.

    Attributes:
        fingerprint: A digest of the sources' content.
        lengths: The number of tokens in each row. Running text has no rows.
        records: The number of each row's record.
        facts: The `facts` that `fill` left in the `TokenWriter`.
        counts: The `counts` that `fill` left in the `TokenWriter`.
    """

    def __init__(
        self,
        folder: Path,
        sources: Sequence[Source],
        tokenizer: Tokenizer,
        settings: Any,
        fill: Callable[[TokenWriter], None],
    ) -> None:
        self.fingerprint = digest([source.digest for source in sources])
        key = digest(_VERSION, self.fingerprint, tokenizer.digest, settings)
        self.path, self._dtype = folder / f"{key}.tokens", _dtype_for(tokenizer)
        self.name = sources[0].name + (f" and {len(sources) - 1} more" if sources[1:] else "")
        if self._load():
            logger.info("The tokens of %s come from the cache, %s.", self.name, self.path)
        else:
            logger.info("Tokenizing %s into %s.", self.name, self.path)
            self._write(sources, tokenizer, fill)
            self._load()
        if not self.counts["tokens"]:
            raise UserError(f"{self.name} holds no text.")
        self._places = {
            event: sources[source].place(line)
            for event, (source, line) in self.facts["first"].items()
        }
        self._map: mmap.mmap | None = None
        self._reads = 0

    def _load(self) -> bool:
        try:
            with np.load(self.path.with_suffix(".npz")) as index:
                self._ends, self.records = index["ends"], index["records"]
                self.facts, counts = json.loads(index["json"].tobytes())
            self.counts = collections.Counter(counts)
            self.lengths = np.diff(self._ends, prepend=0)
            stored = self.counts["tokens"] + self.lengths.sum()
            return bool(self.path.stat().st_size == stored * self._dtype.itemsize)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return False

    def _write(
        self, sources: Sequence[Source], tokenizer: Tokenizer, fill: Callable[[TokenWriter], None]
    ) -> None:
        with file_io.atomic_write(self.path) as file:
            fill(writer := TokenWriter(file, sources, tokenizer))
        described = np.frombuffer(json.dumps([writer.facts, writer.counts]).encode(), np.uint8)
        with file_io.atomic_write(self.path.with_suffix(".npz")) as file:
            ends, records = np.array(writer.ends), np.array(writer.records)
            np.savez(file, ends=ends, records=records, json=described)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_map": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of the tokens from `start` up to `stop`, as int64."""
        if self._map is None:
            with self.path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            # Mapped pages count towards this process's memory until they are released.
            self._map.madvise(mmap.MADV_DONTNEED)
        width = self._dtype.itemsize
        return np.frombuffer(self._map[start * width : stop * width], self._dtype).astype(np.int64)

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens of a row, and their flags."""
        length, end = self.lengths[index], self._ends[index]
        stored = self.read(2 * (end - length), 2 * end)
        return stored[:length], stored[length:]

    def report(self, max_length: int, fate_of_empty: str) -> None:
        """Log the counts of texts and tokens, and warn of truncated, empty or unknown text."""
        counts = self.counts
        sizes = f"{counts['texts']:,} text(s), {counts['tokens']:,} tokens"
        logger.info("%s: %s, %d truncated.", self.name, sizes, counts["truncated"])
        for event, what, remark in (
            ("truncated", f"were truncated to {max_length} tokens", "See TEXT.MAX_LENGTH."),
            ("empty", "are empty", fate_of_empty),
        ):
            if counts[event]:
                text = "%d of %d texts %s, the first at %s. %s"
                where = self._places[event]
                logger.warning(
                    text, counts[event], counts["texts"], what, where, remark, extra=CAVEAT
                )
        if (share := counts["unknown"] / counts["tokens"]) > _MANY_UNKNOWN:
            text = (
                "The tokenizer does not know %.0f%% of the tokens of %s. Is it for that language?"
            )
            logger.warning(text, 100 * share, self.name, extra=CAVEAT)


def _dtype_for(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(tokenizer.size - 1)
