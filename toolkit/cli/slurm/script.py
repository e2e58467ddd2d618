"""The sbatch script of one run, or of an array of them."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.cli.launch_folder import LAUNCH, freeze_config, frozen_config_path
from toolkit.config import CfgNode
from toolkit.utils import UserError
from toolkit.utils.file_io import write_text

from . import commands
from .site import Options, Site

_SAVE_LEAD_S = 120
_CORES_PER_GPU = 4
_LONGEST_LEAD_S = 65535  # Slurm's own limit
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_TASK_OPTIONS = {"ntasks", "ntasks-per-node", "ntasks-per-gpu", "ntasks-per-socket"}
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"}


@dataclasses.dataclass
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
    processes: int = 1
    machines: int = 1
    flags: Sequence[str] = ()
    throttle: int = 0

    def show(self) -> None:
        """Print the script, without writing any file or calling Slurm."""
        options = self._options(gpus=self._devices() != {"cpu"})
        print(self._script(options), end="")
        if self._gpus_depend_on_partition() and "gpus-per-node" in options:
            print("note: on a partition without GPUs, none are requested.", file=sys.stderr)

    def submit(self) -> str:
        """Freeze the configs, queue the job and return its id."""
        gpus = self._devices() != {"cpu"}
        if self._gpus_depend_on_partition():
            partition = self.site.options.get("partition") or os.environ.get("SBATCH_PARTITION")
            gpus = commands.has_gpus(str(partition) if partition else None)
        options = self._options(gpus)
        script = self._script(options)
        for folder, cfg in self.runs.items():
            freeze_config(folder, cfg)
        write_text(self.folder / LAUNCH / "job.sh", script)
        job = _sbatch(script, options)
        for index, folder in enumerate(self.runs):
            commands.record_job(folder, f"{job}_{index}" if self.throttle else job)
        return job

    def submit_sequel(self, job: str, words: Sequence[str]) -> str:
        """Queue the command `toolkit WORDS`, to run once `job` has ended. Return its job id."""
        options = self._options(gpus=False) | {"dependency": f"afterany:{job}"}
        del options["array"], options["signal"]
        options["output"] = str(options.get("output", "slurm-%j.out")).replace("%A_%a", "%j")
        command = f"exec {self._python} -m toolkit {shlex.join(words)}"
        return _sbatch("\n".join(["#!/bin/bash", "set -e", *self.site.setup, command]), options)

    @property
    def _python(self) -> str:
        return shlex.quote(os.path.expanduser(self.site.python) or sys.executable)

    def _devices(self) -> set[str]:
        return {cfg.MODEL.DEVICE.lower().partition(":")[0] for cfg in self.runs.values()}

    def _gpus_depend_on_partition(self) -> bool:
        chosen = self.site.options.keys() & _GPU_OPTIONS
        return "auto" in self._devices() and "cuda" not in self._devices() and not chosen

    def _options(self, gpus: bool) -> Options:
        name = self.folder.name if self.folder.name.isprintable() else "toolkit"
        options: Options = {"job-name": name, "open-mode": "append"}
        if "output" not in self.site.options:
            options["output"] = self._log_pattern()
        options |= self._resources(gpus) | self.site.options
        options |= {"requeue": True, "signal": f"B:USR1@{self._save_lead()}"}
        if self.throttle:
            options["array"] = f"0-{len(self.runs) - 1}%{self.throttle}"
        return {name: value for name, value in options.items() if value is not False}

    def _log_pattern(self) -> str:
        folder = str(self.folder / LAUNCH)
        if "\\" in folder or not folder.isprintable():
            raise UserError(
                f"Slurm cannot keep its log in {folder!r}, for a backslash or a control character. "
                "Change OUTPUT_DIR, or add --sbatch output=FILE."
            )
        return f"{folder.replace('%', '%%')}/slurm-{'%A_%a' if self.throttle else '%j'}.out"

    def _resources(self, gpus: bool) -> Options:
        """Ask for one task per machine, which starts its ranks, unless the user sets tasks."""
        given = {name: value for name, value in self.site.options.items() if value is not False}
        if self.machines > 1 and given.get("nodes", str(self.machines)) != str(self.machines):
            raise UserError("--num-machines and the sbatch option nodes disagree. Give only one.")
        if own_tasks := given.keys() & _TASK_OPTIONS:
            if self.processes > 1:
                raise UserError(
                    f"With the sbatch option {own_tasks.pop()}, each of Slurm's tasks is one rank. "
                    "Leave out either that or --num-gpus."
                )
            return {"nodes": str(self.machines)} if self.machines > 1 else {}
        options: Options = {"nodes": str(self.machines), "ntasks-per-node": "1"}
        if gpus and not given.keys() & _GPU_OPTIONS:
            options["gpus-per-node"] = str(self.processes)
        if "cpus-per-gpu" not in given:
            threads = [cfg.NUM_THREADS for cfg in self.runs.values() if cfg.NUM_THREADS != "auto"]
            cores = max([*threads, _CORES_PER_GPU if gpus else 1])
            options["cpus-per-task"] = str(self.processes * cores)
        return options

    def _save_lead(self) -> int:
        limit = time_limit(str(self.site.options.get("time") or 0))
        lead = self.site.save_lead or min(_SAVE_LEAD_S, limit // 4 or _SAVE_LEAD_S)
        if lead >= (most := min(limit or _LONGEST_LEAD_S, _LONGEST_LEAD_S)):
            raise UserError(
                f"--save-lead is {lead} seconds; it must be less than {most}. Lower it, or raise "
                "--time."
            )
        return lead

    def _script(self, options: Options) -> str:
        configs = [shlex.quote(str(frozen_config_path(*run))) for run in self.runs.items()]
        flags = ["--resume", "--num-gpus", str(self.processes), *self.flags]
        if self.throttle:
            choice = ["configs=(", *(f"  {config}" for config in configs), ")"]
            choice += ['config="${configs[$SLURM_ARRAY_TASK_ID]}"']
        else:
            choice = [f"config={configs[0]}"]
            choice += ['unset "${!SLURM_ARRAY_@}"  # they can only be those of a submitting job']
        lines = [
            "#!/bin/bash",
            *(_directive(name, value) for name, value in options.items()),
            "",
            "set -e",
            "trap '' USR1  # until there is a run to save",
            *(line.rstrip("\n") for line in self.site.setup),
            "",
            *choice,
            "# Runs `srun toolkit train`, and requeues this job if the run has to go on.",
            f'exec {self._python} -m toolkit.cli.slurm.job "$config" {shlex.join(flags)}',
        ]
        _check_syntax(self.site.setup)
        return "\n".join(lines) + "\n"


def _sbatch(script: str, options: Options) -> str:
    # The options are passed as flags, because SBATCH_* variables override a script's own lines.
    flags = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    return commands.sbatch(script, flags)


def time_limit(text: str) -> int:
    """Convert Slurm's time format to seconds, rounded up to whole minutes. 0 means no limit."""
    if text.lower() in ("infinite", "unlimited", "-1"):
        return 0
    if not (match := _TIME.fullmatch(text)):
        raise UserError(f"--time is {text!r}; expected minutes, H:MM:SS or DAYS-HOURS.")
    days, first, second, third = (int(part or 0) for part in match.groups())
    has_hours = match[1] is not None or match[4] is not None
    hours, minutes, seconds = (first, second, third) if has_hours else (0, first, second)
    return 60 * ((days * 24 + hours) * 60 + minutes - (-seconds // 60))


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
