"""A temporary file for per-sample results, so that they do not accumulate in memory.

Even small results must not be kept in memory batch by batch. The allocator would put each one into
the gap that its batch's freed logits left in the heap. The next batch's logits would no longer fit
into that gap, so memory use would grow with every batch.
"""

import contextlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from toolkit.utils import comm
from toolkit.utils.errors import RunError

PIECE_BYTES = 1 << 20


class Head(NamedTuple):
    """A spool's length in bytes, and its first `PIECE_BYTES`, which is usually all of it."""

    size: int
    piece: bytes


class Spool:
    """A sequence of bytes or objects that each rank appends to, and that is read back in order."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
        weakref.finalize(self, _close_quietly, self._file)
        self._size = 0
        self._unpicklable: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle as an empty spool, so that an evaluator that holds one can be copied."""
        return Spool, ()

    def write(self, data: bytes) -> None:
        try:
            self._file.seek(0, os.SEEK_END)
            self._size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the evaluation's results in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room."
            ) from error

    def pieces(self, size: int) -> Iterator[bytes]:
        for start in range(0, self._size, size):
            yield self._read(start, size)

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)

    def append(self, value: tuple[Any, ...]) -> None:
        try:
            data = pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            if comm.get_world_size() > 1:
                raise
            data = pickle.dumps(len(self._unpicklable))
            self._unpicklable.append(value)
        self.write(data)

    def values(self) -> Iterator[tuple[Any, ...]]:
        """Yield the values that were passed to `append`, in order."""
        self._file.seek(0)
        while self._file.tell() < self._size:
            value = pickle.load(self._file)
            yield self._unpicklable[value] if isinstance(value, int) else value

    def head(self) -> Head:
        return Head(self._size, self._read(0, PIECE_BYTES))

    def joined(self, heads: Sequence[Head]) -> "Spool":
        """Join all ranks' spools in order on rank 0. Every rank must call this.

        Args:
            heads: each rank's `head()`.

        Returns:
            The joined spool on rank 0, and an empty one on the other ranks.
        """
        if len(heads) == 1:
            return self
        whole = Spool()
        keep = whole.write if comm.is_main_process() else len
        for rank, head in enumerate(heads):
            keep(head.piece)
            for start in range(len(head.piece), head.size, PIECE_BYTES):
                own = self._read(start, PIECE_BYTES) if rank == comm.get_rank() else b""
                keep(comm.all_gather(own)[rank])
        return whole


def _close_quietly(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        file.close()
