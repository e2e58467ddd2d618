"""A job's ownership of its folder, from taking the lock to recording how the job ended."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from toolkit.config import CfgNode
from toolkit.launch import supervisor, watchdog
from toolkit.launch.agreement import confirm_one_job
from toolkit.runs import RunFolder
from toolkit.runs.lock import LOCK, identity
from toolkit.runs.status import StatusFile
from toolkit.utils import UserError, comm, signals
from toolkit.utils.errors import CAVEAT, Paused, Preempted, RunError, describe_failure, summarize
from toolkit.utils.file_io import guarding_writes

from .log import FILE_ONLY

logger = logging.getLogger(__name__)

_CHECK_PERIOD_S = 1.0
_LEASE_S = 180.0  # NFS frees a dead machine's locks when its lease expires, by default after 90 s.


class Job:
    """A context that checks that all ranks were given the same run, then locks `OUTPUT_DIR`.

    A lock is not enough: the folder can still be deleted and reused, and NFS takes a lock away from
    a machine that is silent for too long. So the job also checks regularly that it still owns the
    folder.
    """

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg, self.folder = cfg, RunFolder.of(cfg).path.absolute()
        self._held = contextlib.ExitStack()
        self._rank = comm.get_rank()
        # A background save updates the status from its own thread.
        self._writing = threading.Lock()
        self._state, self._steps_saved, self._max_iter = "", 0, 0
        self._checked = 0.0

    def __enter__(self) -> Self:
        for warning in confirm_one_job(self._cfg):
            logger.warning("%s", warning, extra=CAVEAT)
        with self._held:
            names = comm.decided_by_main(self._lock)
            if isinstance(names, Preempted):
                raise names
            seen = None
            # Keep the lock file open, so that no other file can reuse its inode number.
            with contextlib.suppress(OSError):
                lock_file = self._held.enter_context((self.folder / LOCK).open())
                seen = identity(self.folder), identity(lock_file)
            self._status = StatusFile(self.folder, *names, seen)
            supervisor.if_this_rank_dies(self._status.fail_by_death)
            self._held.callback(supervisor.if_this_rank_dies, None)
            self._held.enter_context(watchdog.before_ending(self._record_failure))
            self._held = self._held.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._held:
            if isinstance(error, UserError) and not self._state:
                # A refused start must leave the run's status unchanged. The error is only noted, so
                # that it is reported as the cause if other ranks go on and then fail.
                if comm.get_world_size() > 1 and self._status.is_ours():
                    self._status.note_failure(summarize(error), self._rank)
            elif isinstance(error, Exception) and self._state != "failed":
                self._write_failure(error)

    def _lock(self) -> tuple[str, str | None] | Preempted:
        try:
            self._held.enter_context(RunFolder(self.folder).lock(_LEASE_S, watchdog.beat))
        except Preempted as stop:
            return stop
        names = secrets.token_hex(8), RunFolder(self.folder).status().get("start")
        StatusFile(self.folder, *names, None).forget_failure()
        return names

    def check(self) -> None:
        """Raise RunError if this job no longer owns the folder."""
        if not self._status.is_ours():
            raise RunError(
                f"{self.folder} is no longer this job's: it was deleted or moved, or another job "
                "has taken it. This job ends without writing there."
            )

    def _check_write(self, path: Path) -> None:
        if path.is_relative_to(self.folder):
            self.check()

    def check_now_and_then(self) -> None:
        if time.monotonic() - self._checked > _CHECK_PERIOD_S:
            self._checked = time.monotonic()
            self.check()

    def begin(self, steps_saved: int, max_iter: int) -> None:
        """Mark the run as running."""
        self._held.enter_context(guarding_writes(self._check_write))
        self.check()
        self._steps_saved, self._max_iter = steps_saved, max_iter
        self._write("running")

    def saved(self, steps: int) -> None:
        """Record in the status that a checkpoint after `steps` steps is on disk."""
        self._steps_saved = steps
        # The checkpoint is safe, so go on. If the fault lasts, the next save reports it.
        with contextlib.suppress(RunError):
            self._write()

    @contextlib.contextmanager
    def recording_outcome(self) -> Iterator[None]:
        """Record in the status and the log whether the block finished, was stopped or failed."""
        try:
            with watchdog.explaining(), signals.on_waking(self.check):
                yield
        except Preempted as stop:
            self._write("stopped")
            # A rank that exited would end the job while rank 0 may still be writing.
            comm.synchronize()
            cause = "as asked" if isinstance(stop, Paused) else "by a signal"
            message = f"Stopped {cause} with {self._steps_saved} steps saved in {self.folder}."
            logger.info("%s", message, extra=FILE_ONLY)
            raise type(stop)(message) from None
        except BaseException as error:
            if isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code):
                self._record_failure(error)
            else:
                self._write("stopped")
            raise
        self._write("finished")
        logger.info("The run's files are in %s", self._cfg.OUTPUT_DIR)

    def _write(self, state: str = "") -> None:
        with self._writing:
            self._state = state or self._state
            if self._rank == 0 and self._state != "failed":
                self._status.write(self._state, self._steps_saved, self._max_iter)

    def _record_failure(self, error: BaseException) -> None:
        self._write_failure(error)
        logger.error("%s", describe_failure(error)[1], extra=FILE_ONLY)

    def _write_failure(self, error: BaseException) -> None:
        # The failure may be that the disk cannot be written.
        with self._writing, contextlib.suppress(Exception):
            self._state = "failed"
            self._status.fail(summarize(error), self._rank)
