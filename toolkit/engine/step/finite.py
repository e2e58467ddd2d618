"""Detecting a NaN or infinite loss or gradient, without waiting for the GPU at every step."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from toolkit.checkpoint.shards import local
from toolkit.utils import comm
from toolkit.utils.errors import RunError
from toolkit.utils.events import EventStorage

_CURE = (
    "No checkpoint holds this state. Lower SOLVER.BASE_LR, or set SOLVER.WARMUP or "
    "SOLVER.CLIP_GRAD_NORM; to pass over rare bad batches, set SOLVER.SKIP_NONFINITE_STEPS."
)


class NotFinite(RunError):
    """A loss, a gradient or a weight was NaN or infinite, first at `step`."""

    step = 0


class FiniteGuard:
    """Collects each step's losses and gradient norms, and checks later that they were finite.

    Reading a tensor makes the CPU wait for the device, so `watch` only keeps the values. `check`
    reads them all at once, and raises on every rank for the earliest one that is not finite.
    """

    def __init__(self, allowed_skips: int, storage: EventStorage) -> None:
        self._storage = storage
        self.allowed_skips = allowed_skips
        self.skipped = 0
        self._watched: list[tuple[int, str, Any]] = []

    def watch(self, step: int, name: str, value: torch.Tensor | float) -> None:
        if isinstance(value, torch.Tensor) or not math.isfinite(value):
            self._watched.append((step, name, value))

    @contextlib.contextmanager
    def muted(self) -> Iterator[list[tuple[int, str, Any]]]:
        """Ignore the values that are watched inside this block, and yield the list of them.

        A line search may try a point where the loss is not finite, and that is not an error.
        """
        watched, self._watched = self._watched, []
        try:
            yield self._watched
        finally:
            self._watched = watched

    @property
    def alarmed(self) -> bool:
        """Whether this rank knows, without reading a tensor, that the last value is not finite."""
        return bool(self._watched) and not isinstance(self._watched[-1][2], torch.Tensor)

    def _first_problem(self) -> str | None:
        watched, self._watched = self._watched, []
        numbers = self._storage.fetch([value for _, _, value in watched])
        values = ((step, name, n) for (step, name, _), n in zip(watched, numbers, strict=True))
        mine = next((entry for entry in values if not math.isfinite(entry[2])), None)
        if not comm.any_rank(mine is not None)[0]:
            return None
        found = [entry for entry in comm.all_gather(mine) if entry is not None]
        step, name, value = min(found, key=lambda entry: (entry[0], "gradient" in entry[1]))
        self._step = step
        return f"At step {step}, {name} is {value}."

    def check(self) -> None:
        """Raise RunError if any watched value was not finite. Every rank must call this method."""
        if problem := self._first_problem():
            error = NotFinite(f"{problem} {_CURE}")
            error.step = self._step
            raise error

    def skip(self) -> str | None:
        """Like `check`, but return the problem's description as long as steps may be skipped.

        Each problem uses up one of `allowed_skips`. The result is None if all values were finite.
        """
        problem = self._first_problem()
        if problem and self.skipped >= self.allowed_skips:
            raise RunError(f"{problem} {self.skipped} steps were skipped already. {_CURE}")
        self.skipped += problem is not None
        return problem

    def check_weights(self, module: torch.nn.Module, step: int) -> None:
        """Raise RunError if a trained weight or a running statistic is not finite.

        Checking the gradients is not enough, because an update can overflow with a finite gradient.
        """
        trained = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
        statistics = [(name, b) for name, b in module.named_buffers() if ".running_" in name]
        for name, tensor in trained + statistics:
            part = local(tensor).detach()
            if part.numel() and part.is_floating_point():
                low, high = part.aminmax()
                self.watch(step, f"the weight {name}", high / 2 - low / 2)
        self.check()
