"""`status.json`, as one start of a job writes it."""

import contextlib
import dataclasses
import errno
import json
import os
import socket
from pathlib import Path
from typing import Any

from toolkit.utils.file_io import write_text
from toolkit.utils.run_status import LOCK, STATUS, read_json

from .lock import Identity, identity

_FIRST_FAILURE = ".failure"


@dataclasses.dataclass(frozen=True)
class StatusFile:
    """Any rank may write a failure, and so may the launcher, to which this can be sent.

    Attributes:
        start: a name for this start of the job, which it writes into the status.
        earlier: the name that it found there.
        identities: those of the folder and its lock file on this machine, if they could be seen.
    """

    folder: Path
    start: str
    earlier: str | None
    identities: tuple[Identity, Identity] | None

    def is_ours(self) -> bool:
        """False once the folder has been deleted or moved, or another job has begun in it."""
        if self.identities is None:
            return True
        if not _still_is(self.folder, self.identities[0]):
            return False
        if not _still_is(self.folder / LOCK, self.identities[1]):
            return self._writer() == self.start  # perhaps only the lock file was deleted
        return self._writer() in (self.start, self.earlier, None)

    def _writer(self) -> str | None:
        return read_json(self.folder / STATUS).get("start")

    def forget_failure(self) -> None:
        (self.folder / _FIRST_FAILURE).unlink(missing_ok=True)

    def write(self, state: str, steps_saved: int, max_iter: int) -> None:
        """For rank 0. `state` is running, stopped or finished."""
        status = {"state": state, "steps_saved": steps_saved, "max_iter": max_iter}
        self._write(status | {"host": socket.gethostname(), "pid": os.getpid()})
        self._restore_failure()

    def note_failure(self, error: str, rank: int) -> dict[str, Any]:
        """Keep this failure unless a rank has failed before, and return the one that is kept.

        The first is the cause. The other ranks then fail too, only for the lack of that rank.
        """
        failure, path = {"error": error[:1000], "rank": rank}, self.folder / _FIRST_FAILURE
        with contextlib.suppress(OSError), path.open("x") as file:
            json.dump(failure, file)
        return read_json(path) or failure

    def fail(self, error: str, rank: int) -> None:
        if self.is_ours():
            self._write_failure(failure := self.note_failure(error, rank))
            self._restore_failure(unless=failure)

    def fail_by_death(self, error: str, rank: int) -> None:
        """For the launcher, which alone knows why a rank went without a word."""
        if self.is_ours():
            write_text(self.folder / _FIRST_FAILURE, json.dumps({"error": error, "rank": rank}))
            self._restore_failure()

    def _restore_failure(self, unless: dict[str, Any] | None = None) -> None:
        """Processes write the status without taking turns, so each checks what it wrote over."""
        if (failure := read_json(self.folder / _FIRST_FAILURE)) and failure != unless:
            self._write_failure(failure)

    def _write_failure(self, failure: dict[str, Any]) -> None:
        status = read_json(self.folder / STATUS)
        if status.get("state") != "finished":
            self._write(status | {"state": "failed"} | failure)

    def _write(self, status: dict[str, Any]) -> None:
        text = json.dumps(status | {"start": self.start}, indent=2)
        write_text(self.folder / STATUS, text + "\n")


def _still_is(path: Path, expected: Identity) -> bool:
    try:
        return identity(path) == expected
    except OSError as error:  # a file server's passing trouble proves nothing
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
