"""Starting one machine's ranks, passing signals on to them, and ending them all when one fails."""

import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist

from toolkit.runs.status import StatusFile
from toolkit.utils import Preempted, RunError, UserError, comm, signals
from toolkit.utils.errors import EXIT_PREEMPTED, EXIT_USER_ERROR, describe_failure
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

_pipes: list[Connection] = []  # In a rank that `run_ranks` started, the pipe to its launcher.
os.register_at_fork(after_in_child=_pipes.clear)


def record_failures_in(status_file: StatusFile | None) -> None:
    """Name the file in which the watchdog records a hang, and the launcher this rank's death."""
    watchdog.status_file = status_file
    for pipe in _pipes:
        pipe.send({"status_file": status_file})


@dataclass
class _Rank:
    """What the launcher knows of a rank. The rank sends changes to these fields through its pipe.

    Attributes:
        ended: when the rank's work ended.
        error: what the launcher is to raise for this rank, unless the work was done.
        death: how the process ended, if it could not report that.
    """

    number: int
    process: multiprocessing.Process
    pipe: Connection
    status_file: StatusFile | None = None
    ended: float = math.inf
    error: BaseException | None = None
    death: str = ""

    def poll(self) -> bool:
        """Read the rank's messages, and return whether its work has ended."""
        code = self.process.exitcode  # Read this first, so that no last message is missed.
        with suppress(EOFError, OSError):
            while self.ended == math.inf and self.pipe.poll():
                vars(self).update(self.pipe.recv())
        if self.ended == math.inf and code is not None:
            # A death comes before any report of the other ranks that it caused.
            self.death = signals.describe_exit(code)
            self.ended = 0
            self.error = RunError(f"Rank {self.number} failed first: the process {self.death}.")
        return self.ended < math.inf

    def precedence(self) -> tuple[bool, bool, bool, float]:
        """Order the ranks: a failure's cause, its consequences, stops, and those with no error."""
        is_stop = isinstance(self.error, Preempted)
        return not self.error, is_stop, isinstance(self.error, watchdog.PeerLost), self.ended


def run_ranks(
    work: Callable[[], object], infos: list[RankInfo], start_method: str, timeout: Timeout
) -> None:
    """Call `work` in a process for each rank. Raise the first failure, or Preempted."""
    context: Any = multiprocessing.get_context(start_method)
    ranks: list[_Rank] = []
    try:
        with signals.blocked_in_children(start_method):
            for info in infos:
                receiver, sender = context.Pipe(duplex=False)
                with sender:
                    process = context.Process(
                        target=_run_rank, args=(work, info, timeout, sender, os.getpid())
                    )
                    process.start()
                ranks.append(_Rank(info.rank, process, receiver))
        _supervise(ranks)
    finally:
        for rank in ranks:
            rank.process.kill()
            rank.process.join()
        for rank in reversed(ranks):  # Of several deaths, the lowest rank's is recorded last.
            if rank.death and rank.status_file:
                rank.status_file.fail(f"Rank {rank.number} {rank.death}.", rank.number, True)


def _supervise(ranks: list[_Rank]) -> None:
    """Wait until all ranks have ended or one has failed, and pass a stop signal on to them."""
    forwarded = False
    deadline = math.inf
    while True:
        working = [rank for rank in ranks if not rank.poll()]
        alive = [rank.process for rank in ranks if rank.process.is_alive()]
        error = min(ranks, key=_Rank.precedence).error
        if isinstance(error, Exception):
            deadline = min(deadline, time.monotonic() + _GRACE_S)
            if not working or time.monotonic() > deadline:
                break
        elif not (working or alive):
            break
        # A rank that was stopped before the ranks met could not tell the others.
        if (signals.stop_requested() or isinstance(error, Preempted)) and not forwarded:
            forwarded = True
            for process in alive:
                process.terminate()
        wait([process.sentinel for process in alive], _POLL_S)
    for rank in working:
        pid = rank.process.pid
        if isinstance(error, watchdog.Hang) and rank.number in error.silent and pid:
            tell(f"The threads of rank {rank.number}:")
            os.kill(pid, _SHOW_STACK)
            os.kill(pid, signal.SIGCONT)
            time.sleep(_POLL_S * 3)
    if error:
        raise error


def _run_rank(
    work: Callable[[], object], info: RankInfo, timeout: Timeout, pipe: Connection, parent: int
) -> None:
    def report(error: BaseException | None) -> None:
        pipe.send({"error": error and _for_launcher(error, info.rank), "ended": time.monotonic()})

    _pipes.append(pipe)
    signals.die_with_parent(parent)
    with suppress(ValueError, OSError):  # Standard error may not be a real file.
        faulthandler.register(_SHOW_STACK, file=2)
    with signals.deferred():
        signals.leave_ctrl_c_to_launcher()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        # New threads inherit this mask, so the signal will stop the main thread where it is.
        signal.pthread_sigmask(signal.SIG_BLOCK, [_SHOW_STACK])
        try:
            join(info, timeout)
            # On one machine, the launcher ends the other ranks.
            with watchdog.watching(0, report, tell_others=info.local_size < info.world_size):
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [_SHOW_STACK])
                work()
                comm.wait_for_all()
        except BaseException as error:
            report(error)
            sys.stdout.flush()
            os._exit(1)  # A normal exit could wait for ever for another rank.
        report(None)
        dist.destroy_process_group()


def _for_launcher(error: BaseException, rank: int) -> BaseException | None:
    """Return what the launcher is to raise, because the error itself may not be picklable."""
    if isinstance(error, watchdog.Hang | watchdog.PeerLost):
        return error
    status: object
    status, text = describe_failure(error)
    text = text.removeprefix("error: ")
    if isinstance(error, SystemExit):
        status = error.code
        text = f"it exited with {error.code}."
    if status == EXIT_PREEMPTED:
        return Preempted(text)
    if status == EXIT_USER_ERROR:
        return UserError(text)
    return RunError(f"Rank {rank} failed first: {text}") if status else None
