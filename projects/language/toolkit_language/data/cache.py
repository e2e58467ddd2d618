"""The token cache. Each file is written once, and named by a digest of all its inputs."""

import array
import json
import mmap
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from toolkit.utils import UserError, digest, file_io, log_caveat, logger

from .encoding import Encoding, cache_dir
from .sources import Source
from .tokenizer import UnknownCharacterError

_VERSION = 3  # Increase this whenever the same inputs would produce another file.
_ENTRIES_AT_ONCE = 32
_READS_BETWEEN_RELEASES = 64
_MANY_UNKNOWN = 0.05

Encoded = TypeVar("Encoded")


class Entry(NamedTuple):
    """The texts of one record, or one piece of running text, with the place that they are from."""

    source: Source
    line: int
    texts: Sequence[Any]


Tokenized = tuple[Entry, list[np.ndarray], dict[str, bool]]
"""An entry, its rows, and the events to count for it, such as whether it was `truncated`.

A row holds tokens (1, L), or tokens and a small number for each (2, L).
"""


def in_batches(
    encode: Callable[[list[Any]], list[Encoded]], entries: Iterator[Entry]
) -> Iterator[tuple[Entry, list[Encoded]]]:
    """Yield each entry with the results for its texts. A tokenizer encodes a batch in parallel."""
    while batch := list(islice(entries, _ENTRIES_AT_ONCE)):
        results = iter(encode([text for entry in batch for text in entry.texts]))
        for entry in batch:
            yield entry, [next(results) for _ in entry.texts]


class Tokens:
    """The tokens of some sources, memory-mapped from the cache and written there if missing.

    The log gets the counts of texts and tokens, and warns of truncated, empty or unknown text.

    Args:
        settings: Everything that the tokens depend on besides the sources and the tokenizer.
        tokenized: What to write. It is iterated over only if the cache does not have it.
        fate_of_empty: What the warning says of empty texts.

    Attributes:
        fingerprint: A digest of the sources' content.
        lengths: The number of tokens in each row of two.
        offsets: Where each row starts among the values, and where the last one ends.
        entries: The number of each row's entry.
        counts: The number of tokens, and of times that each event happened.
    """

    _map: mmap.mmap | None = None
    _reads = 0

    def __init__(
        self,
        sources: list[Source],
        encoding: Encoding,
        settings: object,
        tokenized: Iterable[Tokenized],
        fate_of_empty: str,
    ) -> None:
        tokenizer = encoding.tokenizer
        self.fingerprint = digest([source.digest for source in sources])
        key = digest(_VERSION, self.fingerprint, tokenizer.digest, settings)
        self.path = cache_dir(encoding.cfg) / f"{key}.tokens"
        self._dtype = np.min_scalar_type(tokenizer.size - 1)
        name = sources[0].name + (f" and {len(sources) - 1} more" if sources[1:] else "")
        if self._load():
            logger.info(f"The tokens of {name} come from the cache, {self.path}.")
        else:
            logger.info(f"Tokenizing {name} into {self.path}.")
            try:
                self._write(sources, tokenized, tokenizer.unknown)
            except UnknownCharacterError as error:
                wanted = error.character
                places = (s.place(n) for s in sources for n, text in s.lines() if wanted in text)
                raise UnknownCharacterError(wanted, next(places, name)) from None
            self._load()

        counts = self.counts
        if not counts["tokens"]:
            raise UserError(f"{name} holds no text.")
        logger.info(
            f"{name}: {counts['texts']:,} text(s), {counts['tokens']:,} tokens, "
            f"{counts['truncated']} truncated."
        )
        for event, what, remark in (
            (
                "truncated",
                f"were truncated to {encoding.max_length} tokens",
                "See TEXT.MAX_LENGTH.",
            ),
            ("empty", "are empty", fate_of_empty),
        ):
            if counts[event]:
                source, line = self._firsts[event]
                log_caveat(
                    f"{counts[event]} of {counts['texts']} texts {what}, the first at "
                    f"{sources[source].place(line)}. {remark}"
                )
        share = counts["unknown"] / counts["tokens"]
        if share > _MANY_UNKNOWN:
            log_caveat(
                f"The tokenizer does not know {share:.0%} of the tokens of {name}. Is it for that "
                "language?"
            )

    def _load(self) -> bool:
        try:
            with np.load(self.path.with_suffix(".npz")) as index:
                self.offsets, self.entries = index["offsets"], index["entries"]
                counts, self._firsts = json.loads(index["notes"].item())
            self.counts, self.lengths = Counter(counts), np.diff(self.offsets) // 2
            return self.path.stat().st_size == self.offsets[-1] * self._dtype.itemsize
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return False

    def _write(self, sources: list[Source], tokenized: Iterable[Tokenized], unknown: int) -> None:
        counts: Counter[str] = Counter()
        offsets = array.array("q", [0])
        entries = array.array("q")
        firsts = {}
        with file_io.atomic_write(self.path) as file:
            for number, (entry, rows, events) in enumerate(tokenized):
                for row in rows:
                    file.write(row.astype(self._dtype).tobytes())
                    offsets.append(offsets[-1] + row.size)
                    entries.append(number)
                    counts.update(tokens=len(row[0]), unknown=int((row[0] == unknown).sum()))
                for event in filter(events.get, events):
                    counts[event] += 1
                    if event not in firsts:
                        firsts[event] = sources.index(entry.source), entry.line
        with file_io.atomic_write(self.path.with_suffix(".npz")) as file:
            np.savez(file, offsets=offsets, entries=entries, notes=json.dumps([counts, firsts]))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_map": None}

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of the values from `start` up to `stop`, as int64."""
        if self._map is None:
            with self.path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._reads += 1
        if self._reads % _READS_BETWEEN_RELEASES == 0:
            # Mapped pages count towards this process's memory until they are released.
            self._map.madvise(mmap.MADV_DONTNEED)
        return np.frombuffer(self._map, self._dtype)[start:stop].astype(np.int64)

    def row(self, index: int) -> np.ndarray:
        """Return a row of tokens and the number of each, (2, L)."""
        return self.read(self.offsets[index], self.offsets[index + 1]).reshape(2, -1)
