"""Keeping a second job out of a run's folder."""

import fcntl
import os
import struct
import sys
import weakref
from pathlib import Path
from typing import IO

from toolkit.utils import UserError, logger

LOCK = ".lock"

Identity = tuple[int, int]

_held = weakref.WeakValueDictionary[Identity, IO[str]]()


def _close_inherited() -> None:
    """Close the lock files after a fork, so that an orphaned loader worker holds no lock."""
    for file in _held.values():
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


def identity(file: IO[str] | Path) -> Identity:
    """Return the device and inode, which distinguish a file from a later one of the same name."""
    found = os.stat(file if isinstance(file, Path) else file.fileno())
    return found.st_dev, found.st_ino


def _acquire(file: IO[str], shared: bool = False) -> bool:
    """Lock the file without waiting. Return False if someone else holds it.

    Both kinds of lock belong to the open file. A classic POSIX lock belongs to the process, which
    loses it when it closes any handle to the file, for example when a hook copies the folder.
    """
    try:
        # macOS has F_OFD_SETLK too, but its `struct flock` has the fields in another order.
        if sys.platform == "linux" and hasattr(fcntl, "F_OFD_SETLK"):
            kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
        else:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def try_lock(folder: Path) -> IO[str] | None:
    """Lock `folder` until the returned file is closed. Return None if another job holds it."""
    try:
        file = (folder / LOCK).open("a+")
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Change OUTPUT_DIR.") from None
    own = _held.get(identity(file))
    if own and not own.closed:
        # This process has the lock already: a notebook may build a trainer twice and run only one.
        file.close()
        return own
    try:
        if not _acquire(file):
            file.close()
            return None
    except OSError as error:
        logger.warning("%s cannot be locked (%s): keep other jobs out of it.", folder, error)
    _held[identity(file)] = file
    return file


def is_locked(folder: Path) -> bool:
    try:
        with (folder / LOCK).open() as file:
            return not _acquire(file, shared=True)
    except OSError:
        return False
