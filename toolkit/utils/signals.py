"""Turns the signals that would end a process into a request that a run honours at a safe point."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from . import output

# A hang-up, and how other schedulers and `ulimit` warn of a limit. These count only where they
# would kill: nohup ignores the first, and a script may have its own use for one.
_IF_FATAL = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *_IF_FATAL)

_ECHO_S = 0.1  # a wrapper such as `timeout` passes on a Ctrl-C that its whole group got anyway
_PR_SET_PDEATHSIG = 1

_received: list[int] = []
_active = _ends_process = False
_may_interrupt = True


def stop_requested() -> bool:
    """Whether this process has been asked to stop. Other ranks may not know yet."""
    return bool(_received)


def _record(number: int, frame: FrameType | None) -> None:
    _received.append(number)


def _on_signal(number: int, frame: FrameType | None) -> None:
    if number == signal.SIGINT and signal.SIGINT in _received:
        if not _ends_process:
            raise KeyboardInterrupt
        os._exit(128 + signal.SIGINT)
    _received.append(number)
    if number == signal.SIGINT:
        signal.signal(number, _record)
        time.sleep(_ECHO_S)
        signal.signal(number, _on_signal)
        if os.environ.get("LOCAL_RANK", "0") == "0":
            with contextlib.suppress(OSError):  # the same Ctrl-C may have ended the reader
                os.write(2, b"\nStopping after a save. Press Ctrl-C again to quit at once.\n")


def leave_ctrl_c_to_launcher() -> None:
    """For a rank, inside `deferred`: only its launcher answers a Ctrl-C, and counts them."""
    signal.signal(signal.SIGINT, _record)


@contextlib.contextmanager
def deferred(ends_process: bool = True) -> Iterator[None]:
    """Record stop signals instead of dying of them. Nests; does nothing off the main thread.

    Meanwhile output that cannot be written is dropped, since a signal often ends its reader too.

    Args:
        ends_process: a second Ctrl-C ends the process at once. Otherwise it raises
            KeyboardInterrupt, for a process that has more to do, such as a notebook's kernel.
    """
    global _active, _ends_process
    if _active or threading.current_thread() is not threading.main_thread():
        yield
        return
    taken = [n for n in STOP_SIGNALS if n not in _IF_FATAL or signal.getsignal(n) == signal.SIG_DFL]
    previous = {number: signal.signal(number, _on_signal) for number in taken}
    _active, _ends_process = True, ends_process
    try:
        with output.tolerant():
            yield
    finally:
        _active = False
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


@contextlib.contextmanager
def on_waking(call: Callable[[], None]) -> Iterator[None]:
    """Run `call` first thing whenever this process goes on after a pause, such as Ctrl-Z."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGCONT) != signal.SIG_DFL:
        yield
        return
    own = os.getpid()  # loader workers inherit the handler
    signal.signal(signal.SIGCONT, lambda number, frame: call() if os.getpid() == own else None)
    try:
        yield
    finally:
        signal.signal(signal.SIGCONT, signal.SIG_DFL)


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


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Have Linux signal this process when its parent dies, and exit now if that has happened."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)
