"""Starting one machine's ranks, passing signals on to them, and ending them all when one fails."""

import contextlib
import dataclasses
import faulthandler
import math
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import Process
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
from .environment import RankInfo
from .rendezvous import Timeout, join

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
    """How a rank ended. The error itself is not sent, because it may not be picklable."""

    status: int
    text: str
    kind: type[RunError] | None = None  # Set for the watchdog's errors, which name the ranks.
    silent: Sequence[int] = ()
    time: float = dataclasses.field(default_factory=time.monotonic)

    @classmethod
    def of(cls, error: BaseException) -> "_Report":
        report = cls(*describe_failure(error))
        if isinstance(error, watchdog.Hang):
            report.kind, report.silent = watchdog.Hang, error.silent
        elif isinstance(error, watchdog.PeerLost):
            report.kind = watchdog.PeerLost
        return report

    @property
    def failed(self) -> bool:
        return self.status not in (0, EXIT_PREEMPTED)


@dataclasses.dataclass
class _Rank:
    number: int
    process: Process
    pipe: Connection
    report: _Report | None = None
    recorder: Recorder | None = None
    death: str = ""  # How the process ended, if it sent no report.

    def poll(self) -> None:
        code = self.process.exitcode  # Read this first, so that no last message is missed.
        with contextlib.suppress(EOFError, OSError):
            while self.report is None and self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, _Report):
                    self.report = message
                else:
                    self.recorder = message
        if self.report is None and code is not None:
            self.death = signals.describe_exit(code)
            # A death comes before any report of the other ranks that it caused.
            self.report = _Report(EXIT_FAILED, f"the process {self.death}.", time=0.0)


def run_ranks(
    function: Callable[..., Any],
    args: Sequence[Any],
    infos: Sequence[RankInfo],
    start_method: str,
    timeout: Timeout,
) -> None:
    """Run `function(*args)` in a process for each rank. Raise the first failure, or Preempted."""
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
            for info in infos:
                receiver, sender = context.Pipe(duplex=False)
                arguments = (function, args, info, timeout, sender, os.getpid())
                process = context.Process(target=_run_rank, args=arguments)
                process.start()
                ranks.append(_Rank(info.rank, process, receiver))
                sender.close()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)
        _wait_for(ranks)
        _raise_outcome(ranks)
    finally:
        for rank in ranks:
            rank.process.kill()
            rank.process.join()
        dead = next((rank for rank in ranks if rank.death), None)
        if dead and dead.recorder:
            with contextlib.suppress(RunError):  # The failure may be that the disk is full.
                dead.recorder(f"Rank {dead.number} {dead.death}.", dead.number)


def _wait_for(ranks: list[_Rank]) -> None:
    """Wait until all ranks have ended or one has failed, and pass a stop signal on to them."""
    forwarded, deadline = False, math.inf
    while time.monotonic() < deadline:
        for rank in ranks:
            rank.poll()
        reports = [rank.report for rank in ranks if rank.report]
        alive = [rank.process for rank in ranks if rank.process.is_alive()]
        failed = any(report.failed for report in reports)
        if len(reports) == len(ranks) and (failed or not alive):
            return
        if failed:
            deadline = min(deadline, time.monotonic() + _GRACE_S)
        # A rank that was stopped before the ranks met could not tell the others.
        has_left = any(report.status == EXIT_PREEMPTED for report in reports)
        if (signals.stop_requested() or has_left) and not forwarded:
            forwarded = True
            for process in alive:
                process.terminate()
        wait([process.sentinel for process in alive], _POLL_S)


def _raise_outcome(ranks: list[_Rank]) -> None:
    reports = {rank.number: rank.report for rank in ranks if rank.report}
    failed = [number for number, report in reports.items() if report.failed]
    if not failed:
        for report in reports.values():
            if report.status == EXIT_PREEMPTED:
                raise Preempted(report.text)
        return
    number = min(failed, key=lambda n: (reports[n].kind is watchdog.PeerLost, reports[n].time))
    first = reports[number]
    text = first.text.removeprefix("error: ")
    if first.status == EXIT_USER_ERROR:
        raise UserError(text)
    for rank in ranks:
        if rank.number in first.silent and rank.report is None and rank.process.pid:
            tell(f"The threads of rank {rank.number}:")
            os.kill(rank.process.pid, _SHOW_STACK)
            os.kill(rank.process.pid, signal.SIGCONT)
            time.sleep(_POLL_S * 3)
    raise RunError(text if first.kind else f"Rank {number} failed first: {text}")


def _run_rank(
    function: Callable[..., Any],
    args: Sequence[Any],
    info: RankInfo,
    timeout: Timeout,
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
            # New threads inherit this mask, so the signal will stop the main thread where it is.
            signal.pthread_sigmask(signal.SIG_BLOCK, [_SHOW_STACK])
            join(info, timeout)
            # On one machine, the launcher ends the other ranks.
            with watchdog.guarding_rank(
                lambda error: pipe.send(_Report.of(error)),
                tell_others=info.local_size < info.world_size,
            ):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [_SHOW_STACK])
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
