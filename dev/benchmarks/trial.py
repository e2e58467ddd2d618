"""One measurement: what to run, and the clock that ends it."""

import dataclasses
import json
import os
import resource
import signal
import time
from pathlib import Path
from typing import Any, NoReturn

import psutil

DEVICE = "cuda" if os.environ.get("BENCH_DEVICE") == "cuda" else "cpu"

_WARM_UP_STEPS = 10 if DEVICE == "cuda" else 3  # A graph is captured in the first few steps.


@dataclasses.dataclass(frozen=True)
class Trial:
    """`data` is a file or a folder of JPEGs; `folder` is scratch space.

    With `steps`, that many are timed, in place of `seconds`: for steps of uneven cost.
    """

    workload: str
    data: str
    folder: str = ""
    seconds: float = 2.0
    workers: int = 0
    channels_last: bool = False
    compiled: bool = False  # for a peer
    bfloat16: bool = False
    arguments: tuple[str, ...] = ()  # more for our command line
    steps: int = 0
    fused: bool = True  # whether a plain loop's AdamW is

    def export(self) -> None:
        os.environ["BENCH_TRIAL"] = json.dumps(dataclasses.asdict(self))

    @classmethod
    def current(cls) -> "Trial":
        return cls(**json.loads(os.environ["BENCH_TRIAL"]))

    def overrides(self) -> list[str]:
        """The trial's own words for our command line."""
        half = ["SOLVER.AMP.ENABLED=true", "SOLVER.AMP.DTYPE=bfloat16"] if self.bfloat16 else []
        return [*self.arguments, *half]

    def finish(self, steps_per_s: float) -> NoReturn:
        self.report(steps_per_s=steps_per_s, memory=memory_mib())

    def report(self, **figures: Any) -> NoReturn:
        """Hand the figures over, and end the trial with all its processes."""
        Path(self.folder, "result.json").write_text(json.dumps(figures))
        os.killpg(0, signal.SIGKILL)
        raise SystemExit


def memory_mib() -> float:
    """This process's peak, plus what its loader workers do not share with it."""
    workers = sum(child.memory_full_info().uss for child in psutil.Process().children(True))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10 + workers / 2**20


class Clock:
    """Tick it after each step. It lets the run warm up, times it, and reports."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.first = self.start = self.cpu_start = 0.0
        self.steps = 0

    def tick(self) -> None:
        now, seconds = time.monotonic(), self.trial.seconds
        self.first = self.first or now
        self.steps += 1
        if not seconds:
            self.trial.report(first_step=now, memory=memory_mib())
        if self.trial.steps:
            self._count()
        elif not self.start:
            if self.steps >= 4 and now - self.first > seconds / 4:
                self.start, self.steps = _settled_time(), 0
        elif now - self.start > seconds:
            rate = self.steps / (_settled_time() - self.start)
            self.trial.finish(rate)

    def _count(self) -> None:
        if self.steps == _WARM_UP_STEPS:
            self.start, self.cpu_start = _settled_time(), time.process_time()
        elif self.steps == _WARM_UP_STEPS + (steps := self.trial.steps):
            rate = steps / (_settled_time() - self.start)
            cpu_rate = steps / (time.process_time() - self.cpu_start)
            self.trial.report(steps_per_s=rate, steps_per_cpu_s=cpu_rate, memory=memory_mib())


def _settled_time() -> float:
    if DEVICE == "cuda":
        import torch  # not above, so that each contender pays for it in its own way

        torch.cuda.synchronize()
    return time.monotonic()
