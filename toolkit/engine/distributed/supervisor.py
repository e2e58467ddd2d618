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

from .rendezvous import Place, join

_POLL_S = 0.1
_GRACE_S = 1.0  # for the other ranks' reports, so that the cause can be told from its echoes


@dataclasses.dataclass
class _Report:
    status: int
    text: str
    time: float = dataclasses.field(default_factory=time.monotonic)


@dataclasses.dataclass
class _Rank:
    number: int
    process: Any
    pipe: Connection
    report: _Report | None = None

    def poll(self) -> None:
        ended = self.process.exitcode is not None
        if self.report is None and self.pipe.poll():
            with contextlib.suppress(EOFError):
                self.report = self.pipe.recv()
        if self.report is None and ended:
            code = self.process.exitcode
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            cure = " (the kernel does that when memory runs out)" if code == -signal.SIGKILL else ""
            self.report = _Report(EXIT_FAILED, f"error: the process {how}{cure}.", time=0.0)

    @property
    def failed(self) -> bool:
        return self.report is not None and self.report.status not in (0, EXIT_PREEMPTED)


def run_ranks(
    function: Callable[..., Any], args: Sequence[Any], places: Sequence[Place], start_method: str
) -> None:
    """Run `function(*args)` in a process for each place, and raise what the job ended with."""
    context: Any = multiprocessing.get_context(start_method)
    if start_method != "fork":
        multiprocessing.resource_tracker.ensure_running()  # starting it would unblock the signals
    ranks: list[_Rank] = []
    sys.stdout.flush()
    try:
        # Blocked signals wait, across fork and exec, until a rank has its handlers.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
        try:
            for place in places:
                receiver, sender = context.Pipe(duplex=False)
                arguments = (function, args, place, sender, os.getpid())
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
        if signals.stop_requested() and not forwarded:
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
    number, first = min(failures, key=lambda entry: entry[1].time)
    text = first.text.removeprefix("error: ")
    if first.status == EXIT_USER_ERROR:
        raise UserError(text)
    silent = [rank for rank in ranks if rank.report is None]
    if silent and "timed out" in text.lower():
        for rank in silent:
            print(f"Rank {rank.number} is stuck here:", file=sys.stderr, flush=True)
            os.kill(rank.process.pid, signal.SIGUSR2)
            time.sleep(_POLL_S * 3)
        raise RunError(
            f"Rank {', '.join(str(rank.number) for rank in silent)} hung for longer than "
            f"DISTRIBUTED.TIMEOUT. Rank {number} gave up waiting: {text.splitlines()[-1]}"
        )
    raise RunError(f"Rank {number} failed first: {text}")


def _rank(
    function: Callable[..., Any], args: Sequence[Any], place: Place, pipe: Connection, parent: int
) -> None:
    signals.die_with_parent(parent)
    with contextlib.suppress(ValueError, OSError):  # standard error may not be a real file
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
    with signals.deferred():
        for number in signals.STOP_SIGNALS:
            signal.signal(number, signals.record)  # it is the launcher that counts the Ctrl-Cs
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        try:
            join(place)
            function(*args)
            comm.wait_for_all()
            report = _Report(0, "")
        except SystemExit as error:
            code = error.code if isinstance(error.code, int) else int(bool(error.code))
            report = _Report(code, f"it exited with {error.code}.")
        except BaseException as error:
            report = _Report(*describe_failure(error))
        pipe.send(report)
        if report.status == 0:
            dist.destroy_process_group()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
    if report.status:
        os._exit(report.status)  # an orderly exit could wait for ever on a peer
