"""A temporary file for per-sample results, so that they do not accumulate in memory.

Even small results must not be kept in memory batch by batch. The allocator would put each one into
the gap that its batch's freed logits left in the heap. The next batch's logits would no longer fit
into that gap, so memory use would grow with every batch.
"""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from toolkit.utils import RunError, comm

PIECE_BYTES = 1 << 20


class Spool:
    """A sequence that each rank appends to, and that can then be iterated over."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
        self._size = 0
        self._unpicklable: list[Any] = []

    def __del__(self) -> None:
        with suppress(OSError):
            self._file.close()

    def __reduce__(self) -> tuple[object, ...]:
        """Copy or pickle as an empty spool, so that an evaluator that holds one can be copied."""
        return Spool, ()

    def append(self, value: Any) -> None:
        """Add a batch's results. They may be anything but a bare integer."""
        try:
            data = pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            if comm.get_world_size() > 1:
                raise
            data = pickle.dumps(len(self._unpicklable))
            self._unpicklable.append(value)
        self.write_bytes(data)

    def write_bytes(self, data: bytes) -> None:
        try:
            self._file.seek(self._size)
            self._size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the evaluation's results in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room."
            ) from error

    def __iter__(self) -> Iterator[Any]:
        self._file.seek(0)
        while self._file.tell() < self._size:
            value = pickle.load(self._file)
            yield self._unpicklable[value] if isinstance(value, int) else value

    def joined(self) -> "Spool":
        """Return all ranks' spools in order on rank 0, and an empty one on the other ranks."""
        if comm.get_world_size() == 1:
            return self
        whole = Spool()
        self._file.seek(0)
        for rank, size in enumerate(comm.all_gather(self._size)):
            for _ in range(0, size, PIECE_BYTES):
                own = self._file.read(PIECE_BYTES) if rank == comm.get_rank() else b""
                piece = comm.all_gather(own)[rank]
                if comm.is_main_process():
                    whole.write_bytes(piece)
        return whole
