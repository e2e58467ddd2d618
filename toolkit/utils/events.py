"""Logging a number, a picture, a histogram or a text from any component to all writers."""

import math
import numbers
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from . import comm, device
from .aliases import Metrics, State
from .tree import map_tensors

__all__ = ["log"]

Kind = Literal["scalar", "latest", "image", "video", "histogram", "text"]

_active: list["EventStorage"] = []

Mark = tuple[int, int]
"""A place in the log, to which it can be rewound."""


def log(name: str, value: object, kind: Kind = "scalar") -> None:
    """Report a value to the run's writers. Outside a run, this does nothing.

    Args:
        name: The key in `metrics.json`, and the tag in TensorBoard.
        value: A number, a tensor or a text. A scalar tensor on a GPU is read later, so logging it
            does not wait for the device.
        kind: `scalar` is a number that is averaged over ranks, and over the steps since the last
            row of metrics. `latest` is a number of which only the newest value is kept. `image` is
            a tensor (C, H, W) or a batch (N, C, H, W), of uint8 or of floats from 0 to 1. `video`
            is frames (F, C, H, W) of the same types. `histogram` is any tensor. `text` is a string
            that is shown as it is. The last four kinds are taken from rank 0 only.

    Raises:
        ValueError: If `kind` is unknown, or if the value of a `scalar` or `latest` is not a number
            or a tensor with one element.
    """
    if _active:
        _active[-1].put(name, value, kind)


@contextmanager
def muted() -> Iterator[None]:
    """Discard whatever is logged inside the block."""
    with EventStorage().activate():
        yield


class Means:
    """Running means by name."""

    def __init__(self) -> None:
        self.totals: dict[str, tuple[float, int]] = {}

    def add(self, name: str, value: float, keep_earlier: bool) -> None:
        total, count = self.totals.get(name, (0.0, 0)) if keep_earlier else (0.0, 0)
        self.totals[name] = total + value, count + 1

    def pop(self) -> Metrics:
        means = {name: total / count for name, (total, count) in sorted(self.totals.items())}
        self.totals = {}
        return means


class Entry(NamedTuple):
    """A number that was logged or watched. The value and the weight may still be on a device."""

    step: int
    name: str
    kind: str
    value: Any
    weight: Any


class EventStorage:
    """Holds what was logged until the writers take it.

    Values stay on their device until they are fetched, because reading one would wait for it.
    `reduce` then averages each step's values over the ranks. It works step by step and in a fixed
    order of ranks, so the means do not depend on when a run was stopped and resumed.

    Attributes:
        weight: the default weight of a value. While a loss is computed, it is its chunk's count.
        not_finite: the watched values that `fetch` has found to be NaN or infinite.
    """

    def __init__(self) -> None:
        self.iter = 0
        self.weight = 1
        self.since_row = Means()
        self.since_epoch = Means()
        self.media: list[tuple[Kind, str, Tensor | str, int]] = []
        self.not_finite: list[Entry] = []
        self._pending: list[Entry] = []
        self._fetched = 0  # This many of the pending values are plain numbers already.

    @contextmanager
    def activate(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()

    def put(self, name: str, value: object, kind: Kind = "scalar", weight: object = None) -> None:
        """Add a value. Values with the same step and name are averaged, weighted by `weight`."""
        if kind in ("scalar", "latest"):
            weight = self.weight if weight is None else weight
            self._pending.append(Entry(self.iter, name, kind, _number(name, value), weight))
        elif kind not in get_args(Kind):
            raise ValueError(
                f"kind must be scalar, latest, image, video, histogram or text, not {kind!r}"
            )
        elif comm.is_main_process():
            is_text = kind == "text"
            copy = str(value) if is_text else torch.as_tensor(value).detach().to("cpu", copy=True)
            self.media.append((kind, name, copy, self.iter))

    def watch(self, name: str, value: Tensor) -> bool:
        """Have `fetch` check that a value is finite. Return False if it is known not to be."""
        is_finite = value.is_cpu and math.isfinite(value.item())
        if not is_finite:
            self._pending.append(Entry(self.iter, name, "watched", _number(name, value), 0))
        return is_finite or not value.is_cpu

    def fetch(self) -> None:
        """Read all pending values from the device at once."""
        unread = self._pending[self._fetched :]
        numbers = iter(device.read_numbers([each for entry in unread for each in entry[3:]]))
        read = [Entry(*entry[:3], next(numbers), next(numbers)) for entry in unread]
        self.not_finite += [e for e in read if e.kind == "watched" and not math.isfinite(e.value)]
        self._pending[self._fetched :] = read
        self._fetched = len(self._pending)

    def reduce(self) -> None:
        """Add the pending values of all ranks to the means. Every rank must call this."""
        self.fetch()
        own = self._pending
        self._pending = []
        self._fetched = 0
        sums: dict[tuple[int, str, str], tuple[float, float]] = {}
        for entries in reversed(comm.all_gather(own)):  # In this order, rank 0's `latest` is kept.
            for step, name, kind, value, weight in entries:
                total, count = sums.get((step, name, kind), (0.0, 0.0))
                if kind == "latest":
                    sums[step, name, kind] = value, 1.0
                elif weight:
                    sums[step, name, kind] = total + value * weight, count + weight
        for (_, name, kind), (total, count) in sorted(sums.items()):
            for means in self.since_row, self.since_epoch:
                means.add(name, total / count, keep_earlier=kind == "scalar")

    def mark(self) -> Mark:
        return len(self._pending), len(self.media)

    def since(self, mark: Mark) -> list[Entry]:
        """Return the numbers that were logged or watched since `mark`."""
        return self._pending[mark[0] :]

    def repeat(self, entries: list[Entry]) -> None:
        """Add those numbers to the current step, with the values that their tensors have now."""
        self._pending += [Entry(self.iter, *map_tensors(torch.clone, e[1:])) for e in entries]

    def rewind(self, mark: Mark) -> None:
        """Forget what was logged since `mark`, because the code that logged it will run again."""
        del self._pending[mark[0] :], self.media[mark[1] :]
        self._fetched = min(self._fetched, mark[0])

    def state_dict(self) -> State:
        self.reduce()
        return {
            "row": dict(self.since_row.totals),
            "epoch": dict(self.since_epoch.totals),
            "media": list(self.media),
        }

    def load_state_dict(self, state: State) -> None:
        self.since_row.totals = dict(state["row"])
        self.since_epoch.totals = dict(state["epoch"])
        self.media = list(state["media"])


def _number(name: str, value: object) -> object:
    """Return a number, or else a copy of a tensor that is on an accelerator."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} has shape {tuple(value.shape)}: log it as a histogram")
        return value.item() if value.is_cpu else value.detach().clone()
    if not isinstance(value, numbers.Real | np.bool_):
        raise ValueError(f"{name} must be logged as a number or a tensor, not {value!r:.60}")
    return value
