"""`status.json`, which says whether a run is running, stopped, finished or failed."""

import errno
import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.utils import RunError, credentials, file_io, logger
from toolkit.utils.errors import describe_failure, summarize

from .lock import LOCK, Identity, identity, is_locked

STATUS = "status.json"
FIRST_FAILURE = ".failure"

FILE_ONLY = {"file_only": True}
"""Pass this as a log call's `extra` to write the record to the log file only."""

Record = dict[str, Any]
"""A JSON object, such as a status, a row of metrics or the facts about a result."""

_writing = threading.Lock()  # A background save and the watchdog write from their own threads.


def read_json(path: Path) -> Record:
    """Return the object in a JSON file, or an empty dict if the file is missing or damaged.

    Args:
        path: the file.
    """
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def read_status(folder: Path) -> Record:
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


def write_status(folder: Path, status: Record) -> None:
    file_io.write_text(folder / STATUS, json.dumps(credentials.hide_all(status), indent=2) + "\n")


class StatusFile(NamedTuple):
    """The status file, as seen by one start of a job.

    Any rank may record a failure. So may the launcher, which receives a pickled copy of this
    object. The first failure is the cause, and is kept in a file of its own. The other ranks then
    fail only because that rank is gone.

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
        writers: list[str | None] = [self.start]
        # If the lock file alone was deleted, the folder is ours for as long as the status is.
        if _still_is(self.folder / LOCK, self.identities[1]):
            writers += self.earlier, None
        writer = read_json(self.folder / STATUS).get("start")
        return writer in writers and _still_is(self.folder, self.identities[0])

    def write(self, status: Record) -> None:
        """Write the status. A recorded failure replaces any state but `finished`."""
        with _writing:
            failure = read_json(self.folder / FIRST_FAILURE)
            if status["state"] != "finished":
                status = status | failure
            write_status(self.folder, status | {"start": self.start})
        # Processes write without a lock, so this may have replaced a failure that came meanwhile.
        if read_json(self.folder / FIRST_FAILURE) != failure:
            self.write(status)

    def fail(self, error: str, rank: int, is_cause: bool = False, only_note: bool = False) -> None:
        """Record a failure, unless a rank has failed before. This raises nothing on a full disk.

        Args:
            error: what went wrong.
            rank: where it went wrong.
            is_cause: replace an earlier failure. Only the launcher can know why a rank died.
            only_note: leave the status as it is until another rank writes it.
        """
        if not self.is_ours():
            return
        failure = {"state": "failed", "error": error, "rank": rank}
        mode = "w" if is_cause else "x"
        with suppress(OSError), open(self.folder / FIRST_FAILURE, mode) as file:
            json.dump(failure, file)
        status = read_json(self.folder / STATUS)
        if not only_note and status.get("state") != "finished":
            with suppress(RunError):
                self.write(status | failure)

    def record_error(self, error: BaseException, rank: int) -> None:
        """Record a failure in the status, and with its traceback in the log."""
        self.fail(summarize(error), rank)
        logger.error("%s", describe_failure(error)[1], extra=FILE_ONLY)


def _still_is(path: Path, expected: Identity) -> bool:
    try:
        return identity(path) == expected
    except OSError as error:
        # A temporary error of a file server does not mean that the file is gone.
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)
