"""This process's rank in a job, according to the variables that torchrun or Slurm sets."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import environ
from typing import NamedTuple

from toolkit.utils import UserError

_OWNER = "TOOLKIT_RANK_OWNER"
_JOB_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_ERROR_FILE", "MASTER_PORT")
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class RankInfo(NamedTuple):
    """A process's ranks, and the URL at which the job's processes meet."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    url: str

    def export(self) -> None:
        """Set torchrun's variables for this rank, and mark them as this process's own."""
        environ.update(zip(_RANK_VARIABLES, map(str, self), strict=False))
        environ[_OWNER] = f"{os.getpid()}:{_signature()}"


@contextmanager
def restoring_variables() -> Iterator[None]:
    """Undo `RankInfo.export` after the block, so that a script can call `launch` again."""
    earlier = dict(environ)
    try:
        yield
    finally:
        for name in *_RANK_VARIABLES, _OWNER:
            environ.pop(name, None)
            if name in earlier:
                environ[name] = earlier[name]


def _signature() -> str:
    return ",".join(environ.get(name, "") for name in _JOB_VARIABLES + _RANK_VARIABLES)


def rank_from_environment() -> RankInfo | None:
    """Return the rank that torchrun or srun gave this process, or None if it runs alone."""
    owner, _, signature = environ.get(_OWNER, "").partition(":")
    if owner != str(os.getpid()) and signature == _signature():
        return None  # This process only inherited a rank's variables, as a hook's subprocess does.
    if "RANK" in environ and "MASTER_ADDR" in environ and _number("WORLD_SIZE", 1) > 1:
        rank = _number("RANK")
        size = _number("WORLD_SIZE")
        port = _number("MASTER_PORT")
        if rank >= size or not 0 < port < 2**16:
            raise UserError(
                f"The environment describes no rank of a job: RANK={rank}, WORLD_SIZE={size}, "
                f"MASTER_PORT={port}. Start the job with torchrun or srun, "
                "or unset RANK and WORLD_SIZE."
            )
        return RankInfo(rank, size, _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE", 1), "env://")
    tasks = _number("SLURM_STEP_NUM_TASKS", 1)
    if tasks > 1 and not _is_typed_into_srun():
        here = tasks_per_node()[_number("SLURM_NODEID")]
        return RankInfo(
            _number("SLURM_PROCID"), tasks, _number("SLURM_LOCALID"), here, _slurm_url()
        )
    return None


def _number(name: str, default: int = 0) -> int:
    text = environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise UserError(f"The variable {name} is {text!r}; expected a whole number. Unset it.")
    return int(text)


def _is_typed_into_srun() -> bool:
    """Return whether this command was typed into the shell of `srun --pty bash`.

    Only one task has that shell, and it gives each command a process group of its own.
    """
    return "SLURM_PTY_PORT" in environ and os.getpgrp() != os.getsid(0)


def tasks_per_node() -> list[int]:
    """Return the number of srun's tasks on each node. Slurm's `2(x3),1` becomes [2, 2, 2, 1]."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]


def _slurm_url() -> str:
    job = _number("SLURM_JOB_ID")
    step = _number("SLURM_STEP_ID")
    if _number("SLURM_STEP_NUM_NODES") == 1:
        attempt = f"{_number('SLURM_RESTART_COUNT')}.{_number('SLURM_SRUN_COMM_PORT')}"
        return f"file://{tempfile.gettempdir()}/toolkit-{job}.{step}.{attempt}"
    # This takes the first host of a list like `a[01-04,07],b1`. A container may lack `scontrol`.
    first = re.sub(r"\[(\w+)[^\]]*\]", r"\1", environ["SLURM_STEP_NODELIST"]).partition(",")[0]
    port = _number("MASTER_PORT", 20000 + (job + 977 * step) % 10000)
    return f"tcp://{environ.get('MASTER_ADDR') or first}:{port}"


def end_slurm_step() -> None:
    """Kill all tasks of this srun, because srun would wait for ever for a frozen task."""
    step = environ.get("SLURM_STEP_ID")
    if step:
        command = ["scancel", "--signal=KILL", f"{environ['SLURM_JOB_ID']}.{step}"]
        with suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, timeout=30)


def unused_allocation(world_size: int, machines: int) -> str:
    """Return a warning if this command uses fewer tasks or nodes than Slurm allocated, else ""."""
    typed = _is_typed_into_srun()
    if "SLURM_JOB_ID" not in environ or ("SLURM_STEP_NUM_TASKS" in environ and not typed):
        return ""
    tasks = _number("SLURM_NTASKS", 1)
    nodes = _number("SLURM_JOB_NUM_NODES", 1)
    if world_size >= tasks and machines >= nodes:
        return ""
    cause = "was typed into one task's shell" if typed else "was not started by srun"
    cure = "`srun --overlap`" if typed else "`srun`"
    return (
        f"Slurm's job has {max(tasks, nodes)} task(s) on {nodes} node(s), but this command "
        f"{cause}, so it runs as {world_size} process(es). To use them all, put {cure} before it."
    )
