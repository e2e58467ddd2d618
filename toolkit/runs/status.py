"""`status.json`, which says whether a run is running, stopped, finished or failed."""

import contextlib
import dataclasses
import errno
import json
import os
import socket
from pathlib import Path
from typing import Any

from toolkit.utils import credentials
from toolkit.utils.file_io import write_text

from .lock import LOCK, Identity, identity, is_locked

STATUS = "status.json"

_FIRST_FAILURE = ".failure"


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty dict if the file is missing or damaged.

    Args:
        path: the file.
    """
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_status(folder: Path) -> dict[str, Any]:
    """Return the contents of a run's `status.json`, or an empty dict if it never started.

    The keys are `state` (running, stopped, pruned, failed or finished), `steps_saved` and
    `max_iter`, and also `error` and `rank` if the run failed. A killed run is reported as stopped.

    Args:
        folder: the run's folder.
    """
    status = read_json(folder / STATUS)
    if status.get("state") == "running" and not is_locked(folder):
        status["state"] = "stopped"
    return status


def write_status(folder: Path, status: dict[str, Any]) -> None:
    write_text(folder / STATUS, json.dumps(credentials.hide_all(status), indent=2) + "\n")


@dataclasses.dataclass(frozen=True)
class StatusFile:
    """The status file, as seen by one start of a job.

    Any rank may record a failure. So may the launcher, which receives a pickled copy of this
    object.

    Attributes:
        start: a random name for this start of the job, which is written into the status.
        earlier: the name that was in the status when this start took the lock.
        identities: the `identity` of the folder and of its lock file, as seen on this machine, or
            None if they could not be read.
    """

    folder: Path
    start: str
    earlier: str | None
    identities: tuple[Identity, Identity] | None

    def is_ours(self) -> bool:
        """Return False once the folder was deleted or moved, or another job has started in it."""
        if self.identities is None:
            return True
        if not _still_is(self.folder, self.identities[0]):
            return False
        if not _still_is(self.folder / LOCK, self.identities[1]):
            return self._writer() == self.start  # Perhaps only the lock file was deleted.
        return self._writer() in (self.start, self.earlier, None)

    def _writer(self) -> str | None:
        return read_json(self.folder / STATUS).get("start")

    def forget_failure(self) -> None:
        (self.folder / _FIRST_FAILURE).unlink(missing_ok=True)

    def write(self, state: str, steps_saved: int, max_iter: int) -> None:
        """Write the status, on rank 0. `state` is `running`, `stopped` or `finished`."""
        status = {"state": state, "steps_saved": steps_saved, "max_iter": max_iter}
        self._write(status | {"host": socket.gethostname(), "pid": os.getpid()})
        self._restore_failure()

    def note_failure(self, error: str, rank: int) -> dict[str, Any]:
        """Record this failure unless a rank has already failed, and return the recorded failure.

        The first failure is the cause. The other ranks then fail only because that rank is gone.
        """
        failure, path = {"error": error[:1000], "rank": rank}, self.folder / _FIRST_FAILURE
        with contextlib.suppress(OSError), path.open("x") as file:
            json.dump(failure, file)
        return read_json(path) or failure

    def fail(self, error: str, rank: int) -> None:
        if self.is_ours():
            failure = self.note_failure(error, rank)
            self._write_failure(failure)
            self._restore_failure(unless=failure)

    def fail_by_death(self, error: str, rank: int) -> None:
        """Record that a rank died without reporting an error. Only the launcher can know why."""
        if self.is_ours():
            write_text(self.folder / _FIRST_FAILURE, json.dumps({"error": error, "rank": rank}))
            self._restore_failure()

    def _restore_failure(self, unless: dict[str, Any] | None = None) -> None:
        """Write a recorded failure into the status again, in case this process overwrote it.

        Processes write the status without a lock, so each one calls this method after writing.
        """
        failure = read_json(self.folder / _FIRST_FAILURE)
        if failure and failure != unless:
            self._write_failure(failure)

    def _write_failure(self, failure: dict[str, Any]) -> None:
        status = read_json(self.folder / STATUS)
        if status.get("state") != "finished":
            self._write(status | {"state": "failed"} | failure)

    def _write(self, status: dict[str, Any]) -> None:
        write_status(self.folder, status | {"start": self.start})


def _still_is(path: Path, expected: Identity) -> bool:
    try:
        return identity(path) == expected
    except OSError as error:
        # A temporary error of a file server does not mean that the file is gone.
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
