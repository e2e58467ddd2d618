"""Calling Slurm's programs."""

import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from toolkit.utils import UserError

JOB_ID = "launch/slurm_job_id"

# These variables say how to reach the cluster. The other SLURM_* ones describe the current job.
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_UMASK")
_OF_A_RANK = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _is_passed_on(name: str, program: str) -> bool:
    """A query must not see a user's filters, nor a new job the variables of the current one."""
    if program != "sbatch":
        return not name.startswith("SQUEUE_")
    if name.startswith("SLURM_"):
        return name in _SETTINGS or "SLURM_JOB_ID" not in os.environ
    return not (name.startswith("TORCHELASTIC_") or (name in _OF_A_RANK and "RANK" in os.environ))


def call(program: str, *words: str, stdin: str = "", timeout: float | None = None) -> str:
    """Run a Slurm program and return its output. squeue gives Unix times."""
    env = {name: value for name, value in os.environ.items() if _is_passed_on(name, program)}
    if program == "squeue":
        env["SLURM_TIME_FORMAT"] = "%s"
    try:
        result = subprocess.run(
            [program, *words],
            input=stdin,
            capture_output=True,
            errors="surrogateescape",
            timeout=timeout,
            env=env,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"{program} gave no answer in {timeout} s.") from None
    except FileNotFoundError:
        raise UserError(
            f"Slurm's {program} is not on the PATH. Run this on a cluster's login node, or add "
            "--dry-run to see the script."
        ) from None
    if result.returncode:
        raise UserError(f"{program} failed:\n{result.stderr.strip()}")
    return result.stdout


def has_gpus(partitions: str) -> bool:
    """Whether any node offers a GPU in `partitions`, or if that is empty, in the default one."""
    offering = re.findall(r"(?m)^(\S+?)(\*?) .*gpu", call("sinfo", "--noheader", "--format=%P %G"))
    return any(name in partitions.split(",") if partitions else star for name, star in offering)


def largest_array() -> int:
    found = re.search(r"(?m)^MaxArraySize\s*=\s*([1-9]\d*)", call("scontrol", "show", "config"))
    if not found:
        raise UserError("This cluster takes no job arrays. Use `toolkit submit` for each run.")
    return int(found[1])


def jobs_in_queue(folders: Iterable[Path]) -> dict[Path, str]:
    """Return the job id of each folder whose last job is still waiting or running."""
    files = [folder / JOB_ID for folder in folders]
    jobs = {file.parents[1]: file.read_text().strip() for file in files if file.exists()}
    if not jobs:
        return {}
    queue = set(call("squeue", "--all", "--array", "--noheader", "--format=%i").split())
    return {folder: job for folder, job in jobs.items() if job in queue}
