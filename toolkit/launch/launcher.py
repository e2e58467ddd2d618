"""Running a function on every rank of a job."""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist

from toolkit.utils import UserError, comm, signals
from toolkit.utils.errors import exit_with_status

from . import watchdog
from .environment import (
    RankInfo,
    end_slurm_step,
    rank_from_environment,
    restoring_variables,
    tasks_per_node,
)
from .rendezvous import DEFAULT_TIMEOUT_S, Timeout, join
from .supervisor import run_ranks


def launch(
    main_func: Callable[..., object],
    num_gpus_per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = "auto",
    args: Sequence[object] = (),
    start_method: str = "spawn",
    timeout: Timeout = DEFAULT_TIMEOUT_S,
) -> Any:
    """Call `main_func(*args)` in each of the job's processes, with `torch.distributed` set up.

    Under torchrun or srun, the processes already exist and take their ranks from the environment.
    If srun starts one task per node and `num_gpus_per_machine` is above 1, each task counts as a
    machine and starts its own ranks.

    If a rank fails, the other ranks are ended and the failure is raised here. If nothing catches a
    `UserError` or `Preempted`, the script exits with status 2 or 75 and without a traceback.

    Args:
        main_func: the function to run. For `spawn`, it and `args` must be picklable.
        num_gpus_per_machine: the number of processes on each machine: one for each GPU, or that
            many CPU processes.
        num_machines: the number of machines, each of which must call `launch`.
        machine_rank: this machine's number, counted from 0.
        dist_url: where the ranks meet, as `tcp://HOST:PORT` on machine 0, `file://PATH` or
            `env://`. `auto` or None works on one machine, and under torchrun or srun.
        args: the arguments of `main_func`.
        start_method: how `multiprocessing` starts the processes. `fork` is faster than `spawn`, but
            is safe only if torch has not computed anything yet.
        timeout: the seconds to wait for all ranks to arrive, or a function that returns them.

    Returns:
        The result of `main_func` if it ran in this process, and None if new processes ran it.

    Raises:
        UserError: if the arguments are invalid or contradict torchrun or srun, if the ranks do not
            all arrive in time, or if a rank raised one.
        RunError: if the job hung, or a process that `launch` started failed in any other way.
        Preempted: if a stop signal ended the job.
    """
    if sys.excepthook is sys.__excepthook__ and not (hasattr(sys, "ps1") or "--debug" in sys.argv):
        sys.excepthook = exit_with_status
    work = partial(main_func, *args)
    processes = num_gpus_per_machine
    url = dist_url or "auto"
    given = rank_from_environment() if url in ("auto", "env://") else None
    if dist.is_initialized():
        return work()
    if given:
        if _is_one_rank(given, processes):
            return _run_here(work, given, timeout)
        num_machines = given.world_size
        machine_rank = given.rank
        url = given.url
    if not 0 <= machine_rank < num_machines:
        raise UserError(f"--machine-rank is {machine_rank}; expected 0 to {num_machines - 1}.")
    first = machine_rank * processes
    world_size = processes * num_machines
    if world_size == 1:
        return work()
    with tempfile.TemporaryDirectory(prefix="toolkit-") as folder, signals.deferred():
        if url == "auto" and num_machines == 1:
            # Meeting through a file needs no port, so it cannot collide with another job.
            url = f"file://{folder}/meeting"
        _check_url(url)
        ranks = [RankInfo(first + i, world_size, i, processes, url) for i in range(processes)]
        return run_ranks(work, ranks, start_method, timeout)


def _check_url(url: str) -> None:
    address = re.fullmatch(r"tcp://.+:(\d{1,5})/?", url)
    if url == "env://":
        if not (os.getenv("MASTER_ADDR") and os.getenv("MASTER_PORT", "").isdecimal()):
            raise UserError("--dist-url env:// needs the variables MASTER_ADDR and MASTER_PORT.")
    elif not ((address and 0 < int(address[1]) < 2**16) or re.match("file://.*/.", url)):
        raise UserError(
            f"--dist-url is {url!r}. Give tcp://HOST:PORT, where HOST is machine 0 and the port is "
            "free there, and the same on every machine."
        )


def _is_one_rank(given: RankInfo, processes: int) -> bool:
    """Return whether this process is a rank, and not the launcher of its machine's ranks.

    All nodes must reach the same answer, so under srun it depends on the task counts of all nodes.
    """
    counts = {given.local_size} if given.url == "env://" else set(tasks_per_node())
    if processes == 1 or counts == {processes}:
        return True
    if counts == {1} and given.url != "env://":
        return False
    started = " or ".join(map(str, sorted(counts)))
    raise UserError(
        f"--num-gpus is {processes}, but torchrun or srun has already started {started} "
        "process(es) on each machine. Leave the flag out."
    )


def _run_here(work: Callable[[], object], info: RankInfo, timeout: Timeout) -> object:
    def report(error: BaseException) -> None:
        watchdog.tell_error(error)
        if isinstance(error, watchdog.Hang) and error.silent and info.url != "env://":
            end_slurm_step()  # This kills this task too.

    with signals.deferred(), restoring_variables():
        # If torchrun is killed, it leaves its workers running.
        if "TORCHELASTIC_RUN_ID" in os.environ:
            signals.die_with_parent(os.getppid(), signal.SIGTERM)
        join(info, timeout)
        try:
            with watchdog.watching(0, report, tell_others=True):
                result = work()
                comm.wait_for_all()
        except watchdog.Hang as error:
            if error.silent and info.url != "env://":
                report(error)
            raise
    dist.destroy_process_group()
    return result
