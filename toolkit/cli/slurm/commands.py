"""Calling Slurm's programs."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from toolkit.cli.launch_folder import LAUNCH
from toolkit.utils import UserError
from toolkit.utils.file_io import write_text

_JOB_ID = f"{LAUNCH}/slurm_job_id"

# These variables say how to reach the cluster. The other SLURM_* ones describe the current job.
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_UMASK")
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _for_new_job() -> dict[str, str]:
    """Return the environment for a new job, without the variables that describe the current one."""
    env = dict(os.environ)
    unwanted = [name for name in env if name.startswith("TORCHELASTIC_")]
    if "SLURM_JOB_ID" in env:
        unwanted += [name for name in env if name.startswith("SLURM_") and name not in _SETTINGS]
    if "RANK" in env:
        unwanted += _OF_A_RANK
    return {name: value for name, value in env.items() if name not in unwanted}


def call(*command: str, stdin: str = "", timeout: float | None = None) -> str:
    """Run a Slurm program and return its output, with Unix times and no user's squeue filters."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=timeout,
            env=_for_new_job() if command[0] == "sbatch" else env | {"SLURM_TIME_FORMAT": "%s"},
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{command[0]} gave no answer in {timeout} s.") from None
    except FileNotFoundError:
        raise UserError(
            f"Slurm's {command[0]} is not on the PATH. Run this on a cluster's login node, or add "
            "--dry-run to see the script."
        ) from None
    if result.returncode:
        raise UserError(f"{command[0]} failed:\n{result.stderr.strip()}")
    return result.stdout


def has_gpus(partition: str | None) -> bool:
    """Whether any node of `partition`, or of the default one, offers a GPU."""
    rows = [line.split() for line in call("sinfo", "--noheader", "--format=%P %G").splitlines()]
    return any(
        (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
        and "gpu" in resources
        for name, resources in rows
    )


def largest_array() -> int:
    found = re.search(r"^MaxArraySize\s*=\s*(\d+)", call("scontrol", "show", "config"), re.M)
    if not found or found[1] == "0":
        raise UserError("This cluster takes no job arrays. Use `toolkit submit` for each run.")
    return int(found[1])


def sbatch(script: str, flags: Sequence[str]) -> str:
    """Submit a script, and return the job's id."""
    return call("sbatch", "--parsable", *flags, stdin=script).split()[-1].partition(";")[0]


def record_job(folder: Path, job: str) -> None:
    write_text(folder / _JOB_ID, job + "\n")


def jobs_in_queue(folders: Sequence[Path]) -> dict[Path, str]:
    """Return the job id of each folder whose last job is still waiting or running."""
    files = {folder: folder / _JOB_ID for folder in folders}
    jobs = {folder: file.read_text().strip() for folder, file in files.items() if file.exists()}
    if not jobs:
        return {}
    queue = set(call("squeue", "--all", "--array", "--noheader", "--format=%i").split())
    return {folder: job for folder, job in jobs.items() if job in queue}
