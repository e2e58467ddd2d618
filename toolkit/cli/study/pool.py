"""Running trials on this machine, several at a time, each in a process of its own."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.cli.launch_folder import LAUNCH, TAIL_BYTES, explain_exit
from toolkit.cli.main import main as run_command
from toolkit.runs import RunFolder
from toolkit.utils import UserError, signals
from toolkit.utils.errors import EXIT_PREEMPTED

OUTPUT = f"{LAUNCH}/output.txt"

_POLL_S = 0.2
_NO_FAILURE = (0, EXIT_PREEMPTED, *(-number for number in signals.STOP_SIGNALS))


class Slot(NamedTuple):
    """A share of the machine's cores and GPUs, on which one trial runs at a time."""

    cores: Sequence[int]
    gpus: Sequence[str]
    processes: int
    threads: int


class Outcome(NamedTuple):
    """How a trial's process ended. Only a failure has an `error`."""

    folder: Path
    status: int
    error: str = ""


def divide_machine(
    cores: Sequence[int], gpus: Sequence[str], processes: int, jobs: int | None, trials: int
) -> list[Slot]:
    """Make `jobs` equal slots. By default, make as many as the GPUs, or else the cores, allow."""
    if 0 < len(gpus) < processes:
        raise UserError(f"--num-gpus is {processes}, but only {len(gpus)} GPU(s) are visible.")
    count = min(jobs or max(len(gpus or cores) // processes, 1), trials)

    def share(items: Sequence[Any], index: int, size: int) -> list[Any]:
        return [items[(index * size + i) % len(items)] for i in range(min(size, len(items)))]

    width = max(len(cores) // count, processes)
    return [
        Slot(share(cores, i, width), share(gpus, i, processes), processes, width // processes)
        for i in range(count)
    ]


def run_trials(
    configs: Sequence[Path], flags: Sequence[str], slots: Sequence[Slot], fork: bool
) -> Iterator[Outcome]:
    """Train each frozen config, and yield the outcomes as the trials end.

    After a stop signal, the running trials save and no new ones start. If this process dies, the
    trials are killed too.

    Args:
        configs: The paths of the frozen configs.
        flags: Further flags for `toolkit train`.
        slots: The shares of the machine to run the trials on.
        fork: Train in a copy of this process, which saves each trial from importing torch. This is
            safe only if torch has started neither threads nor CUDA in this process.
    """
    waiting, free, forwarded = list(configs), list(slots), False
    running: dict[Any, tuple[Path, Slot]] = {}
    with signals.deferred(), contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: [(process.kill(), process.join()) for process in running])
        while running or (waiting and not signals.stop_requested()):
            while waiting and free and not signals.stop_requested():
                config, slot = waiting.pop(0), free.pop(0)
                process = multiprocessing.get_context("fork").Process(
                    target=_trial, args=(config, flags, slot, fork, os.getpid())
                )
                process.start()
                running[process] = config.parents[1], slot
            if signals.stop_requested() and not forwarded:
                forwarded = True
                for process in running:
                    process.terminate()
            wait([process.sentinel for process in running], _POLL_S)
            for process in [process for process in running if process.exitcode is not None]:
                folder, slot = running.pop(process)
                free.append(slot)
                yield _outcome(folder, process.exitcode)


def _outcome(folder: Path, status: int) -> Outcome:
    if status in _NO_FAILURE:
        return Outcome(folder, status)
    output = b""
    with contextlib.suppress(OSError), (folder / OUTPUT).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        output = file.read()
    error = explain_exit(status, output.decode(errors="replace"))
    RunFolder(folder).record_failure(error)
    return Outcome(folder, status, error)


def _trial(config: Path, flags: Sequence[str], slot: Slot, fork: bool, parent: int) -> None:
    signals.die_with_parent(parent)
    if sys.platform == "linux":
        os.sched_setaffinity(0, slot.cores)
    with (config.parents[1] / OUTPUT).open("wb") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    os.environ.setdefault("OMP_NUM_THREADS", str(slot.threads))
    if slot.gpus:
        from toolkit.utils.device import restrict_to_gpus

        restrict_to_gpus(slot.gpus)
    argv = ["train", "--config-file", str(config), "--resume", "--num-gpus", str(slot.processes)]
    argv += flags
    if fork:
        sys.exit(run_command(argv))
    os.execv(sys.executable, [sys.executable, "-m", "toolkit", *argv])
