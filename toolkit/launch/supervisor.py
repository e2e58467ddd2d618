"""Starting one machine's ranks, passing signals on to them, and ending them all when one fails."""

import contextlib
import dataclasses
import faulthandler
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist

from toolkit.utils import UserError, comm, signals
from toolkit.utils.errors import (
    EXIT_FAILED,
    EXIT_PREEMPTED,
    EXIT_USER_ERROR,
    Preempted,
    RunError,
    describe_failure,
)
from toolkit.utils.output import tell

from . import watchdog
from .place import Place
from .rendezvous import Patience, join

_POLL_S = 0.1
# After a failure, wait this long for the other ranks' reports, to tell the cause from its
# consequences.
_GRACE_S = 1.0
# faulthandler handles this signal in C, so it works even if a rank's watchdog cannot run.
_SHOW_STACK = signal.SIGURG

Recorder = Callable[[str, int], None]

_launcher: tuple[int, Connection] | None = None  # in a rank: its own pid, and its pipe


def if_this_rank_dies(recorder: Recorder | None) -> None:
    """Have the launcher, if any, call the picklable `recorder(cause, rank)` if this rank dies."""
    if _launcher is not None and _launcher[0] == os.getpid():
        _launcher[1].send(recorder)


@dataclasses.dataclass
class _Report:
    status: int
    text: str
    time: float = dataclasses.field(default_factory=time.monotonic)
    silent: Sequence[int] = ()
    is_hang: bool = False
    is_echo: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "_Report":
        if isinstance(error, watchdog.Hang):
            return cls(*describe_failure(error), silent=error.silent, is_hang=True)
        return cls(*describe_failure(error), is_echo=isinstance(error, watchdog.PeerLost))


@dataclasses.dataclass
class _Rank:
    number: int
    process: Any
    pipe: Connection
    report: _Report | None = None
    recorder: Recorder | None = None
    death: str = ""

    def poll(self) -> None:
        ended = self.process.exitcode is not None
        with contextlib.suppress(EOFError, OSError):
            while self.report is None and self.pipe.poll():
                if isinstance(message := self.pipe.recv(), _Report):
                    self.report = message
                else:
                    self.recorder = message
        if self.report is None and ended:
            code = self.process.exitcode
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            cure = " (the kernel does that when memory runs out)" if code == -signal.SIGKILL else ""
            self.death = f"the process {how}{cure}."
            self.report = _Report(EXIT_FAILED, f"error: {self.death}", time=0.0)

    @property
    def failed(self) -> bool:
        return self.report is not None and self.report.status not in (0, EXIT_PREEMPTED)


def run_ranks(
    function: Callable[..., Any],
    args: Sequence[Any],
    places: Sequence[Place],
    start_method: str,
    patience: Patience,
) -> None:
    """Run `function(*args)` in a process for each place. Raise the first failure, or Preempted."""
    context: Any = multiprocessing.get_context(start_method)
    if start_method != "fork":
        # Start the resource tracker now, because starting it later would unblock the signals.
        multiprocessing.resource_tracker.ensure_running()
    ranks: list[_Rank] = []
    sys.stdout.flush()
    try:
        # Block the stop signals. They stay pending, across fork and exec, until a rank has
        # installed its handlers.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        try:
            for place in places:
                receiver, sender = context.Pipe(duplex=False)
                arguments = (function, args, place, patience, sender, os.getpid())
                ranks.append(
                    _Rank(place.rank, context.Process(target=_rank, args=arguments), receiver)
                )
                ranks[-1].process.start()
                sender.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        _watch(ranks)
        _raise_outcome(ranks)
    finally:
        for rank in ranks:
            if rank.process.pid is not None:
                rank.process.kill()
                rank.process.join()
        for rank in [rank for rank in ranks if rank.death][:1]:
            # The failure may be that the disk cannot be written.
            with contextlib.suppress(RunError):
                if rank.recorder is not None:
                    rank.recorder(
                        rank.death.replace("the process", f"Rank {rank.number}"), rank.number
                    )


def _watch(ranks: list[_Rank]) -> None:
    forwarded, deadline = False, float("inf")
    while time.monotonic() < deadline:
        for rank in ranks:
            rank.poll()
        alive = [rank for rank in ranks if rank.process.exitcode is None]
        if any(rank.failed for rank in ranks):
            deadline = min(deadline, time.monotonic() + _GRACE_S)
            alive = [rank for rank in ranks if rank.report is None]
        if not alive and all(rank.report for rank in ranks):
            return
        # A rank that was stopped before the ranks met could not tell the others.
        has_left = any(rank.report and rank.report.status == EXIT_PREEMPTED for rank in ranks)
        if (signals.stop_requested() or has_left) and not forwarded:
            forwarded = True
            for rank in alive:
                rank.process.terminate()
        wait([rank.process.sentinel for rank in alive], _POLL_S)


def _raise_outcome(ranks: list[_Rank]) -> None:
    reports = [(rank.number, rank.report) for rank in ranks if rank.report]
    failures = [entry for entry in reports if entry[1].status not in (0, EXIT_PREEMPTED)]
    if not failures:
        for _, report in reports:
            if report.status == EXIT_PREEMPTED:
                raise Preempted(report.text)
        return
    number, first = min(failures, key=lambda entry: (entry[1].is_echo, entry[1].time))
    text = first.text.removeprefix("error: ")
    if first.status == EXIT_USER_ERROR:
        raise UserError(text)
    for rank in ranks:
        if rank.number in first.silent and rank.report is None:
            tell(f"The threads of rank {rank.number}:")
            os.kill(rank.process.pid, _SHOW_STACK)
            os.kill(rank.process.pid, signal.SIGCONT)
            time.sleep(_POLL_S * 3)
    raise RunError(
        text if first.is_echo or first.is_hang else f"Rank {number} failed first: {text}"
    )


def _rank(
    function: Callable[..., Any],
    args: Sequence[Any],
    place: Place,
    patience: Patience,
    pipe: Connection,
    parent: int,
) -> None:
    global _launcher
    _launcher = os.getpid(), pipe
    signals.die_with_parent(parent)
    with contextlib.suppress(ValueError, OSError):  # standard error may not be a real file
        faulthandler.register(_SHOW_STACK, file=2, all_threads=True)
    with signals.deferred():
        signals.leave_ctrl_c_to_launcher()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        try:
            join(place, patience)
            # On one machine, the launcher ends the other ranks.
            with watchdog.guarding_rank(
                lambda error: pipe.send(_Report.of(error)),
                others_need_telling=place.local_size < place.world_size,
            ):
                function(*args)
                comm.wait_for_all()
            report = _Report(0, "")
        except SystemExit as error:
            code = error.code if isinstance(error.code, int) else int(bool(error.code))
            report = _Report(code, f"it exited with {error.code}.")
        except BaseException as error:
            report = _Report.of(error)
        pipe.send(report)
        if report.status == 0:
            dist.destroy_process_group()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
    if report.status:
        os._exit(report.status)  # A normal exit could wait for ever for another rank.
