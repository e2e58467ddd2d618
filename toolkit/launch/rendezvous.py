"""Joining a job. The wait for the other ranks is logged, has a limit, and ends on a signal.

The ranks meet in one of torch's stores, and each start has a `PrefixStore` of its own there. That
is needed because torchrun keeps its store across restarts, and because the commands of one srun
share an address. torchrun's restart count cannot be the prefix, since it differs between machines.
"""

import atexit
import contextlib
import datetime
import json
import math
import os
import re
import secrets
import socket
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Sequence

import torch.distributed as dist

from toolkit.utils import UserError, comm, signals
from toolkit.utils import device as devices
from toolkit.utils.errors import Preempted, RunError
from toolkit.utils.output import tell

from .environment import RankInfo, rank_from_environment

Timeout = float | Callable[[], float]
"""The seconds to wait for the other ranks, or a function that returns that number.

The function is called only if the ranks have not met within a few seconds.
"""

DEFAULT_TIMEOUT_S = 1800.0

_PREFIX_KEY = "toolkit/prefix"
_FIRST_NOTE_S = 5.0
_NOTE_PERIOD_S = 60.0
_GRACE_S = 2.0  # For ranks to meet and stop together after a signal, or to read a refusal.
_POLL_S = 0.05
_CONNECT_S = 20
_NETWORK_CURE = (
    "Check that no rank has died, and name an interface that joins the machines in "
    "GLOO_SOCKET_IFNAME."
)

_stores: dict[object, dist.Store] = {}  # By the process group that `join` made from the store.


def job_store() -> dist.Store | None:
    """Return the store of this start, or None unless `join` made the current process group."""
    return _stores.get(dist.group.WORLD)


def name_ranks(ranks: Sequence[int]) -> str:
    """Return text such as `rank 3` or `ranks 1, 2 and 3`."""
    names = [str(rank) for rank in ranks[:8]]
    if len(ranks) > 8:
        names.append(f"{len(ranks) - 8} more")
    *others, last = names
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def check_url(url: str) -> None:
    address = re.fullmatch(r"tcp://.+:(\d{1,5})/?", url)
    if url == "env://":
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT", "").isdecimal()):
            raise UserError("--dist-url env:// needs the variables MASTER_ADDR and MASTER_PORT.")
    elif not ((address and 0 < int(address[1]) < 2**16) or re.match("file://.*/.", url)):
        raise UserError(
            f"--dist-url is {url!r}. Give tcp://HOST:PORT, where HOST is machine 0 and the port is "
            "free there, and the same on every machine."
        )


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
    rendezvous = _Rendezvous(info, devices.prepare_process_group(info.local_rank))
    rendezvous.start()
    try:
        rendezvous.wait(timeout)
    finally:
        rendezvous.cancelled.set()
        rendezvous.join(_GRACE_S / 2)
    if rendezvous.error and signals.stop_requested():
        raise Preempted("Stopped by a signal while the job's processes met.")
    if rendezvous.error:
        raise rendezvous.error


class _Rendezvous(threading.Thread):
    """Joins the job in a thread, because torch waits in C++, where Python handles no signals."""

    def __init__(self, info: RankInfo, backend: str) -> None:
        super().__init__(name="rendezvous", daemon=True)
        self.info, self.backend = info, backend
        self.cancelled = threading.Event()
        self.error: Exception | None = None
        self.missing = [0] if info.rank else list(range(1, info.world_size))
        self.has_met = False
        url = urllib.parse.urlparse(info.url)
        self.file = urllib.parse.unquote(url.path) if url.scheme == "file" else ""
        self.host, self.port = url.hostname or "", url.port or 0
        if url.scheme == "env":
            self.host, self.port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self.address = self.file or f"{self.host}:{self.port}"
        # The random part tells this process from an earlier one with the same rank.
        self.entry = [info.rank, info.world_size, socket.gethostname(), secrets.token_hex(8)]

    def run(self) -> None:
        rank, size = self.info.rank, self.info.world_size
        timeout = datetime.timedelta(seconds=DEFAULT_TIMEOUT_S)
        try:
            store = self._follow() if rank else self._lead()
            self._check_roster(json.loads(store.get("roster")))
            self.has_met = True
            store.set_timeout(timeout)
            dist.init_process_group(
                self.backend, store=store, rank=rank, world_size=size, timeout=timeout
            )
            comm.create_groups(timeout)
            _stores[dist.group.WORLD] = store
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

    def _open_store(self) -> dist.Store:
        if self.file:
            return dist.FileStore(self.file, self.info.world_size)
        by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        is_host = self.info.rank == 0 and not (by_torchrun and self.info.url == "env://")
        if self.info.rank:
            # Try a plain connection first, because torch logs every retry while nothing listens.
            socket.create_connection((self.host, self.port), _CONNECT_S).close()
        return dist.TCPStore(
            self.host,
            self.port,
            is_master=is_host,
            timeout=datetime.timedelta(seconds=_CONNECT_S),
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
        )

    def _sign_in(self, prefix: str, shared: dist.Store) -> dist.Store:
        store = dist.PrefixStore(prefix, shared)
        store.append("arrivals", json.dumps(self.entry) + "\n")  # type: ignore[attr-defined]
        return store

    def _lead(self) -> dist.Store:
        """As rank 0, announce a new prefix, and publish the roster once all ranks have come."""
        try:
            shared = self._open_store()
        except dist.DistError as error:
            raise UserError(
                f"Rank 0 cannot open the job at {self.address} ({str(error).splitlines()[0]}). "
                "Check that the port is free, and that only one process is rank 0."
            ) from error
        prefix = secrets.token_hex(8)
        store = self._sign_in(prefix, shared)
        shared.set(_PREFIX_KEY, prefix)
        while True:
            roster = [json.loads(line) for line in store.get("arrivals").splitlines()]
            ranks, sizes, *_ = zip(*roster, strict=True)
            self.missing = sorted(set(self.missing) - set(ranks))
            if not self.missing or len(set(sizes)) > 1:
                store.set("roster", json.dumps(roster))
                return store
            self._pause()

    def _follow(self) -> dist.Store:
        """Sign in under each prefix that rank 0 announces, until a roster lists this process."""
        while True:
            # An error means that the store's host is not up yet, or was that of an earlier start.
            with contextlib.suppress(OSError, dist.DistError):
                shared, prefix = self._open_store(), ""
                while not shared.check([_PREFIX_KEY]):
                    self._pause()
                while True:
                    announced = shared.get(_PREFIX_KEY).decode()
                    if announced != prefix:
                        prefix, store = announced, self._sign_in(announced, shared)
                    is_closed = store.check(["roster"])
                    if is_closed and self.entry in json.loads(store.get("roster")):
                        return store
                    self.missing = [0] if is_closed else []
                    self._pause()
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
        if {entry[0]: entry for entry in roster}[self.info.rank] != self.entry:
            raise UserError(
                f"Another process has joined the job at {self.address} as rank {self.info.rank}. "
                "Give every machine its own --machine-rank, and every job its own address."
            )

    def wait(self, timeout: Timeout) -> None:
        """In the main thread, wait for this one, and say now and then what it is waiting for."""
        started, next_note, stop_at = time.monotonic(), _FIRST_NOTE_S, math.inf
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
        own = f"this is rank {self.info.rank} of {self.info.world_size}"
        if self.has_met:
            return f"the connections between the ranks ({own})", _NETWORK_CURE
        if self.info.url == "env://" and "TORCHELASTIC_RUN_ID" not in os.environ:
            cure = "The variables RANK and WORLD_SIZE say so; to train alone, unset them."
        elif self.info.url != "env://" and "SLURM_STEP_ID" in os.environ:
            cure = "Each of srun's tasks must run this command; to train alone, use srun -n1."
        else:
            cure = "Check that the job has been started on every machine, with the same address."
        missing = self.missing
        awaited = name_ranks(missing) if missing else "the other ranks"
        return f"{awaited} at {self.address} ({own})", cure
