"""Telling a process that works slowly from one that only waits, by what Linux shows in /proc."""

import os
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PosixPath
from types import FrameType

# These threads keep polling even when the job is stuck, so their work does not count.
_TORCH_THREADS = ("pt_tcpstore", "pt_nccl", "pt_gloo", "gloo_tcp")
WATCHDOG_THREAD = "watchdog"

_BUSY_SHARE = 0.02  # The share of one core that counts as work. Polling takes a tenth of this.
_LEAST_BUSY_S = 0.025  # The kernel counts CPU time in ticks of 0.01 s.


class Activity:
    """Looks for signs of work in this process and its descendants."""

    _time = _cpu_seconds = 0.0

    def __init__(self) -> None:
        self._states: set[int] = set()

    def has_moved(self, frames: list[FrameType]) -> bool:
        """Return whether anything computed, read, wrote or advanced a loop since the last call.

        `frames` is the stack of the thread that does the run's work.
        """
        if not os.path.exists("/proc/self/io"):
            return True
        now = time.monotonic()
        cpu_seconds, traffic = _usage()
        enough = max(_LEAST_BUSY_S, _BUSY_SHARE * (now - self._time))
        computed = abs(cpu_seconds - self._cpu_seconds) > enough
        self._time = now
        self._cpu_seconds = cpu_seconds
        state = hash((traffic, *map(_state, frames)))
        is_new = state not in self._states
        self._states.add(state)
        return computed or is_new


def _state(frame: FrameType) -> tuple[object, ...]:
    """Return a frame's line number and its local integers, strings and paths.

    While a thread lists files on a slow server, these are the only things that change.
    """
    values = list(frame.f_locals.values())
    plain = [v for v in values if type(v) in (int, str, PosixPath)]
    entries = [v.path for v in values if type(v) is os.DirEntry]
    return frame.f_code, frame.f_lineno, *plain, *entries


def _usage() -> tuple[float, int]:
    """Return the CPU seconds and the bytes read and written by this process and its descendants."""
    children = defaultdict(list)
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):  # Any process or thread may end while it is read.
            children[_stat(f"/proc/{pid}")[1][1]].append(pid)
    ignored = {str(t.native_id) for t in threading.enumerate() if t.name == WATCHDOG_THREAD}
    ticks = traffic = 0
    family = [str(os.getpid())]
    for pid in family:
        family += children.pop(pid, [])
        with suppress(OSError):
            for thread in set(os.listdir(f"/proc/{pid}/task")) - ignored:
                folder = f"/proc/{pid}/task/{thread}"
                name, fields = _stat(folder)
                if not name.startswith(_TORCH_THREADS):
                    # For the main thread, also count the time of child processes that have ended.
                    ticks += sum(map(int, fields[11 : 15 if thread == pid else 13]))
                    _, read, _, written, *_ = Path(folder, "io").read_bytes().split()
                    traffic += int(read) + int(written)
    return ticks / os.sysconf("SC_CLK_TCK"), traffic


def _stat(folder: str) -> tuple[str, list[str]]:
    """Return a process's or thread's name, and the fields after it in `stat`; see proc(5)."""
    head, _, rest = Path(folder, "stat").read_text(errors="replace").rpartition(")")
    return head.partition("(")[2], rest.split()
