"""This process's place in a job, according to the variables that torchrun or Slurm sets."""

import contextlib
import dataclasses
import os
import re
import subprocess
import tempfile
from pathlib import Path

from toolkit.utils import UserError

_TAKEN = "TOOLKIT_PLACE_TAKEN"
_OF_ONE_LAUNCH = ("SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_ERROR_FILE", "MASTER_PORT")
_OF_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclasses.dataclass(frozen=True)
class Place:
    """A process's ranks, and the URL at which the job's processes meet."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    url: str

    def variables(self) -> dict[str, str]:
        """Return the environment variables for the process that takes this place."""
        numbers = self.rank, self.world_size, self.local_rank, self.local_size
        variables = dict(zip(_OF_PLACE, map(str, numbers), strict=True))
        return variables | {_TAKEN: f"{os.getpid()}:{_signature({**os.environ, **variables})}"}


def _signature(env: dict[str, str]) -> str:
    return ",".join(env.get(name, "") for name in (*_OF_ONE_LAUNCH, *_OF_PLACE))


def _is_taken() -> bool:
    """Return whether this process only inherited a rank's variables, as in a hook's subprocess."""
    pid, _, signature = os.environ.get(_TAKEN, "").partition(":")
    return pid != str(os.getpid()) and signature == _signature(dict(os.environ))


def place_from_environment() -> Place | None:
    """Return the place that torchrun or srun gave this process, or None if it runs alone."""
    env = os.environ
    if _is_taken():
        return None
    if "RANK" in env and "MASTER_ADDR" in env and _number("WORLD_SIZE", 1) > 1:
        rank, size = _number("RANK"), _number("WORLD_SIZE")
        if rank >= size or not 0 < _number("MASTER_PORT") < 2**16:
            given = ", ".join(
                f"{n}={env.get(n, '')}" for n in ("RANK", "WORLD_SIZE", "MASTER_PORT")
            )
            raise UserError(
                f"The environment describes no place in a job: {given}. Start the job with "
                "torchrun or srun, or unset RANK and WORLD_SIZE."
            )
        return Place(rank, size, _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE", 1), "env://")
    if _number("SLURM_STEP_NUM_TASKS", 1) > 1 and not _is_typed_into_srun():
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        tasks_here = tasks_per_node()[int(env["SLURM_NODEID"])]
        return Place(rank, size, int(env["SLURM_LOCALID"]), tasks_here, _slurm_url())
    return None


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal():
        raise UserError(f"The variable {name} is {text!r}; expected a whole number. Unset it.")
    return int(text)


def _is_typed_into_srun() -> bool:
    """Return whether this command was typed into the shell of `srun --pty bash`.

    Only one task has that shell, and it gives each command a process group of its own.
    """
    return "SLURM_PTY_PORT" in os.environ and os.getpgrp() != os.getsid(0)


def tasks_per_node() -> list[int]:
    """Return the number of srun's tasks on each node. Slurm's `2(x3),1` becomes [2, 2, 2, 1]."""
    parts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(tasks) for tasks, nodes in parts for _ in range(int(nodes or 1))]


def _slurm_url() -> str:
    env = os.environ
    job, step = int(env["SLURM_JOB_ID"]), int(env["SLURM_STEP_ID"])
    if int(env["SLURM_STEP_NUM_NODES"]) == 1:
        attempt = f"{env.get('SLURM_RESTART_COUNT', 0)}.{env.get('SLURM_SRUN_COMM_PORT', 0)}"
        return Path(tempfile.gettempdir(), f"toolkit-{job}.{step}.{attempt}").as_uri()
    port = env.get("MASTER_PORT") or 20000 + (job + 977 * step) % 10000
    return f"tcp://{env.get('MASTER_ADDR') or _first_node()}:{port}"


def _first_node() -> str:
    """Return the first host of a list like `a[01-04,07],b1`. A container may lack `scontrol`."""
    nodes = os.environ["SLURM_STEP_NODELIST"]
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def end_slurm_step() -> None:
    """Kill all tasks of this srun, because srun would wait for ever for a frozen task."""
    if step := os.environ.get("SLURM_STEP_ID"):
        command = ["scancel", "--signal=KILL", f"{os.environ['SLURM_JOB_ID']}.{step}"]
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(command, timeout=30)


def unused_allocation(world_size: int, machines: int) -> str:
    """Return a warning if this command uses fewer tasks or nodes than Slurm allocated, else ""."""
    env = os.environ
    typed = _is_typed_into_srun()
    if "SLURM_JOB_ID" not in env or ("SLURM_STEP_NUM_TASKS" in env and not typed):
        return ""
    tasks, nodes = _number("SLURM_NTASKS", 1), _number("SLURM_JOB_NUM_NODES", 1)
    if world_size >= tasks and machines >= nodes:
        return ""
    cause = "was typed into one task's shell" if typed else "was not started by srun"
    cure = "`srun --overlap`" if typed else "`srun`"
    return (
        f"Slurm's job has {max(tasks, nodes)} task(s) on {nodes} node(s), but this command "
        f"{cause}, so it runs as {world_size} process(es). To use them all, put {cure} before it."
    )
