"""How the ranks of one start find each other, at an address that earlier starts have used too.

torchrun keeps its store across restarts, and the commands of one srun share an address, so the
store may hold old keys. Rank 0 therefore opens a session with a new random name, each other rank
signs in with a new random ticket, and rank 0 answers with the tickets that it saw. Nothing left by
an earlier start can be mistaken for one of these.
"""

import datetime
import json
import os
import secrets
import socket
import threading
import urllib.parse
from pathlib import Path
from typing import Any

import torch.distributed as dist

from toolkit.utils import UserError
from toolkit.utils.file_io import write_text

from .place import Place

_POLL_S = 0.02
_SLOWEST_POLL_S = 0.5
_CONNECT_S = 20
_LINGER_S = 2.0  # The time for the other ranks to read a refusal before rank 0 exits.


class _Abandoned(Exception):
    """Ends the handshake's thread once the main thread has stopped waiting for it."""


class Handshake:
    """Run `meet` in a thread, because it blocks. `missing` lists the ranks that it waits for."""

    def __init__(self, place: Place) -> None:
        self.place, self.abandoned = place, threading.Event()
        self.missing = [0] if place.rank else list(range(1, place.world_size))
        self._pause = _POLL_S
        url = urllib.parse.urlparse(place.url)
        self._pointer = Path(urllib.parse.unquote(url.path)) if url.scheme == "file" else None
        self._host, self._port = url.hostname or "", url.port or 0
        if url.scheme == "env":
            self._host, self._port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self.address = str(self._pointer or f"{self._host}:{self._port}")

    def meet(self) -> Any:
        """Wait for all ranks, then return a store that holds only this start's keys."""
        return self._sign_in() if self.place.rank else self._preside()

    def _wait(self) -> None:
        if self.abandoned.wait(self._pause):
            raise _Abandoned
        self._pause = min(self._pause * 1.1, _SLOWEST_POLL_S)

    def _preside(self) -> Any:
        name = secrets.token_hex(8)
        try:
            session = dist.PrefixStore(name, self._open_session(name))
            arrivals: list[Any] = []
            while self.missing and not self._objection(arrivals):
                self._wait()
                if session.check(["arrivals"]):
                    arrivals = list(map(json.loads, session.get("arrivals").splitlines()))
                self.missing = sorted(set(self.missing) - {each["rank"] for each in arrivals})
            # If two processes signed in as the same rank, admit the later one, because the earlier
            # has probably been stopped.
            admitted = {each["rank"]: each["ticket"] for each in arrivals}
            answer = {
                "objection": self._objection(arrivals),
                "seen": [each["ticket"] for each in arrivals],
                "admitted": list(admitted.values()),
            }
            session.set("answer", json.dumps(answer))
            if answer["objection"]:
                self.abandoned.wait(_LINGER_S)
                raise UserError(answer["objection"])
            return session
        finally:
            if self._pointer:  # The ranks that have signed in no longer need the pointer file.
                self._pointer.unlink(missing_ok=True)

    def _open_session(self, name: str) -> Any:
        # A FileStore's file cannot be reused, so the file at the address only holds the name of
        # this session's store.
        if self._pointer:
            store = self._file_store(name)
            write_text(self._pointer, name)
            return store
        by_agent = self.place.url == "env://" and (
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        )
        try:
            store = self._tcp_store(is_master=not by_agent, multi_tenant=True)
        except dist.DistError as error:
            raise UserError(
                f"Rank 0 cannot open the job at {self.address} ({str(error).splitlines()[0]}). "
                "Check that the port is free, and that only one process is rank 0."
            ) from error
        store.set("toolkit/session", name)
        return store

    def _objection(self, arrivals: list[Any]) -> str:
        size = self.place.world_size
        for each in arrivals:
            if each["size"] != size:
                return (
                    f"Rank 0, on {socket.gethostname()}, expects {size} processes, but one on "
                    f"{each['host']} expects {each['size']}. Give every machine the same "
                    "--num-gpus and --num-machines, and every job its own address."
                )
        return ""

    def _sign_in(self) -> Any:
        ticket, place = secrets.token_hex(8), self.place
        card = {"rank": place.rank, "size": place.world_size, "host": socket.gethostname()}
        store: Any = None
        session: Any = None
        joined = ""
        while True:
            try:
                if self._pointer:
                    name = self._pointer.read_text() if self._pointer.exists() else joined
                    store = store if name == joined else self._file_store(name)
                else:
                    store = store or self._connect()
                    has_session = store.check(["toolkit/session"])
                    name = store.get("toolkit/session").decode() if has_session else joined
                if name != joined:
                    session = dist.PrefixStore(name, store)
                    session.append("arrivals", json.dumps(card | {"ticket": ticket}) + "\n")
                    joined = name
                if session is not None and self._is_admitted(session, ticket):
                    return session
            except FileNotFoundError:  # rank 0 has just removed the pointer
                pass
            except (OSError, ValueError, dist.DistError):
                # The store's host is not up yet, or this store was left by an earlier start.
                store, session, joined = None, None, ""
            self._wait()

    def _is_admitted(self, session: Any, ticket: str) -> bool:
        if not session.check(["answer"]):
            self.missing = []
            return False
        answer = json.loads(session.get("answer"))
        if ticket not in answer["seen"]:
            self.missing = [0]
            return False
        if answer["objection"]:
            raise UserError(answer["objection"])
        if ticket not in answer["admitted"]:
            raise UserError(
                f"Another process has joined the job at {self.address} as rank {self.place.rank}. "
                "Give every machine its own --machine-rank, and every job its own address."
            )
        return True

    def _file_store(self, name: str) -> Any:
        assert self._pointer is not None
        path = self._pointer.with_name(f"{self._pointer.name}.{bytes.fromhex(name).hex()}")
        return dist.FileStore(str(path), self.place.world_size)

    def _connect(self) -> Any:
        # Try a plain connection first, because torch logs every retry while nothing is listening.
        socket.create_connection((self._host, self._port), _CONNECT_S).close()
        return self._tcp_store(is_master=False)

    def _tcp_store(self, **options: Any) -> Any:
        timeout = datetime.timedelta(seconds=_CONNECT_S)
        options["use_libuv"] = os.environ.get("USE_LIBUV", "1") == "1"
        return dist.TCPStore(
            self._host, self._port, timeout=timeout, wait_for_workers=False, **options
        )
