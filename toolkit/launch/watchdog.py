"""Ending a stuck job with a report of every rank's stack, and ending all ranks when one fails.

A rank that waits for the others is timed out by torch's process group, and this module explains
that error. torch cannot time out a single process, or a wait that has no limit. For those, a thread
ends the job once no rank has shown any activity for three times `DISTRIBUTED.TIMEOUT`.

The ranks' threads talk through the job's store, which works while their main threads are stuck. The
key `activity` counts signs of life, `alarm` says why the job must end, and each rank answers an
alarm with its stack under `stack/RANK`.
"""

import collections
import contextlib
import functools
import os
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType

import torch.distributed as dist

from toolkit.utils.errors import EXIT_FAILED, RunError, summarize
from toolkit.utils.output import tell

from .activity import WATCHDOG_THREAD, Activity
from .rendezvous import job_store, name_ranks

_TICK_S = 1.0
_ANSWER_S = 4.0  # For the other ranks to send their stacks, and for a report to be written.
_GRACE_S = 8.0  # For a rank to fail by itself, and for the one that raised the alarm to report.
_FRAMES_SHOWN = 20
_DEBUGGERS = (f"{os.sep}bdb.py", f"{os.sep}pdb.py", "pydevd")
_WAITING = ", waiting"

_OF_COLLECTIVE = re.compile(r"gloo/|ProcessGroup|NCCL")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_CUT_OFF = re.compile(r"(closed|reset) by peer|broken pipe|socket closed", re.IGNORECASE)


class Hang(RunError):
    """The job is stuck. `silent` lists the ranks that gave no answer, and will not exit unaided."""

    def __init__(self, text: str, silent: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.silent = silent


class PeerLost(RunError):
    """This rank failed only because another rank ended."""


Listener = Callable[[RunError], object]

_current: "_Watchdog | None" = None
_listeners: list[weakref.WeakMethod[Listener]] = []


def _forget() -> None:
    global _current
    _current = None
    _listeners.clear()


os.register_at_fork(after_in_child=_forget)  # A forked child has no watchdog thread.


def beat() -> None:
    """Tell the watchdog that the run has made progress."""
    if _current:
        _current.ticks_without_step = 0


@contextlib.contextmanager
def watching(timeout: float) -> Iterator[None]:
    """End this process if the job gets stuck in the block. `timeout` is in seconds; calls nest."""
    with contextlib.nullcontext(_current) if _current else _running(None) as watchdog:
        earlier, watchdog.timeout = watchdog.timeout, timeout
        beat()
        try:
            with explaining():
                yield
        finally:
            watchdog.timeout = earlier


@contextlib.contextmanager
def guarding_rank(report: Listener, tell_others: bool = True) -> Iterator[None]:
    """Wrap a rank's whole work, so that a failure on any rank ends all the others.

    Args:
        report: called with the error if the watchdog has to end this process.
        tell_others: False if a launcher ends the other ranks, so that no alarm is needed.
    """
    with _running(report) as watchdog:
        try:
            with explaining():
                yield
        except (Exception, SystemExit) as error:
            failed = error.code if isinstance(error, SystemExit) else not isinstance(error, Hang)
            if failed and tell_others:
                watchdog.raise_alarm(f"Rank {dist.get_rank()} failed first: {summarize(error)}")
            raise


@contextlib.contextmanager
def before_ending(listener: Listener) -> Iterator[None]:
    """Call the bound method `listener`, from another thread, if the watchdog ends the process."""
    reference = weakref.WeakMethod(listener)
    _listeners.append(reference)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            _listeners.remove(reference)


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    """Replace the error of a collective operation with one that says what the other ranks did."""
    try:
        yield
    except RuntimeError as error:
        text, watchdog = str(error), _current
        is_of_collective = _OF_COLLECTIVE.search(text) and not isinstance(error, RunError)
        if not (is_of_collective and watchdog and watchdog.store):
            raise
        if _TIMED_OUT.search(text):
            watchdog.gave_up_at = "".join(traceback.format_tb(error.__traceback__, -_FRAMES_SHOWN))
            raise watchdog.describe_hang(
                f"hung for longer than DISTRIBUTED.TIMEOUT. Rank {dist.get_rank()} gave up "
                "waiting. If the work there is just slow, raise that key."
            ) from error
        if _CUT_OFF.search(text):
            unknown = "Another rank has gone. It failed or was killed, or its machine is down."
            raise PeerLost(watchdog.alarm or f"{unknown} ({text.splitlines()[0][:300]})") from error
        raise


@contextlib.contextmanager
def _running(report: Listener | None) -> Iterator["_Watchdog"]:
    global _current
    earlier, watchdog = _current, _Watchdog(report)
    _current = watchdog
    try:
        yield watchdog
    finally:
        _current = earlier
        watchdog.close()


class _Watchdog:
    """Watches the thread that creates it.

    Time is counted in ticks and not read from a clock, so that a suspended job does not seem idle.
    """

    def __init__(self, report: Listener | None) -> None:
        self.timeout = 0.0
        self.ticks_without_step = self._idle_ticks = 0
        self.alarm = self.gave_up_at = ""
        self._is_active = False
        self._report = report
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._watched = threading.get_ident()
        self._closing = threading.Event()
        self.store = job_store()
        self._watcher = _start(self._watch)
        # The store has its own thread, because a call to it blocks while its host is frozen.
        self._exchanger = _start(self._exchange)

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._exchanger.join(_TICK_S)

    def raise_alarm(self, cause: str) -> dict[int, str]:
        """Tell all ranks that the job must end, and return the stacks that they send in time."""
        stacks = {self._rank: self._stack()}
        size, deadline = dist.get_world_size(), time.monotonic() + _ANSWER_S

        def collect(store: dist.Store) -> None:
            with contextlib.suppress(RuntimeError):
                store.compare_set("alarm", "", cause)  # The first cause stays.
                store.set(f"stack/{self._rank}", stacks[self._rank])
                while len(stacks) < size and time.monotonic() < deadline:
                    time.sleep(0.05)
                    for rank in set(range(size)) - set(stacks):
                        if store.check([f"stack/{rank}"]):
                            stacks[rank] = store.get(f"stack/{rank}").decode()

        if self.store:
            _start(functools.partial(collect, self.store)).join(_ANSWER_S)
        return dict(stacks)

    def describe_hang(self, verdict: str) -> Hang:
        """Raise the alarm, and describe where each rank is. `verdict` follows the ranks' names."""
        if not self.store:
            return Hang(f"The run {verdict}\nIt is here{self._stack()}")
        stacks, everyone = self.raise_alarm(f"The job {verdict}"), range(dist.get_world_size())
        suspects = [rank for rank in everyone if not stacks.get(rank, "").startswith(_WAITING)]
        lines = [f"{name_ranks(suspects).capitalize() if suspects else 'The job'} {verdict}"]
        ranks_at = collections.defaultdict(list)
        for rank in everyone:
            ranks_at[stacks.get(rank)].append(rank)
        silent = ranks_at.pop(None, [])
        lines += [f"The stack of {name_ranks(ranks)}{stack}" for stack, ranks in ranks_at.items()]
        if silent:
            causes = "paused, cut off, or holding Python's lock"
            lines.append(f"No answer from {name_ranks(silent)}: {causes}.")
        return Hang("\n".join(lines), silent)

    def _frames(self) -> list[FrameType]:
        """Return the watched thread's stack, innermost frame first."""
        return [frame for frame, _ in traceback.walk_stack(sys._current_frames()[self._watched])]

    def _is_in(self, *files: str) -> bool:
        return any(file in frame.f_code.co_filename for frame in self._frames() for file in files)

    def _is_waiting(self) -> bool:
        return bool(self.gave_up_at) or self._is_in("distributed_c10d.py")

    def _stack(self) -> str:
        """Return the end of a heading that says whether this rank waits, and then its stack."""
        lines = self.gave_up_at or "".join(traceback.format_stack(self._frames()[0], _FRAMES_SHOWN))
        return f"{_WAITING if self._is_waiting() else ''}:\n{lines.rstrip()}"

    def _exchange(self) -> None:
        if not self.store:
            return
        try:
            # Use a new connection, because the main thread may be blocked on the shared one.
            store = self.store = self.store.clone()
            count = 0
            while not self._closing.wait(_TICK_S):
                is_active, self._is_active = self._is_active, False
                earlier, count = count, store.add("activity", int(is_active))
                if count != earlier:
                    self._idle_ticks = 0
                if store.check(["alarm"]):
                    self.alarm = store.get("alarm").decode()
                    store.set(f"stack/{self._rank}", self._stack())
                    return
        except RuntimeError:
            # A lost store is a failure only under `launch`, which keeps the store's host alive
            # until every rank is done.
            if self._report:
                self.alarm = "Rank 0 has gone, or the way to its machine."

    def _watch(self) -> None:
        activity = Activity()
        while not self._closing.wait(_TICK_S):
            self.ticks_without_step += 1
            self._idle_ticks += 1
            ticks, limit = self.ticks_without_step, round(self.timeout / _TICK_S)
            # Looking for activity is slow, so it is done only ten times in each timeout.
            period = max(limit // 10, 1)
            if ticks <= period or not limit or (ticks % period == 0 and self._is_working(activity)):
                self._idle_ticks, self._is_active = 0, True
            if ticks == limit and not (self._is_waiting() or self._is_in(*_DEBUGGERS)):
                who = f"rank {self._rank}" if self.store else "the run"
                note = f"note: {who} has finished no step for {self.timeout:g} s, and is here"
                _start(functools.partial(tell, note + self._stack())).join(_ANSWER_S)
            if hasattr(sys, "ps1") or "ipykernel" in sys.modules:
                continue  # At a prompt or in a notebook, the user has state to lose.
            if self.alarm and not self._closing.wait(_GRACE_S):
                self._end(PeerLost(self.alarm))
            if self._idle_ticks >= 3 * limit > 0:
                verdict = (
                    f"hung: for {3 * self.timeout:g} s, three times DISTRIBUTED.TIMEOUT, nothing "
                    "computed, read or wrote. If it was right to wait so long, raise that key."
                )
                self._end(self.describe_hang(verdict))

    def _is_working(self, activity: Activity) -> bool:
        # In a process group that the script made itself, the other ranks' activity is unknown.
        waits_for_unknown = not self.store and self._is_waiting()
        return waits_for_unknown or activity.has_moved(self._frames()) or self._is_in(*_DEBUGGERS)

    def _end(self, error: RunError) -> None:
        listeners = [reference() for reference in _listeners]
        listeners.append(self._report or (lambda error: tell(f"error: {error}")))
        for listener in filter(None, listeners):
            # Limit the time, because the terminal or the disk may be what is stuck.
            _start(functools.partial(listener, error)).join(_ANSWER_S)
        os._exit(EXIT_FAILED)


def _start(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, name=WATCHDOG_THREAD, daemon=True)
    thread.start()
    return thread
