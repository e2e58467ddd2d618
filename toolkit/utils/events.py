"""Logging a number, a picture, a histogram or a text from any component to all writers."""

import contextlib
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from . import comm, device

__all__ = ["log"]

Kind = Literal["scalar", "latest", "image", "video", "histogram", "text"]

_active: list["EventStorage"] = []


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


@contextlib.contextmanager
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
        self.totals[name] = (total + value, count + 1)

    def pop(self) -> dict[str, float]:
        means = {name: total / count for name, (total, count) in sorted(self.totals.items())}
        self.totals = {}
        return means


class EventStorage:
    """Holds what was logged until the writers take it.

    Values stay on their device until they are fetched. `reduce` then averages each step's values
    over the ranks. It works step by step and in a fixed order of ranks, so the means do not depend
    on when a run was stopped and resumed.
    """

    def __init__(self) -> None:
        self.iter = 0
        self.weight = 1  # while a loss is computed, this is the count of its chunk
        self.since_row = Means()
        self.since_epoch = Means()
        self.media: list[tuple[Kind, str, torch.Tensor | str, int]] = []
        self._pending: list[tuple[int, str, bool, Any, Any]] = []
        self._fetched = 0  # how many of the pending values are plain numbers already

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        _active.append(self)
        try:
            yield
        finally:
            _active.pop()

    def put(self, name: str, value: object, kind: Kind = "scalar", weight: object = None) -> None:
        """Add a value. Values with the same step and name are averaged, weighted by `weight`."""
        if kind == "scalar" and type(value) is float and weight is not None:  # as in every step
            self._pending.append((self.iter, name, True, value, weight))
            return
        if kind in ("text", "image", "video", "histogram"):
            if comm.is_main_process():
                copy = (
                    str(value)
                    if kind == "text"
                    else torch.as_tensor(value).detach().to("cpu", copy=True)
                )
                self.media.append((kind, name, copy, self.iter))
            return
        if kind not in ("scalar", "latest"):
            raise ValueError(
                f"kind must be scalar, latest, image, video, histogram or text, not {kind!r}"
            )
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise ValueError(f"{name} has shape {tuple(value.shape)}: log it as a histogram")
            value = value.item() if value.is_cpu else value.detach().clone()
        elif not isinstance(value, numbers.Real | np.bool_):
            raise ValueError(f"{name} must be logged as a number or a tensor, not {value!r:.60}")
        weight = self.weight if weight is None else weight
        self._pending.append((self.iter, name, kind == "scalar", value, weight))

    def fetch(self, others: Sequence[Any] = ()) -> list[float]:
        """Read the pending values and `others` from the device at once, and return `others`."""
        unread = self._pending[self._fetched :]
        numbers = iter(device.read_numbers([*(v for entry in unread for v in entry[3:]), *others]))
        self._pending[self._fetched :] = [(*e[:3], next(numbers), next(numbers)) for e in unread]
        self._fetched = len(self._pending)
        return list(numbers)

    def reduce(self) -> None:
        """Add the pending values of all ranks to the means. Every rank must call this."""
        self.fetch()
        local, self._pending, self._fetched = self._pending, [], 0
        sums: dict[tuple[Any, ...], tuple[float, float]] = {}
        for entries in reversed(comm.all_gather(local)):  # so that rank 0's `latest` is kept
            for step, name, averaged, value, weight in entries:
                total, count = sums.get((step, name, averaged), (0.0, 0.0))
                if not averaged:
                    sums[step, name, averaged] = (value, 1.0)
                elif weight:
                    sums[step, name, averaged] = (total + value * weight, count + weight)
        for (_, name, averaged), (total, count) in sorted(sums.items()):
            self.since_row.add(name, total / count, averaged)
            self.since_epoch.add(name, total / count, averaged)

    def mark(self) -> tuple[int, int]:
        return len(self._pending), len(self.media)

    def since(self, mark: tuple[int, int]) -> list[tuple[str, Any, Kind, Any]]:
        """Return the arguments with which `put` repeats the numbers logged since `mark`."""
        return [
            (name, value, "scalar" if averaged else "latest", weight)
            for _, name, averaged, value, weight in self._pending[mark[0] :]
        ]

    def rewind(self, mark: tuple[int, int]) -> None:
        """Forget what was logged since `mark`, because the code that logged it will run again."""
        del self._pending[mark[0] :], self.media[mark[1] :]
        self._fetched = min(self._fetched, mark[0])

    def state_dict(self) -> dict[str, Any]:
        self.reduce()
        row, epoch = dict(self.since_row.totals), dict(self.since_epoch.totals)
        return {"row": row, "epoch": epoch, "media": list(self.media)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.since_row.totals = dict(state["row"])
        self.since_epoch.totals = dict(state["epoch"])
        self.media = list(state["media"])
