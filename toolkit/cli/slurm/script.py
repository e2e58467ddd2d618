"""The sbatch script of one run, or of an array of them."""

import math
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.utils import UserError, file_io

from ..launch_folder import freeze_config, frozen_config_path
from .commands import JOB_ID, call, has_gpus
from .site import Options, Site

_SAVE_LEAD_S = 120
_CORES_PER_GPU = 4
_LONGEST_LEAD_S = 65535  # Slurm's own limit
_TASK_OPTIONS = {"ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-socket"}
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}


@dataclass
class Job:
    """One or more runs to send to Slurm.

    Attributes:
        folder: The folder for the script and Slurm's log.
        runs: Each run's config, by the folder that the run writes to.
        flags: Flags for `toolkit train`, besides the config and the process count.
        throttle: If this is not 0, the job is an array that runs this many tasks at a time.
    """

    site: Site
    folder: Path
    runs: dict[Path, CfgNode]
    processes: int
    machines: int
    flags: Sequence[str]
    throttle: int = 0

    def submit(self, dry_run: bool) -> str:
        """Freeze the configs, queue the job and return its id.

        A dry run only prints the script, and neither writes a file nor calls Slurm.
        """
        given = self.site.options
        devices = {cfg.MODEL.DEVICE.lower().partition(":")[0] for cfg in self.runs.values()}
        gpus = devices != {"cpu"}
        if "auto" in devices and "cuda" not in devices and _GPU_OPTIONS.isdisjoint(given):
            if dry_run:
                print("note: on a partition without GPUs, none are requested.", file=sys.stderr)
            else:
                gpus = has_gpus(str(given.get("partition") or os.getenv("SBATCH_PARTITION", "")))
        options = self._options(gpus) | {"signal": f"B:USR1@{self._save_lead()}"}
        if self.throttle:
            options["array"] = f"0-{len(self.runs) - 1}%{self.throttle}"
        script = self._script(options)
        if dry_run:
            print(script, end="")
            return ""
        for folder, cfg in self.runs.items():
            freeze_config(folder, cfg)
        file_io.write_text(self.folder / "launch/job.sh", script)
        job = _sbatch(script, options)
        for index, folder in enumerate(self.runs):
            file_io.write_text(folder / JOB_ID, f"{job}_{index}\n" if self.throttle else f"{job}\n")
        return job

    def submit_sequel(self, job: str, words: Sequence[str]) -> str:
        """Queue the command `toolkit WORDS`, to run once `job` has ended. Return its job id."""
        options = self._options(gpus=False) | {"dependency": f"afterany:{job}"}
        options["output"] = str(options.get("output", "slurm-%j.out")).replace("%A_%a", "%j")
        command = f"exec {self.site.python} -m toolkit {shlex.join(words)}"
        return _sbatch("\n".join(["#!/bin/bash", "set -e", *self.site.setup, command]), options)

    def _options(self, gpus: bool) -> Options:
        logs = str(self.folder / "launch").replace("%", "%%")
        if "output" not in self.site.options and ("\\" in logs or not logs.isprintable()):
            raise UserError(
                f"Slurm cannot keep its log in {logs!r}, for a backslash or a control character. "
                "Change OUTPUT_DIR, or add --sbatch output=FILE."
            )
        options: Options = {
            "job-name": self.folder.name if self.folder.name.isprintable() else "toolkit",
            "open-mode": "append",
            "output": f"{logs}/slurm-{'%A_%a' if self.throttle else '%j'}.out",
            "requeue": True,
        }
        options |= self._resources(gpus) | self.site.options
        return {name: value for name, value in options.items() if value}

    def _resources(self, gpus: bool) -> Options:
        """Ask for one task per machine, which starts its ranks, unless the user sets tasks."""
        given = {name: value for name, value in self.site.options.items() if value}
        nodes = str(self.machines)
        if self.machines > 1 and given.get("nodes", nodes) != nodes:
            raise UserError("--num-machines and the sbatch option nodes disagree. Give only one.")
        if own_tasks := given.keys() & _TASK_OPTIONS:
            if self.processes > 1:
                raise UserError(
                    f"With the sbatch option {own_tasks.pop()}, each of Slurm's tasks is one rank. "
                    "Leave out either that or --num-gpus."
                )
            return {"nodes": nodes} if self.machines > 1 else {}
        options: Options = {"nodes": nodes, "ntasks-per-node": "1"}
        if gpus and _GPU_OPTIONS.isdisjoint(given):
            options["gpus-per-node"] = str(self.processes)
        if "cpus-per-gpu" not in given:
            threads = [cfg.NUM_THREADS for cfg in self.runs.values() if cfg.NUM_THREADS != "auto"]
            cores = max([*threads, _CORES_PER_GPU if gpus else 1])
            options["cpus-per-task"] = str(self.processes * cores)
        return options

    def _save_lead(self) -> int:
        limit = time_limit(str(self.site.options.get("time") or 0)) or _LONGEST_LEAD_S
        lead = self.site.save_lead or min(_SAVE_LEAD_S, limit // 4)
        if lead >= min(limit, _LONGEST_LEAD_S):
            raise UserError(
                f"--save-lead is {lead} seconds; it must be less than "
                f"{min(limit, _LONGEST_LEAD_S)}. Lower it, or raise --time."
            )
        return lead

    def _script(self, options: Options) -> str:
        configs = [shlex.quote(str(frozen_config_path(*run))) for run in self.runs.items()]
        flags = shlex.join(["--resume", "--num-gpus", str(self.processes), *self.flags])
        if self.throttle:
            choice = ["configs=(", *configs, ")", 'config="${configs[$SLURM_ARRAY_TASK_ID]}"']
        else:
            unset = 'unset "${!SLURM_ARRAY_@}"  # they can only be those of a submitting job'
            choice = [f"config={configs[0]}", unset]
        lines = [
            "#!/bin/bash",
            *map(_directive, options, options.values()),
            "",
            "set -e",
            "trap '' USR1  # until there is a run to save",
            *self.site.setup,
            "",
            *choice,
            "# Runs `srun toolkit train`, and requeues this job if the run has to go on.",
            f'exec {self.site.python} -m toolkit.cli.slurm.job "$config" {flags}',
        ]
        _check_syntax(self.site.setup)
        return "".join(line.rstrip("\n") + "\n" for line in lines)


def _sbatch(script: str, options: Options) -> str:
    """Submit a script, and return the job's id."""
    # The options are passed as flags, because SBATCH_* variables override a script's own lines.
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    return call("sbatch", "--parsable", *flags, stdin=script).split()[-1].partition(";")[0]


def time_limit(text: str) -> int:
    """Convert Slurm's time format to seconds, rounded up to whole minutes. 0 means no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    match = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text)
    if not match:
        raise UserError(f"--time is {text!r}; expected minutes, H:MM:SS or DAYS-HOURS.")
    days, first, second, third = map(int, match.groups("0"))
    has_hours = match[1] or match[4]
    hours, minutes, seconds = (first, second, third) if has_hours else (0, first, second)
    return 60 * ((days * 24 + hours) * 60 + minutes + math.ceil(seconds / 60))


def _directive(name: str, value: str | bool) -> str:
    """Format an #SBATCH line, quoted by sbatch's own rules for quotes and backslashes."""
    if isinstance(value, bool):
        return f"#SBATCH --{name}"
    if not re.fullmatch(r"[\w%@+=:,./-]+", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def _check_syntax(setup: Sequence[str]) -> None:
    """Refuse set-up lines that are not valid bash on their own.

    An unclosed quote would invert the quoting in the rest of the script, and run its text as code.
    """
    result = subprocess.run(["bash", "-n"], input="\n".join(setup), capture_output=True, text=True)
    if result.returncode or "here-document" in result.stderr:
        raise UserError(f"The set-up lines are not valid bash:\n{result.stderr.strip()}")
