"""A job's ownership of its folder, from taking the lock to recording how the job ended."""

import os
import secrets
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from toolkit.launch.supervisor import record_failures_in
from toolkit.runs import RunFolder
from toolkit.runs.lock import LOCK, identity
from toolkit.runs.status import FILE_ONLY, FIRST_FAILURE, StatusFile
from toolkit.utils import Preempted, RunError, UserError, comm, file_io, logger, signals
from toolkit.utils.errors import Paused, summarize

_LEASE_S = 180.0  # NFS frees a dead machine's locks when its lease expires, by default after 90 s.


class Job:
    """A context that locks a run's folder, and records in its status how the block ended.

    A lock is not enough: the folder can still be deleted and reused, and NFS takes a lock away from
    a machine that is silent for too long. So the job also checks regularly that it still owns the
    folder.
    """

    _steps_saved = _max_iter = 0  # The length is 0 until the job has begun.

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def __enter__(self) -> Self:
        with ExitStack() as self._held:
            names = comm.decided_by_main(self._lock)
            if isinstance(names, Preempted):
                raise names
            seen = None
            # Keep the lock file open, so that no other file can reuse its inode number.
            with suppress(OSError):
                lock_file = self._held.enter_context(open(self.folder / LOCK))
                seen = identity(self.folder), identity(lock_file)
            self._status = StatusFile(self.folder, *names, seen)
            record_failures_in(self._status)
            self._held.callback(record_failures_in, None)
            self._held = self._held.pop_all()
        return self

    def _lock(self) -> tuple[str, str | None] | Preempted:
        """Take the lock, and return the names of this start and of the one before."""
        folder = RunFolder(self.folder)
        try:
            self._held.enter_context(folder.lock(_LEASE_S))
        except Preempted as stop:
            return stop
        (self.folder / FIRST_FAILURE).unlink(missing_ok=True)
        return secrets.token_hex(8), folder.status().get("start")

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._held:
            if isinstance(error, UserError) and not self._max_iter:
                # A refused start must leave the run's status unchanged. The error is only noted, so
                # that it is reported as the cause if other ranks go on and then fail.
                if comm.get_world_size() > 1:
                    self._status.fail(summarize(error), comm.get_rank(), only_note=True)
            elif isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
                self._status.record_error(error, comm.get_rank())
            elif self._max_iter:
                self._write("stopped" if error else "finished")
                if isinstance(error, Preempted):
                    # Wait for rank 0, because a rank that exited would end the job while it writes.
                    steps = comm.all_gather(self._steps_saved)[0]
                    cause = "as asked" if isinstance(error, Paused) else "by a signal"
                    message = f"Stopped {cause} with {steps} steps saved in {self.folder}."
                    logger.info("%s", message, extra=FILE_ONLY)
                    raise type(error)(message) from None

    def check(self, path: Path | None = None) -> None:
        """Raise RunError if this job no longer owns the folder, unless `path` is outside it."""
        if (path or self.folder).is_relative_to(self.folder) and not self._status.is_ours():
            raise RunError(
                f"{self.folder} is no longer this job's: it was deleted or moved, or another job "
                "has taken it. This job ends without writing there."
            )

    def begin(self, steps_saved: int, max_iter: int) -> None:
        """Mark the run as running. From here on, the job checks before each write and on waking."""
        self._held.enter_context(file_io.guarding_writes(self.check))
        self._held.enter_context(signals.on_waking(self.check))
        self.check()
        self._steps_saved = steps_saved
        self._max_iter = max_iter
        self._write("running")

    def saved(self, steps: int) -> None:
        """Record in the status that a checkpoint after `steps` steps is on disk."""
        self._steps_saved = steps
        # The checkpoint is safe, so go on. If the fault lasts, the next save reports it.
        with suppress(RunError):
            self._write("running")

    def _write(self, state: str) -> None:
        if comm.is_main_process():
            self._status.write(
                {
                    "state": state,
                    "steps_saved": self._steps_saved,
                    "max_iter": self._max_iter,
                    "host": socket.gethostname(),
                    "pid": os.getpid(),
                }
            )
