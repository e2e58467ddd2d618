"""Keeping a second job out of a run's folder."""

import errno
import fcntl
import logging
import os
import socket
import struct
import time
import weakref
from pathlib import Path
from typing import IO

from toolkit.launch import watchdog
from toolkit.utils import UserError, signals
from toolkit.utils.errors import Preempted
from toolkit.utils.run_status import LOCK, STATUS, busy_error, make_folder, read_json

logger = logging.getLogger(__name__)

LEASE_S = 180.0  # NFS frees a dead machine's locks when its lease expires, by default after 90 s.

_DYING_S = 3.0  # A job that was just killed may take this long to release its lock.
_POLL_S = 0.1
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)

Identity = tuple[int, int]

_held: weakref.WeakValueDictionary[Identity, IO[str]] = weakref.WeakValueDictionary()


def _close_inherited() -> None:
    """Close the lock files after a fork, so that an orphaned loader worker holds no lock."""
    for file in list(_held.values()):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def identity(file: IO[str] | Path) -> Identity:
    """Return the device and inode, which distinguish a file from a later one of the same name."""
    found = os.stat(file if isinstance(file, Path) else file.fileno())
    return found.st_dev, found.st_ino


def lock(folder: Path, patience: float = _DYING_S) -> IO[str]:
    """Lock `folder` until the returned file is closed or this process dies.

    Args:
        folder: the run's folder, which is created if needed.
        patience: the seconds to wait for the lock, unless its holder is known to be alive.

    Raises:
        UserError: if another job has locked the folder.
        Preempted: if a stop signal arrives during the wait.
    """
    started, told = time.monotonic(), False
    while (file := _try_lock(folder)) is None:
        waited, status = time.monotonic() - started, read_json(folder / STATUS)
        if waited > patience or (waited > _DYING_S and _runs_here(status)):
            raise busy_error(folder)
        if signals.stop_requested():
            raise Preempted(f"Stopped by a signal while waiting for {folder}.")
        if waited > _DYING_S and not told:
            text = "%s is locked. Waiting up to %d s, in case the job that locked it has died."
            logger.warning(text, folder, patience)
            told = True
        watchdog.beat()
        time.sleep(_POLL_S)
    return file


def _try_lock(folder: Path) -> IO[str] | None:
    make_folder(folder)
    try:
        file = (folder / LOCK).open("a+")
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Change OUTPUT_DIR.") from None
    if (own := _held.get(identity(file))) is not None and not own.closed:
        file.close()
        # This process has the lock already: a notebook may build a trainer twice and run only one.
        return own
    try:
        # Both of these locks belong to the open file. A classic POSIX lock belongs to the process,
        # which loses it when it closes any handle to the file, for example when a hook copies the
        # folder.
        if hasattr(fcntl, "F_OFD_SETLK"):
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        else:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            return None
        logger.warning("%s cannot be locked (%s): keep other jobs out of it.", folder, error)
    _held[identity(file)] = file
    return file


def _runs_here(status: dict[str, object]) -> bool:
    """Return whether `status.json` was written by a process that is alive on this machine."""
    pid = status.get("pid")
    if status.get("state") != "running" or status.get("host") != socket.gethostname():
        return False
    try:
        return isinstance(pid, int) and os.getpgid(pid) >= 0
    except OSError:
        return False
