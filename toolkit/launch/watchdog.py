"""Ending a stuck job with a report of every rank's stack, and ending all ranks when one fails.

A rank that waits for the others is timed out by torch's process group, and this module explains
that error. torch cannot time out a single process, or a wait that has no limit. For those, a thread
ends the job once no rank has shown any activity for three times `DISTRIBUTED.TIMEOUT`.

The ranks' threads talk through the job's store, which works while their main threads are stuck. The
key `activity` counts signs of life, `alarm` says why the job must end, and each rank answers an
alarm with its stack under `stack/RANK`.
"""

import os
import re
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType

import torch.distributed as dist

from toolkit.runs.status import StatusFile
from toolkit.utils import RunError
from toolkit.utils.errors import EXIT_FAILED, summarize
from toolkit.utils.output import tell

from .activity import WATCHDOG_THREAD, Activity
from .rendezvous import job_stores, name_ranks

_TICK_S = 1.0
_ANSWER_S = 4.0  # For the other ranks to send their stacks, and for a report to be written.
_GRACE_S = 8.0  # For a rank to fail by itself, and for the one that raised the alarm to report.
_FRAMES_SHOWN = 20
_DEBUGGERS = r"/[bp]db\.py|pydevd"
_WAITING = ", waiting"

Listener = Callable[[BaseException], object]

# The status of the run that this process works on. A hang is recorded there.
status_file: StatusFile | None = None

_running: list["_Watchdog"] = []  # This process's watchdog, if it has one.
os.register_at_fork(after_in_child=_running.clear)


class Hang(RunError):
    """The job is stuck. `silent` lists the ranks that gave no answer, and will not exit unaided."""

    silent: Sequence[int] = ()


class PeerLost(RunError):
    """This rank failed only because another rank ended."""


def beat() -> None:
    """Tell the watchdog that the run has made progress."""
    for watchdog in _running:
        watchdog.ticks_without_step = 0


@contextmanager
def watching(
    timeout: float, report: Listener | None = None, tell_others: bool = False
) -> Iterator[None]:
    """End this process if the job gets stuck in the block, and explain a failed collective.

    Blocks may be nested. The outermost one is the launcher's, if there is a launcher.

    Args:
        timeout: the seconds of `DISTRIBUTED.TIMEOUT`, or 0 for no limit.
        report: the launcher's function that gets the error if this process has to be ended.
        tell_others: whether a failure in the block ends the other ranks.
    """
    is_outermost = not _running
    if is_outermost:
        _running.append(_Watchdog(report))
    watchdog = _running[0]
    earlier = watchdog.timeout
    watchdog.timeout = timeout
    beat()
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = watchdog.explain(error)
        failed = error.code if isinstance(error, SystemExit) else not isinstance(cause, Hang)
        if failed and tell_others:
            watchdog.raise_alarm(f"Rank {watchdog.rank} failed first: {summarize(cause)}")
        if cause is error:
            raise
        raise cause from error
    finally:
        watchdog.timeout = earlier
        if is_outermost:
            _running.pop().close()


class _Watchdog:
    """Watches the thread that creates it.

    Time is counted in ticks and not read from a clock, so that a suspended job does not seem idle.
    """

    timeout = 0.0
    ticks_without_step = _idle_ticks = 0
    _alarm = _gave_up_at = ""
    _is_active = False

    def __init__(self, report: Listener | None) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._report = report
        self._watched = threading.get_ident()
        self._closing = threading.Event()
        self._store = job_stores.get(dist.group.WORLD)
        # The store has its own thread, because a call to it blocks while its host is frozen.
        self._threads = _start(self._watch), _start(self._exchange)

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join(_TICK_S)

    def explain(self, error: BaseException) -> BaseException:
        """Return `error`, or if a collective raised it, one that says what the other ranks did."""
        text = str(error)
        is_raw = isinstance(error, RuntimeError) and not isinstance(error, RunError)
        if is_raw and self._store and re.search("gloo/|ProcessGroup|NCCL", text):
            if re.search("(?i)timed out|timeout", text):
                self._gave_up_at = "".join(traceback.format_tb(error.__traceback__, -_FRAMES_SHOWN))
                return self._describe_hang(
                    f"hung for longer than DISTRIBUTED.TIMEOUT. Rank {self.rank} gave up "
                    "waiting. If the work there is just slow, raise that key."
                )
            if re.search("(?i)(closed|reset) by peer|broken pipe|socket closed", text):
                return PeerLost(
                    self._alarm
                    or "Another rank has gone. It failed or was killed, or its machine is down. "
                    f"({text.splitlines()[0][:300]})"
                )
        return error

    def raise_alarm(self, cause: str) -> dict[int, str]:
        """Tell all ranks that the job must end, and return the stacks that they send in time."""
        stacks = {self.rank: self._stack()}
        everyone = set(range(dist.get_world_size()))
        deadline = time.monotonic() + _ANSWER_S

        def collect(store: dist.Store) -> None:
            with suppress(RuntimeError):
                store.compare_set("alarm", "", cause)  # The first cause stays.
                store.set(f"stack/{self.rank}", stacks[self.rank])
                while stacks.keys() < everyone and time.monotonic() < deadline:
                    time.sleep(0.05)
                    for rank in everyone - stacks.keys():
                        if store.check([f"stack/{rank}"]):
                            stacks[rank] = store.get(f"stack/{rank}").decode()

        _start(collect, self._store).join(_ANSWER_S)
        return dict(stacks)

    def _describe_hang(self, verdict: str) -> Hang:
        """Raise the alarm, and describe where each rank is. `verdict` follows the ranks' names."""
        if not self._store:
            return Hang(f"The run {verdict}\nIt is here{self._stack()}")
        stacks = self.raise_alarm(f"The job {verdict}")
        suspects = []
        ranks_at = defaultdict(list)
        for rank in range(dist.get_world_size()):
            stack = stacks.get(rank, "")
            ranks_at[stack].append(rank)
            if not stack.startswith(_WAITING):
                suspects.append(rank)
        text = f"{name_ranks(suspects).capitalize() if suspects else 'The job'} {verdict}"
        silent = ranks_at.pop("", [])
        for stack, ranks in ranks_at.items():
            text += f"\nThe stack of {name_ranks(ranks)}{stack}"
        if silent:
            text += f"\nNo answer from {name_ranks(silent)}: paused, cut off, or holding the GIL."
        hang = Hang(text)
        hang.silent = silent
        return hang

    def _frames(self) -> list[FrameType]:
        """Return the watched thread's stack, innermost frame first."""
        return [frame for frame, _ in traceback.walk_stack(sys._current_frames()[self._watched])]

    def _is_in(self, file_pattern: str) -> bool:
        return any(re.search(file_pattern, frame.f_code.co_filename) for frame in self._frames())

    def _is_waiting(self) -> bool:
        return bool(self._gave_up_at) or self._is_in("distributed_c10d.py")

    def _stack(self) -> str:
        """Return the end of a heading that says whether this rank waits, and then its stack."""
        here = "".join(traceback.format_stack(self._frames()[0], _FRAMES_SHOWN))
        return f"{_WAITING if self._is_waiting() else ''}:\n{(self._gave_up_at or here).rstrip()}"

    def _exchange(self) -> None:
        if not self._store:
            return
        try:
            # Use a new connection, because the main thread may be blocked on the shared one.
            store = self._store = self._store.clone()
            count = 0
            while not (self._alarm or self._closing.wait(_TICK_S)):
                is_active, self._is_active = self._is_active, False
                earlier, count = count, store.add("activity", is_active)
                if count != earlier:
                    self._idle_ticks = 0
                if store.check(["alarm"]):
                    self._alarm = store.get("alarm").decode()
                    store.set(f"stack/{self.rank}", self._stack())
        except RuntimeError:
            # A lost store is a failure only under `launch`, which keeps the store's host alive
            # until every rank is done.
            if self._report:
                self._alarm = "Rank 0 has gone, or the way to its machine."

    def _watch(self) -> None:
        activity = Activity()
        while not self._closing.wait(_TICK_S):
            self.ticks_without_step += 1
            self._idle_ticks += 1
            ticks = self.ticks_without_step
            limit = round(self.timeout / _TICK_S)
            # Looking for activity is slow, so it is done only ten times in each timeout.
            period = max(limit // 10, 1)
            if ticks <= period or not limit or (ticks % period == 0 and self._is_working(activity)):
                self._idle_ticks = 0
                self._is_active = True
            if ticks == limit and not (self._is_waiting() or self._is_in(_DEBUGGERS)):
                who = f"rank {self.rank}" if self._store else "the run"
                note = f"note: {who} has finished no step for {self.timeout:g} s, and is here"
                _start(tell, note + self._stack()).join(_ANSWER_S)
            if hasattr(sys, "ps1") or "ipykernel" in sys.modules:
                continue  # At a prompt or in a notebook, the user has state to lose.
            if self._alarm and not self._closing.wait(_GRACE_S):
                self._end(PeerLost(self._alarm))
            if self._idle_ticks >= 3 * limit > 0:
                verdict = (
                    f"hung: for {3 * self.timeout:g} s, three times DISTRIBUTED.TIMEOUT, nothing "
                    "computed, read or wrote. If it was right to wait so long, raise that key."
                )
                self._end(self._describe_hang(verdict))

    def _is_working(self, activity: Activity) -> bool:
        # In a process group that the script made itself, the other ranks' activity is unknown.
        waits_for_unknown = not self._store and self._is_waiting()
        return waits_for_unknown or activity.has_moved(self._frames()) or self._is_in(_DEBUGGERS)

    def _end(self, error: RunError) -> None:
        # Each call has a time limit, because the terminal or the disk may be what is stuck.
        if status_file:
            _start(status_file.record_error, error, self.rank).join(_ANSWER_S)
        _start(self._report or tell_error, error).join(_ANSWER_S)
        os._exit(EXIT_FAILED)


def tell_error(error: BaseException) -> None:
    tell(f"error: {error}")


def _start(work: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, name=WATCHDOG_THREAD, daemon=True)
    thread.start()
    return thread
