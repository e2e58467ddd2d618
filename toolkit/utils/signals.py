"""Turning signals that would end the process into a request to stop at the next safe point."""

import ctypes
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from . import output

# A hang-up, and the signals with which other schedulers and `ulimit` warn of a limit. These are
# handled only if they would otherwise kill the process, because nohup ignores SIGHUP on purpose and
# a script may have a handler of its own.
_IF_FATAL = (signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *_IF_FATAL)

# A second Ctrl-C within this time does not count. A wrapper such as `timeout` forwards a Ctrl-C
# that the terminal has already sent to the whole process group.
_ECHO_S = 0.1
_PR_SET_PDEATHSIG = 1

_received: list[int] = []
_active = _ends_process = False
_may_interrupt = True


def stop_requested() -> bool:
    """Whether this process has been asked to stop. Other ranks may not know yet."""
    return bool(_received)


def _record(number: int, frame: object) -> None:
    _received.append(number)


def _on_signal(number: int, frame: object) -> None:
    if number == signal.SIGINT and signal.SIGINT in _received:
        if not _ends_process:
            raise KeyboardInterrupt
        os._exit(128 + signal.SIGINT)
    _received.append(number)
    if number == signal.SIGINT:
        signal.signal(number, _record)
        time.sleep(_ECHO_S)
        signal.signal(number, _on_signal)
        if os.getenv("LOCAL_RANK", "0") == "0":
            with suppress(OSError):  # the same Ctrl-C may have ended the reader
                os.write(2, b"\nStopping after a save. Press Ctrl-C again to quit at once.\n")


def leave_ctrl_c_to_launcher() -> None:
    """Make a rank only record a Ctrl-C, because its launcher prints the notice and counts presses.

    Call this inside `deferred`.
    """
    signal.signal(signal.SIGINT, _record)


@contextmanager
def deferred(ends_process: bool = True) -> Iterator[None]:
    """Inside the block, record stop signals instead of letting them end the process.

    Output that cannot be written is dropped, because the same signal often ends the program that
    reads the output. Blocks may be nested. Outside the main thread, this does nothing.

    Args:
        ends_process: If true, a second Ctrl-C ends the process at once. If false, it raises
            KeyboardInterrupt, which suits a process that must live on, such as a notebook's kernel.
    """
    global _active, _ends_process
    if _active or threading.current_thread() is not threading.main_thread():
        yield
        return
    taken = [n for n in STOP_SIGNALS if n not in _IF_FATAL or signal.getsignal(n) == signal.SIG_DFL]
    previous = {number: signal.signal(number, _on_signal) for number in taken}
    _active = True
    _ends_process = ends_process
    try:
        with output.tolerant():
            yield
    finally:
        _active = False
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        _received.clear()


@contextmanager
def on_waking(call: Callable[[], None]) -> Iterator[None]:
    """Inside the block, run `call` whenever the process continues after a pause, such as Ctrl-Z."""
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


@contextmanager
def blocked_in_children(start_method: str | None) -> Iterator[None]:
    """Make the processes that are started in the block begin with the stop signals blocked.

    The signals stay pending, across fork and exec, until a process has installed its handlers.
    """
    if (start_method or multiprocessing.get_start_method()) != "fork":
        # Start the tracker now, because starting it later would unblock the signals.
        multiprocessing.resource_tracker.ensure_running()
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def may_interrupt() -> bool:
    return _may_interrupt


@contextmanager
def interruptions(allowed: bool) -> Iterator[None]:
    """Set whether `comm.interruptible` may abandon its loop inside the block.

    Allow this only where a resumed run repeats the work.
    """
    global _may_interrupt
    previous = _may_interrupt
    _may_interrupt = allowed
    try:
        yield
    finally:
        _may_interrupt = previous


def describe_exit(code: int) -> str:
    """Say how a process ended, from an exit code that is negative if a signal killed it."""
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL. The kernel does that when memory runs out"
    if -code in set(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Ask Linux to signal this process when its parent dies, and exit if it has died already."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        os._exit(1)
