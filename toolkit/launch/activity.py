"""Distinguishing a process that works slowly from one that is only waiting."""

import collections
import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

OWN_THREADS = "watchdog"
"""The prefix of the watchdog's thread names. Work by these threads does not count as activity."""

CAN_SEE_WORK = Path("/proc/self/io").exists()

# These threads of torch keep polling even when the job is stuck, so they are ignored.
_HOUSEKEEPING = ("pt_tcpstore", "pt_nccl", "pt_gloo", "gloo_tcp")
_BUSY_SHARE = 0.02  # The share of one core that counts as work. Polling takes a tenth of this.
_LEAST_BUSY_S = 0.025  # The kernel counts CPU time in ticks of 0.01 s.
_DEBUGGERS = (f"{os.sep}bdb.py", f"{os.sep}pdb.py", "pydevd")
_FRAMES_SHOWN = 20


class Activity:
    """Looks for signs of work in one Python thread, its process, and that process's descendants."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._states: set[int] = set()
        self.reset()

    def reset(self) -> None:
        self._last: tuple[float, float, int] | None = None
        self._states.clear()

    def has_moved(self) -> bool:
        """Return whether anything computed, read, wrote or advanced a loop since the last call."""
        last, (seconds, traffic) = self._last, _usage()
        self._last = time.monotonic(), seconds, traffic
        if last is None:
            return True
        enough = max(_LEAST_BUSY_S, _BUSY_SHARE * (self._last[0] - last[0]))
        if abs(seconds - last[1]) > enough or traffic != last[2]:
            return True
        known = len(self._states)
        self._states.add(hash(tuple(map(_state, self._frames()))))
        return len(self._states) > known

    def is_in_debugger(self) -> bool:
        return any(name in f.f_code.co_filename for f in self._frames() for name in _DEBUGGERS)

    def is_waiting_for_ranks(self) -> bool:
        frames = self._frames()
        return any(frame.f_code.co_filename.endswith("distributed_c10d.py") for frame in frames)

    def stack(self) -> str:
        return format_frames(traceback.extract_stack(next(iter(self._frames()), None)))

    def _frames(self) -> list[FrameType]:
        """Return the watched thread's stack frames, innermost first."""
        frames, frame = [], sys._current_frames().get(self._thread)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        return frames


def format_frames(frames: traceback.StackSummary) -> str:
    return "".join(traceback.format_list(frames[-_FRAMES_SHOWN:])).rstrip()


def _state(frame: FrameType) -> tuple[object, ...]:
    """Return a frame's line number and its local integers, strings and paths.

    While a thread lists files on a slow server, these are the only things that change.
    """
    values = list(frame.f_locals.values())
    plain = [v for v in values if type(v) in (int, str)]
    paths = [str(v) for v in values if issubclass(type(v), Path | os.DirEntry)]
    return frame.f_code, frame.f_lineno, *plain, *paths


def _usage() -> tuple[float, int]:
    """Return the CPU seconds and the bytes read and written by this process and its descendants."""
    own = {t.native_id for t in threading.enumerate() if t.name.startswith(OWN_THREADS)}
    ticks = traffic = 0
    for process in _family():
        for thread in _entries(process / "task"):
            with contextlib.suppress(OSError):
                name, fields = _stat(thread)
                if int(thread.name) in own or name.startswith(_HOUSEKEEPING):
                    continue
                # For the main thread, also count the time of child processes that have ended.
                ticks += sum(map(int, fields[11 : 15 if thread.name == process.name else 13]))
                _, read, _, written, *_ = (thread / "io").read_bytes().split()
                traffic += int(read) + int(written)
    return ticks / os.sysconf("SC_CLK_TCK"), traffic


def _family() -> Iterator[Path]:
    children = collections.defaultdict(list)
    for process in _entries(Path("/proc")):
        with contextlib.suppress(OSError):
            children[_stat(process)[1][1]].append(process.name)
    waiting = [str(os.getpid())]
    while waiting:
        waiting += children.pop(number := waiting.pop(), [])
        yield Path("/proc", number)


def _entries(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if name.isdecimal()]
    except OSError:
        return []


def _stat(folder: Path) -> tuple[str, list[str]]:
    """Return a process's or thread's name, and the fields after it in `stat`; see proc(5)."""
    head, _, rest = (folder / "stat").read_text(errors="replace").rpartition(")")
    return head.partition("(")[2], rest.split()
