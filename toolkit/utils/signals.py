"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request that the run honours at a safe point."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

_PR_SET_PDEATHSIG = 1

_received: list[int] = []
_active = _ends_process = False
_may_interrupt = True


def stop_requested() -> bool:
    """Whether this process has been asked to stop. Other ranks may not know yet."""
    return bool(_received)


def record(number: int, frame: FrameType | None) -> None:
    """A signal handler that only notes the request."""
    _received.append(number)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT:
        if signal.SIGINT in _received:
            if not _ends_process:
                raise KeyboardInterrupt
            os._exit(128 + signal.SIGINT)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            os.write(2, b"\nStopping after a save. Press Ctrl-C again to quit at once.\n")
    _received.append(number)


@contextlib.contextmanager
def deferred(ends_process: bool = True) -> Iterator[None]:
    """Record stop signals instead of dying of them. Nests; does nothing off the main thread.

    Args:
        ends_process: a second Ctrl-C ends the process at once. Otherwise it raises
            KeyboardInterrupt, for a process that has more to do, such as a notebook's kernel.
    """
    global _active, _ends_process
    if _active or threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, _on_signal) for number in STOP_SIGNALS}
    _active, _ends_process = True, ends_process
    try:
        yield
    finally:
        _active = False
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


def may_interrupt() -> bool:
    return _may_interrupt


@contextlib.contextmanager
def interruptions(allowed: bool) -> Iterator[None]:
    """Say whether `comm.interruptible` may abandon its loop: only where the work can be redone."""
    global _may_interrupt
    previous, _may_interrupt = _may_interrupt, allowed
    try:
        yield
    finally:
        _may_interrupt = previous


def die_with_parent(parent: int) -> None:
    """Have Linux kill this process when its parent dies, and exit now if that has happened."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
