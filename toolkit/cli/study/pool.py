"""Running trials on this machine, several at a time, each in a process of its own."""

import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.config import CfgNode
from toolkit.runs import RunFolder
from toolkit.utils import UserError, device, signals
from toolkit.utils.errors import EXIT_PREEMPTED

from ..launch_folder import TAIL, explain_exit, freeze_config
from ..main import main

OUTPUT = "launch/output.txt"

_POLL_S = 0.2


class Slot(NamedTuple):
    """A share of the machine's cores and GPUs, on which one trial runs at a time."""

    cores: Sequence[int]
    gpus: Sequence[str]


def divide_machine(
    cores: Sequence[int], gpus: Sequence[str], processes: int, jobs: int | None, trials: int
) -> list[Slot]:
    """Make `jobs` equal slots. By default, make as many as the GPUs, or else the cores, allow."""
    if 0 < len(gpus) < processes:
        raise UserError(f"--num-gpus is {processes}, but only {len(gpus)} GPU(s) are visible.")
    count = min(jobs or max(len(gpus or cores) // processes, 1), trials)
    width = max(len(cores) // count, processes)
    # With more jobs than cores or GPUs, they are shared.
    each_core = cycle(cores)
    each_gpu = cycle(gpus)
    return [Slot([*islice(each_core, width)], [*islice(each_gpu, processes)]) for _ in range(count)]


@dataclass
class Pool:
    """Runs one trial at a time on each slot.

    Attributes:
        processes: The number of ranks of each trial.
        threads: The number of threads of each rank.
        fork: Train in a copy of this process, which saves each trial from importing torch. This is
            safe only if torch has started neither threads nor CUDA in this process.
    """

    slots: Sequence[Slot]
    processes: int
    threads: int
    fork: bool

    def run(
        self, runs: dict[Path, CfgNode], flags: Sequence[str]
    ) -> Iterator[tuple[Path, int, str]]:
        """Train each config in its folder, with further `flags` for `toolkit train`.

        Call this inside `signals.deferred`. After a stop signal, the running trials save and no new
        ones start. If this process dies, the trials are killed too.

        Yields:
            As each trial ends: its folder, its exit status and, if it has failed, its error.
        """
        waiting = [freeze_config(*run) for run in runs.items()]
        free = list(self.slots)
        is_stopping = False
        running: dict[Any, tuple[Path, Slot]] = {}
        try:
            while running or waiting:
                if signals.stop_requested() and not is_stopping:
                    is_stopping, waiting = True, []
                    for process in running:
                        process.terminate()
                elif waiting and free:
                    config, slot = waiting.pop(0), free.pop(0)
                    process = multiprocessing.get_context("fork").Process(
                        target=self._trial, args=(config, flags, slot, os.getpid())
                    )
                    process.start()
                    running[process] = config.parents[1], slot
                else:
                    wait([process.sentinel for process in running], _POLL_S)
                for process in [each for each in running if each.exitcode is not None]:
                    folder, slot = running.pop(process)
                    free.append(slot)
                    yield folder, process.exitcode, _record_error(folder, process.exitcode)
        finally:
            for process in running:
                process.kill()
                process.join()

    def _trial(self, config: Path, flags: Sequence[str], slot: Slot, parent: int) -> None:
        signals.die_with_parent(parent)
        if sys.platform == "linux":
            os.sched_setaffinity(0, slot.cores)
        with open(config.parents[1] / OUTPUT, "wb") as output:
            os.dup2(output.fileno(), 1)
        os.dup2(1, 2)
        os.environ.setdefault("OMP_NUM_THREADS", str(self.threads))
        if slot.gpus:
            device.restrict_to_gpus(slot.gpus)
        argv = ["train", f"--config-file={config}", f"--num-gpus={self.processes}", "--resume"]
        argv += flags
        if self.fork:
            sys.exit(main(argv))
        os.execv(sys.executable, [sys.executable, "-m", "toolkit", *argv])


def _record_error(folder: Path, status: int) -> str:
    """Mark a trial that has failed, and return its error. For any other trial, return ""."""
    if status in (0, EXIT_PREEMPTED) or -status in signals.STOP_SIGNALS:
        return ""
    output = b""
    with suppress(OSError), open(folder / OUTPUT, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL, 0))
        output = file.read()
    error = explain_exit(status, output.decode(errors="replace"))
    RunFolder(folder).record_failure(error)
    return error
