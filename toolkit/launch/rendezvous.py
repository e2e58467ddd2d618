"""Joining a job. The wait for the other ranks is logged, has a limit, and ends on a signal.

The ranks meet in one of torch's stores, and each start has a `PrefixStore` of its own there. That
is needed because torchrun keeps its store across restarts, and because the commands of one srun
share an address. torchrun's restart count cannot be the prefix, since it differs between machines.
"""

import atexit
import json
import math
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from toolkit.utils import Preempted, RunError, UserError, comm, device, signals
from toolkit.utils.output import tell

from .environment import RankInfo, rank_from_environment

Timeout = float | Callable[[], float]
"""The seconds to wait for the other ranks, or a function that returns that number.

The function is called only if the ranks have not met within a few seconds.
"""

DEFAULT_TIMEOUT_S = 1800.0

_FIRST_NOTE_S = 5.0
_NOTE_PERIOD_S = 60.0
_GRACE_S = 2.0  # For ranks to meet and stop together after a signal, or to read a refusal.
_POLL_S = 0.05
_CONNECT_S = 20
_NETWORK_CURE = (
    "Check that no rank has died, and name an interface that joins the machines in "
    "GLOO_SOCKET_IFNAME."
)

# The store of this start, by the process group that `join` made from it.
job_stores: dict[object, dist.Store] = {}


def name_ranks(ranks: list[int]) -> str:
    """Return text such as `rank 3` or `ranks 1, 2 and 3`."""
    names = list(map(str, ranks))
    if len(ranks) > 8:
        names[8:] = [f"{len(ranks) - 8} more"]
    *others, last = names
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def join_job_from_environment() -> None:
    """Join the job of torchrun or srun, if there is one, and stay in it until the process exits."""
    if not dist.is_initialized() and (info := rank_from_environment()):
        join(info)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def join(info: RankInfo, timeout: Timeout = DEFAULT_TIMEOUT_S) -> None:
    """Initialise `torch.distributed`, with NCCL for GPU tensors and gloo for all others.

    Raises:
        UserError: if the ranks disagree about the job, or do not all arrive in time.
        RunError: if the ranks meet, but cannot connect to each other.
        Preempted: if a stop signal arrives first.
    """
    info.export()
    if info.local_size == info.world_size and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rendezvous = _Rendezvous(info)
    rendezvous.start()
    try:
        rendezvous.wait(timeout)
    finally:
        rendezvous.cancelled.set()
        rendezvous.join(_GRACE_S / 2)
    if rendezvous.error:
        if signals.stop_requested():
            raise Preempted("Stopped by a signal while the job's processes met.")
        raise rendezvous.error


class _Rendezvous(threading.Thread):
    """Joins the job in a thread, because torch waits in C++, where Python handles no signals."""

    error: Exception | None = None
    has_met = False

    def __init__(self, info: RankInfo) -> None:
        super().__init__(name="rendezvous", daemon=True)
        self.rank = info.rank
        self.size = info.world_size
        self.url = info.url
        self.backend = device.prepare_process_group(info.local_rank)
        self.cancelled = threading.Event()
        self.missing = [0]
        self.address = info.url.partition("://")[2].rstrip("/")
        if self.url == "env://":
            self.address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        # The random part tells this process from an earlier one with the same rank.
        self.entry = [self.rank, self.size, socket.gethostname(), secrets.token_hex(8)]

    def run(self) -> None:
        timeout = timedelta(seconds=DEFAULT_TIMEOUT_S)
        try:
            store = self._meet()
            self._check_roster(json.loads(store.get("roster")))
            self.has_met = True
            store.set_timeout(timeout)
            dist.init_process_group(
                self.backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout
            )
            comm.create_groups(timeout)
            job_stores[dist.group.WORLD] = store
        except Exception as error:
            self.error = error
            if self.has_met:
                reason = str(error).partition("\n")[0]
                self.error = RunError(
                    f"The ranks met, but could not connect ({reason}). {_NETWORK_CURE}"
                )

    def _pause(self) -> None:
        if self.cancelled.wait(_POLL_S):
            raise RunError("The wait for the other ranks was cancelled.")

    def _meet(self) -> dist.Store:
        while True:
            try:
                return self._sign_in(self._open_store())
            except (OSError, dist.DistError) as error:
                # For other ranks, the store's host is not up yet, or was that of an earlier start.
                if self.rank == 0:
                    raise UserError(
                        f"Rank 0 cannot open the job at {self.address} "
                        f"({str(error).splitlines()[0]}). Check that the port is free, and that "
                        "only one process is rank 0."
                    ) from error
            self._pause()

    def _open_store(self) -> dist.Store:
        if self.url.startswith("file:"):
            return dist.FileStore(self.address, self.size)
        if self.rank:
            # Try a plain connection first, because torch logs every retry while nothing listens.
            host, _, port = self.address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
        # With a size of 1, torch's host does not wait for the others. The roster counts them.
        stores = dist.rendezvous(self.url, self.rank, 1, timeout=timedelta(seconds=_CONNECT_S))
        return next(stores)[0]

    def _sign_in(self, shared: dist.Store) -> dist.Store:
        """Sign in under each prefix that rank 0 announces, until its roster lists this process."""
        if self.rank == 0:
            shared.set("toolkit/prefix", secrets.token_hex(8))
        prefix = ""
        while True:
            # Unlike `get`, this does not block until the key is set.
            announced = shared.compare_set("toolkit/prefix", "", "none yet").decode()
            if announced != prefix:
                prefix = announced
                store = dist.PrefixStore(announced, shared)
                store.append("arrivals", json.dumps(self.entry) + "\n")  # type: ignore[attr-defined]
            # A roster without this process is of an earlier start, whose rank 0 is gone.
            is_closed = store.check(["roster"])
            if is_closed and self.entry in json.loads(store.get("roster")):
                return store
            if self.rank == 0:
                roster = list(map(json.loads, store.get("arrivals").splitlines()))
                ranks, sizes, *_ = zip(*roster, strict=True)
                self.missing = sorted(set(range(self.size)) - set(ranks))
                if not self.missing or len(set(sizes)) > 1:
                    store.set("roster", json.dumps(roster))
                    return store
            else:
                self.missing = [0] if is_closed or prefix == "none yet" else []
            self._pause()

    def _check_roster(self, roster: list[list[object]]) -> None:
        _, expected, first_host, _ = roster[0]
        for _, size, host, _ in roster:
            if size != expected:
                self.cancelled.wait(_GRACE_S)  # Keep the store up until the others have read it.
                raise UserError(
                    f"Rank 0, on {first_host}, expects {expected} processes, but one on {host} "
                    f"expects {size}. Give every machine the same --num-gpus and --num-machines, "
                    "and every job its own address."
                )
        # Of two processes with one rank the later stays, because the earlier was probably stopped.
        if {entry[0]: entry for entry in roster}[self.rank] != self.entry:
            raise UserError(
                f"Another process has joined the job at {self.address} as rank {self.rank}. "
                "Give every machine its own --machine-rank, and every job its own address."
            )

    def wait(self, timeout: Timeout) -> None:
        """In the main thread, wait for this one, and say now and then what it is waiting for."""
        started = time.monotonic()
        next_note = _FIRST_NOTE_S
        stop_at = math.inf
        while True:
            self.join(_POLL_S)
            if not self.is_alive():
                return
            waited = time.monotonic() - started
            awaited, cure = self._describe_wait()
            if signals.stop_requested():
                stop_at = min(stop_at, waited + _GRACE_S)
            if waited >= stop_at:
                raise Preempted(f"Stopped by a signal while waiting for {awaited}.")
            if callable(timeout):
                if waited < _FIRST_NOTE_S:
                    continue
                timeout = timeout()
            if waited >= timeout:
                raise UserError(f"Gave up waiting for {awaited} after {timeout:g} s. {cure}")
            if waited >= next_note:
                tell(f"Waiting for {awaited}, for {timeout - waited:.0f} s more at most. {cure}")
                next_note = waited + _NOTE_PERIOD_S

    def _describe_wait(self) -> tuple[str, str]:
        """Return what this rank is waiting for, and advice on what to check."""
        own = f"this is rank {self.rank} of {self.size}"
        if self.has_met:
            return f"the connections between the ranks ({own})", _NETWORK_CURE
        if self.url == "env://" and "TORCHELASTIC_RUN_ID" not in os.environ:
            cure = "The variables RANK and WORLD_SIZE say so; to train alone, unset them."
        elif self.url != "env://" and "SLURM_STEP_ID" in os.environ:
            cure = "Each of srun's tasks must run this command; to train alone, use srun -n1."
        else:
            cure = "Check that the job has been started on every machine, with the same address."
        missing = self.missing
        awaited = name_ranks(missing) if missing else "the other ranks"
        return f"{awaited} at {self.address} ({own})", cure
