"""Measuring a run's speed, and warning when the data loader is the bottleneck."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from toolkit.utils import Metrics, logger
from toolkit.utils.device import CPU, synchronize

_SETTLING_STEPS = 10  # The first steps include the start-up of workers and kernels.
_VERDICT_AFTER_S = 10.0
_LOADER_SHARE = 0.3


@dataclass
class StepTimer:
    """Times training steps, excluding the validation and saving between them."""

    batch_size: int
    num_workers: int
    device: torch.device = CPU
    _steps = _row_steps = 0
    _paused = _row_seconds = _row_waiting = _seconds = _waiting = 0.0

    def now(self) -> float:
        """Read a clock that stands still inside `paused`."""
        return time.perf_counter() - self._paused

    def add(self, started: float, loaded: float) -> None:
        """Record a step that ends now, given when it started and when its data was loaded."""
        seconds = self.now() - started
        waiting = loaded - started
        self._steps += 1
        self._row_steps += 1
        self._row_seconds += seconds
        self._row_waiting += waiting
        if self._steps == 1:
            self._first_step_end = time.perf_counter()
        if self._steps > _SETTLING_STEPS and self._seconds < _VERDICT_AFTER_S:
            self._seconds += seconds
            self._waiting += waiting
            if _VERDICT_AFTER_S <= self._seconds <= self._waiting / _LOADER_SHARE:
                logger.warning(
                    "The loader is the bottleneck: %.0f%% of each step waits for data. Raise "
                    "DATALOADER.NUM_WORKERS (now %d) if there are free cores, set DATASETS.CACHE "
                    "true, or use fewer per-sample transforms.",
                    100 * self._waiting / self._seconds,
                    self.num_workers,
                )

    def settle(self) -> None:
        """Wait for the device to finish the queued work, and add that time to the steps' time."""
        started = self.now()
        synchronize(self.device)
        self._row_seconds += self.now() - started

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Exclude a block, such as a hook's sampling, from the time of the current step."""
        synchronize(self.device)
        started = self.now()
        yield
        self._paused = time.perf_counter() - started

    def pop_row(self, steps_left: int) -> Metrics:
        """Return the timings since the last call. `time/eta` includes validation and saving."""
        steps = self._row_steps
        seconds = self._row_seconds
        waiting = self._row_waiting
        self._row_steps = self._row_seconds = self._row_waiting = 0
        if not steps or not seconds:
            return {}
        elapsed = time.perf_counter() - self._first_step_end
        pace = elapsed / (self._steps - 1) if self._steps > 1 else seconds
        return {
            "time/step": seconds / steps,
            "time/data": waiting / steps,
            "time/images_per_s": steps * self.batch_size / seconds,
            "time/eta": pace * steps_left,
        }
