"""Running a function on every rank of a job."""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from toolkit.utils import UserError, comm, signals
from toolkit.utils.errors import exit_with_status

from .rendezvous import Place, check_url, join, place_from_environment
from .supervisor import run_ranks


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = "auto",
    args: Sequence[Any] = (),
    start_method: str = "spawn",
) -> Any:
    """Call `main_func(*args)` in each of the job's processes, with torch.distributed set up.

    Under torchrun or srun the processes exist already, and their ranks come from the environment.
    With one task per node, srun's tasks count as machines instead. A single process just calls the
    function, and returns its result.

    If a rank fails, the others are ended and its error is raised here. If that is a user's mistake
    or a stop signal and nothing catches it, the script exits with status 2 or 75 and no traceback.

    Args:
        start_method: `fork` starts faster, but is safe only if torch has computed nothing yet.
    """
    _install_exit_hook()
    processes, url = num_gpus_per_machine, dist_url or "auto"
    given = place_from_environment() if url in ("auto", "env://") else None
    if dist.is_initialized():
        return main_func(*args)
    if given and (given.local_size > 1 or processes == 1 or given.url == "env://"):
        if processes not in (1, given.local_size):
            raise UserError(
                f"--num-gpus is {processes}, but torchrun or srun has already started "
                f"{given.local_size} process(es) on this machine. Leave the flag out."
            )
        return _run_here(main_func, args, given)
    if given:
        num_machines, machine_rank, url = given.world_size, given.rank, given.url
    if not 0 <= machine_rank < num_machines:
        raise UserError(f"--machine-rank is {machine_rank}; expected 0 to {num_machines - 1}.")
    if processes * num_machines == 1:
        return main_func(*args)
    with tempfile.TemporaryDirectory(prefix="toolkit-") as folder, signals.deferred():
        if url == "auto" and num_machines == 1:
            url = Path(folder, "meeting").as_uri()  # no port, so no other job can be in the way
        check_url(url)
        first, world_size = machine_rank * processes, processes * num_machines
        places = [Place(first + i, world_size, i, processes, url) for i in range(processes)]
        return run_ranks(main_func, args, places, start_method)


def _run_here(main_func: Callable[..., Any], args: Sequence[Any], place: Place) -> Any:
    with signals.deferred():
        join(place)
        result = main_func(*args)
        comm.wait_for_all()
    dist.destroy_process_group()
    return result


def _install_exit_hook() -> None:
    if (
        sys.excepthook is sys.__excepthook__
        and not hasattr(sys, "ps1")
        and "--debug" not in sys.argv
    ):
        sys.excepthook = exit_with_status
