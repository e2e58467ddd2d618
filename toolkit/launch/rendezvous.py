"""Joining a job. The wait for the other ranks is logged, has a limit, and ends on a signal."""

import datetime
import functools
import os
import re
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from toolkit.utils import UserError, comm, signals
from toolkit.utils import device as devices
from toolkit.utils.errors import Preempted, RunError
from toolkit.utils.output import tell

from .handshake import Handshake
from .place import Place
from .watchdog import name_ranks

Patience = float | Callable[[], float]
"""The seconds to wait for the other ranks, or a function that returns that number.

The function is called only if the ranks have not met within a few seconds.
"""

PATIENCE_S = 1800.0

_GROUP_TIMEOUT = datetime.timedelta(minutes=30)
_FIRST_NOTE_S = 5.0
_NOTE_PERIOD_S = 60.0
_STOP_GRACE_S = 2.0  # After a stop signal, wait this long: ranks that meet can stop together.
_POLL_S = 0.1


def check_url(url: str) -> None:
    parts = urllib.parse.urlparse(url)
    address = re.fullmatch(r".+:(\d{1,5})", parts.netloc) if parts.scheme == "tcp" else None
    if url == "env://":
        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT", "").isdecimal()):
            raise UserError("--dist-url env:// needs the variables MASTER_ADDR and MASTER_PORT.")
    elif not ((address and 0 < int(address[1]) < 2**16) or (parts.scheme == "file" and parts.path)):
        raise UserError(
            f"--dist-url is {url!r}. Give tcp://HOST:PORT, where HOST is machine 0 and the port is "
            "free there, and the same on every machine."
        )


def join(place: Place, patience: Patience = PATIENCE_S) -> None:
    """Initialise `torch.distributed`, with NCCL for GPU tensors and gloo for all others.

    Raises:
        UserError: if the ranks disagree about the job, or do not all arrive in time.
        RunError: if the ranks meet, but cannot connect to each other.
        Preempted: if a stop signal arrives first.
    """
    os.environ.update(place.variables())
    if place.local_size == place.world_size and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend, handshake = devices.prepare_process_group(place.local_rank), Handshake(place)
    errors: list[Exception] = []
    met = threading.Event()

    def connect() -> None:
        try:
            store = handshake.meet()
            met.set()
            store.set_timeout(_GROUP_TIMEOUT)
            ranks: dict[str, Any] = {"rank": place.rank, "world_size": place.world_size}
            dist.init_process_group(backend, store=store, timeout=_GROUP_TIMEOUT, **ranks)
            comm.create_groups(_GROUP_TIMEOUT)
        except Exception as error:
            errors.append(error)

    # Connect in a thread, because torch waits in C++, where Python cannot handle signals.
    thread = threading.Thread(target=connect, name="rendezvous", daemon=True)
    thread.start()
    try:
        _wait_for(thread, patience, functools.partial(_describe_wait, handshake, met))
    finally:
        handshake.abandoned.set()
        thread.join(_STOP_GRACE_S / 2)
    if errors and signals.stop_requested():
        raise Preempted("Stopped by a signal while the job's processes met.")
    if errors and met.is_set():
        reason = str(errors[0]).partition("\n")[0]
        raise RunError(f"The ranks met, but could not connect ({reason}). {_NETWORK_CURE}")
    if errors:
        raise errors[0]


def _wait_for(
    thread: threading.Thread, patience: Patience, describe: Callable[[], tuple[str, str]]
) -> None:
    started, next_note, stop_at = time.monotonic(), _FIRST_NOTE_S, float("inf")
    while True:
        thread.join(_POLL_S)
        waited = time.monotonic() - started
        if not thread.is_alive():
            return
        if signals.stop_requested():
            stop_at = min(stop_at, waited + _STOP_GRACE_S)
        if waited >= stop_at:
            raise Preempted(f"Stopped by a signal while waiting for {describe()[0]}.")
        if callable(patience):
            if waited < _FIRST_NOTE_S:
                continue
            patience = patience()
        awaited, cure = describe()
        if waited >= patience:
            raise UserError(f"Gave up waiting for {awaited} after {patience:g} s. {cure}")
        if waited >= next_note:
            advice = f" {cure}" if next_note == _FIRST_NOTE_S else ""
            tell(f"Waiting for {awaited}, for {patience - waited:.0f} s more at most.{advice}")
            next_note = waited + _NOTE_PERIOD_S


_NETWORK_CURE = (
    "Check that no rank has died, and name an interface that joins the machines in "
    "GLOO_SOCKET_IFNAME."
)


def _describe_wait(handshake: Handshake, met: threading.Event) -> tuple[str, str]:
    """Return what this rank is waiting for, and advice on what to check."""
    place = handshake.place
    own = f"this is rank {place.rank} of {place.world_size}"
    if met.is_set():
        return f"the connections between the ranks ({own})", _NETWORK_CURE
    if place.url == "env://" and "TORCHELASTIC_RUN_ID" not in os.environ:
        cure = "The variables RANK and WORLD_SIZE say so; to train alone, unset them."
    elif place.url != "env://" and "SLURM_STEP_ID" in os.environ:
        cure = "Each of srun's tasks must run this command; to train alone, use srun -n1."
    else:
        cure = "Check that the job has been started on every machine, with the same address."
    missing = name_ranks(handshake.missing) if handshake.missing else "the other ranks"
    return f"{missing} at {handshake.address} ({own})", cure
