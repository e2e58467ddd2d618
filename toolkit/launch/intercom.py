"""A channel between the ranks that keeps working while their main threads are stuck."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .activity import OWN_THREADS

_POLL_S = 1.0
_BRISK_POLL_S = 0.1
_ANSWER_S = 4.0


class Intercom:
    """Sends signs of life, and the alarm that ends a job, through the process group's store.

    Only the intercom's own thread uses the store, because a call can block if the rank that hosts
    the store is frozen.

    Args:
        answer: a function that returns what this rank tells the others when the alarm is raised.
        is_new: whether only this start uses the store. If not, an alarm that is already in the
            store was left by an earlier start, and is ignored.

    Attributes:
        life: a counter that rises whenever any rank calls `report_life`.
        alarm: the reason why the job must end, once any rank has raised the alarm.
        is_cut: whether the connection to the store has been lost.
    """

    def __init__(self, answer: Callable[[], Any], is_new: bool) -> None:
        self.life, self.alarm, self.is_cut = 0, "", False
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._answer, self._is_new = answer, is_new
        self._answers: dict[int, Any] = {}
        self._alive = self._closing = False
        self._cause = ""
        self._wake = threading.Event()
        world: Any = dist.group.WORLD
        name, store = f"{OWN_THREADS} intercom", world.get_group_store()
        self._thread = threading.Thread(target=self._run, args=(store,), name=name, daemon=True)
        self._thread.start()

    def report_life(self) -> None:
        self._alive = True

    def raise_alarm(self, cause: str) -> dict[int, Any]:
        """Tell all ranks that the job must end, and return the answers that arrive in time."""
        self._cause = cause
        self._wake.set()
        deadline = time.monotonic() + _ANSWER_S
        while len(self._answers) < self.size and not self.is_cut and time.monotonic() < deadline:
            time.sleep(_BRISK_POLL_S / 2)
        return dict(self._answers)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(_POLL_S)

    def _run(self, shared: Any) -> None:
        with contextlib.suppress(RuntimeError):
            # Use a separate connection, because the main thread may be blocked on the shared one.
            store = dist.PrefixStore("intercom", shared.clone())
            old = "" if self._is_new or not store.check(["alarm"]) else store.get("alarm").decode()
            while not self._closing:
                self._exchange(store, old)
                self._wake.wait(_BRISK_POLL_S if self._cause else _POLL_S)
                self._wake.clear()
            return
        self.is_cut = True

    def _exchange(self, store: Any, old_alarm: str) -> None:
        if self._alive:
            self._alive = False
            store.add("life", 1)
        if store.check(["life"]):
            self.life = int(store.get("life"))
        if self._cause and not self.alarm:
            store.compare_set("alarm", old_alarm, json.dumps([secrets.token_hex(8), self._cause]))
        if not store.check(["alarm"]) or (alarm := store.get("alarm").decode()) == old_alarm:
            return
        name, cause = json.loads(alarm)
        if not self.alarm:
            store.set(f"{name}/{self.rank}", json.dumps(self._answer()))
            self.alarm = cause
        for rank in range(self.size) if self._cause else ():
            if rank not in self._answers and store.check([f"{name}/{rank}"]):
                self._answers[rank] = json.loads(store.get(f"{name}/{rank}"))
