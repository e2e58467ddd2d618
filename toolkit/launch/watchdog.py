"""Ending a stuck job with a report of every rank's stack, and ending all ranks when one fails.

A job is stuck if a rank waits for the others for `DISTRIBUTED.TIMEOUT`, or if no rank shows any
activity for three times as long. A job that is only slow gets a note, and keeps running.
"""

import collections
import contextlib
import functools
import os
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from toolkit.utils import comm
from toolkit.utils.errors import EXIT_FAILED, RunError, summarize
from toolkit.utils.output import tell

from .activity import CAN_SEE_WORK, OWN_THREADS, Activity, format_frames
from .intercom import Intercom

_IDLE_TIMEOUTS = 3
_TICK_S = 1.0
_LOOKS_PER_TIMEOUT = 10
_GRACE_S = 8.0  # for a rank to fail by itself, and for the one that raised the alarm to report
_OUTPUT_S = 5.0

_OF_COLLECTIVE = re.compile(r"gloo/|ProcessGroup|NCCL")
_TIMED_OUT = re.compile(r"timed out|timeout", re.IGNORECASE)
_CUT_OFF = re.compile(r"(closed|reset) by peer|broken pipe|socket closed", re.IGNORECASE)


class Hang(RunError):
    """The job is stuck. `silent` lists the ranks that gave no answer, and will not exit unaided."""

    def __init__(self, text: str, silent: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.silent = list(silent)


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
    if _current is not None:
        _current.beats += 1


@contextlib.contextmanager
def watching(timeout: float) -> Iterator[None]:
    """End this process if the job gets stuck in the block. `timeout` is in seconds; calls nest."""
    with _running() as watchdog:
        earlier, watchdog.timeout = watchdog.timeout, timeout
        beat()
        try:
            with explaining():
                yield
        finally:
            watchdog.timeout = earlier


@contextlib.contextmanager
def guarding_rank(farewell: Listener, others_need_telling: bool = True) -> Iterator[None]:
    """Wrap a rank's whole work, so that a failure on any rank ends all the others.

    Args:
        farewell: called with the error if the watchdog has to end this process.
        others_need_telling: False if a launcher ends the other ranks, so no alarm is needed.
    """
    with _running(farewell) as watchdog:
        try:
            with explaining():
                yield
        except (Exception, SystemExit) as error:
            failed = not isinstance(error, SystemExit) or error.code
            if failed and others_need_telling and watchdog.intercom and not isinstance(error, Hang):
                cause = f"Rank {watchdog.intercom.rank} failed first: {summarize(error)}"
                watchdog.intercom.raise_alarm(cause)
            raise


@contextlib.contextmanager
def before_ending(listener: Listener) -> Iterator[None]:
    """Call the bound method `listener`, from another thread, if the watchdog ends the process."""
    _listeners.append(reference := weakref.WeakMethod(listener))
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
        if isinstance(error, RunError) or not (watchdog and watchdog.intercom):
            raise
        if _OF_COLLECTIVE.search(text) and _TIMED_OUT.search(text):
            watchdog.gave_up_at = format_frames(traceback.extract_tb(error.__traceback__))
            waited = (
                f"Rank {watchdog.intercom.rank} gave up waiting. If the work there is just slow"
            )
            verdict = f"hung for longer than DISTRIBUTED.TIMEOUT. {waited}, raise that key."
            raise watchdog.investigate(verdict) from error
        if _OF_COLLECTIVE.search(text) and _CUT_OFF.search(text):
            unknown = "Another rank has gone. It failed or was killed, or its machine is down."
            detail = text.partition("\n")[0][:300]
            raise PeerLost(watchdog.intercom.alarm or f"{unknown} ({detail})") from error
        raise


@contextlib.contextmanager
def _running(farewell: Listener | None = None) -> Iterator["_Watchdog"]:
    global _current
    if _current is not None and farewell is None:
        yield _current
        return
    earlier, _current = _current, (watchdog := _Watchdog(farewell))
    try:
        yield watchdog
    finally:
        _current = earlier
        watchdog.close()


class _Watchdog:
    """Watches the thread that creates it, from a thread of its own."""

    def __init__(self, farewell: Listener | None) -> None:
        self.timeout, self.beats, self.gave_up_at = 0.0, 0, ""
        self._farewell = farewell
        self._activity = Activity(threading.get_ident())
        self.intercom = None
        if comm.get_world_size() > 1:
            self.intercom = Intercom(self._whereabouts, is_new=farewell is not None)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=OWN_THREADS, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        if self.intercom:
            self.intercom.close()

    def investigate(self, verdict: str) -> Hang:
        """Raise the alarm, and describe where each rank is. `verdict` follows the ranks' names."""
        if self.intercom is None:
            return Hang(f"The run {verdict}\nIt is here:\n{self._activity.stack()}")
        answers = self.intercom.raise_alarm(f"The job {verdict}")
        answers.setdefault(self.intercom.rank, self._whereabouts())
        return _describe(verdict, answers, self.intercom.size)

    def _whereabouts(self) -> tuple[bool, str]:
        if self.gave_up_at:
            return True, self.gave_up_at
        return self._activity.is_waiting_for_ranks(), self._activity.stack()

    def _run(self) -> None:
        # Count ticks instead of reading the clock, so that time spent suspended is not idle time.
        beats = life = -1
        without_step = without_life = since_look = 0.0
        while not self._closing.wait(_TICK_S):
            self._heed_alarm()
            without_step, without_life = without_step + _TICK_S, without_life + _TICK_S
            since_look, timeout = since_look + _TICK_S, self.timeout
            if self.beats != beats:
                beats, without_step = self.beats, 0.0
                self._activity.reset()
            is_due = since_look >= timeout / _LOOKS_PER_TIMEOUT
            if not timeout or (is_due and self._is_alive(without_step)):
                without_life = 0.0
                if self.intercom:
                    self.intercom.report_life()
            since_look = 0.0 if is_due else since_look
            if self.intercom and self.intercom.life != life:
                life, without_life = self.intercom.life, 0.0
            if without_step - _TICK_S < timeout <= without_step and timeout:
                self._note_slowness()
            if without_life >= _IDLE_TIMEOUTS * timeout > 0 and _may_end_process():
                self._end_idle_job(without_life)

    def _is_alive(self, without_step: float) -> bool:
        if without_step < self.timeout / _LOOKS_PER_TIMEOUT or not CAN_SEE_WORK:
            return True
        return self._activity.has_moved() or self._activity.is_in_debugger()

    def _note_slowness(self) -> None:
        if self._activity.is_waiting_for_ranks() or self._activity.is_in_debugger():
            return
        who = f"rank {self.intercom.rank}" if self.intercom else "the run"
        text = f"note: {who} has finished no step for {self.timeout:g} s, and is here:"
        _attempt(lambda: tell(f"{text}\n{self._activity.stack()}"))

    def _heed_alarm(self) -> None:
        if self.intercom is None or not _may_end_process():
            return
        # A lost store is a failure only under `launch`, which keeps the store's host alive until
        # every rank is done.
        is_cut = self.intercom.is_cut and self._farewell and dist.is_initialized()
        cause = self.intercom.alarm or (is_cut and "Rank 0 has gone, or the way to its machine.")
        if cause and not self._closing.wait(_GRACE_S):
            self._end(PeerLost(cause))

    def _end_idle_job(self, seconds: float) -> None:
        hang = self.investigate(
            f"hung: for {seconds:g} s, three times DISTRIBUTED.TIMEOUT, nothing computed, read or "
            "wrote. If it was right to wait so long, raise that key."
        )
        self._end(hang)

    def _end(self, error: RunError) -> None:
        farewell = self._farewell or (lambda error: tell(f"error: {error}"))
        for listener in filter(None, [*(reference() for reference in _listeners), farewell]):
            _attempt(functools.partial(listener, error))
        os._exit(EXIT_FAILED)


def _may_end_process() -> bool:
    """False at a prompt or in a notebook, where the user can interrupt and has state to lose."""
    return not (hasattr(sys, "ps1") or "ipykernel" in sys.modules)


def _attempt(work: Callable[[], object]) -> None:
    """Run `work` with a time limit, because the terminal or the disk may be what is stuck."""
    thread = threading.Thread(target=work, name=f"{OWN_THREADS} output", daemon=True)
    thread.start()
    thread.join(_OUTPUT_S)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return text such as `rank 3` or `ranks 1, 2 and 3`."""
    *others, last = [*map(str, ranks[:8]), *([f"{len(ranks) - 8} more"] if ranks[8:] else [])]
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _describe(verdict: str, answers: Mapping[int, Any], size: int) -> Hang:
    silent = [rank for rank in range(size) if rank not in answers]
    suspects = sorted(silent + [rank for rank, (waits, _) in answers.items() if not waits])
    lines = [f"{name_ranks(suspects).capitalize() if suspects else 'The job'} {verdict}"]
    ranks_at = collections.defaultdict(list)
    for rank, (waits, stack) in sorted(answers.items()):
        ranks_at[waits, stack].append(rank)
    for (waits, stack), ranks in sorted(ranks_at.items()):
        lines += [f"The stack of {name_ranks(ranks)}{', waiting' if waits else ''}:\n{stack}"]
    if silent:
        lines += [
            f"No answer from {name_ranks(silent)}: paused, cut off, or holding Python's lock."
        ]
    return Hang("\n".join(lines), silent)
