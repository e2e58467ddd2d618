"""A line between the ranks that stays open while their main threads are stuck."""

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
    """Carries signs of life, and the alarm that ends a job, through the process group's store.

    Only a thread of its own touches the store, whose host may be the rank that is frozen.

    Args:
        answer: what this rank tells the others when the alarm is raised.
        is_new: the store serves this start alone. Otherwise an alarm in it is an earlier start's.

    Attributes:
        life: a count that rises whenever any rank calls `report_life`.
        alarm: why the job is over, once any rank has said so.
        is_cut: the store's host has gone.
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
        """Say that the job is over, and return the answers of the ranks that give one in time."""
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
            # A connection of its own, since the main thread may be waiting on the shared one.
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
