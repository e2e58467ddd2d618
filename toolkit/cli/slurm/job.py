"""The inside of a Slurm job: `python -m toolkit.cli.slurm.job FROZEN_CONFIG [TRAIN FLAG]...`.

It runs `toolkit train` under srun, passes on the warning of the time limit, and requeues the job
if the run has to go on.
"""

import dataclasses
import os
import signal
import subprocess
import sys
from pathlib import Path

from toolkit.cli.launch_folder import TAIL_BYTES, explain_exit, record_failure
from toolkit.utils import UserError, exit_status
from toolkit.utils.errors import EXIT_PREEMPTED
from toolkit.utils.run_status import STATUS, read_json

from . import commands

# srun gives the worst status of its tasks, and kills the others as soon as one has exited with 75.
_ENDING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL)
_STOPPED = (EXIT_PREEMPTED, *(128 + number for number in _ENDING), *(-n for n in _ENDING))


@dataclasses.dataclass(frozen=True)
class JobRecord:
    """What Slurm knows of this job. Times are in seconds, and 0 if they are not set."""

    state: str
    reason: str = ""
    restarts: int = 0
    started: int = 0
    preempted: int = 0
    ended: int = 0

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING")

    def was_preempted(self, errors: str) -> bool:
        """Whether a pre-emption stopped the run, with no scancel after it. `errors` are srun's.

        Slurm's record of a job that is ending does not tell a pre-emption from a scancel in its
        grace period, so such a job counts only if the notice to its tasks names the cause too.
        """
        ended_by_it = self.ended - self.preempted <= 1 and "DUE TO PREEMPTION" in errors
        return self.preempted >= self.started > 0 and (self.is_running or ended_by_it)


def decide(
    record: JobRecord, restarts: int, warned: bool, progressed: bool, errors: str
) -> tuple[bool, str]:
    """Whether to requeue a run that a signal stopped, and why.

    Args:
        restarts: the job's restart count when this start began.
        warned: the warning of the time limit came.
        progressed: this start saved steps beyond those that it began with.
        errors: the end of srun's standard error.
    """
    if record.restarts > restarts:
        return False, "Slurm has requeued the job."
    if record.was_preempted(errors):
        return True, "The job was pre-empted."
    if not (record.reason == "TimeLimit" or (warned and record.is_running)):
        return False, "The job was stopped on request, so it is not requeued."
    if not progressed:
        return False, "This start saved no new step, so the job is not requeued. Raise --time."
    return True, "The time limit is near."


def _job_id() -> str:
    """The plain id of an array's last task stands for the whole array."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def _read_record(job: str) -> JobRecord:
    fields = "State:30,RestartCnt:30,StartTime:30,PreemptTime:30,EndTime:30,Reason:60"
    line = commands.call("squeue", "--noheader", "--states=all", f"--jobs={job}", "-O", fields)
    state, *numbers, reason = line.split(maxsplit=5)
    return JobRecord(state, reason.strip(), *(int(n) if n.isdecimal() else 0 for n in numbers))


def _train(arguments: list[str]) -> tuple[int, bool, str]:
    """srun's exit status, whether the time limit's warning came, and the end of the errors."""
    cores = os.environ.get("SLURM_CPUS_PER_TASK")  # some versions of srun do not inherit it
    srun = ["srun", "--export=ALL", "--kill-on-bad-exit=1", *([f"-c{cores}"] if cores else [])]
    command = [*srun, sys.executable, "-m", "toolkit", "train", "--config-file", *arguments]
    warned, tail = False, b""

    def pass_on(number: int, frame: object) -> None:
        nonlocal warned
        warned = True
        process.send_signal(number)

    # Slurm sends SIGTERM to the tasks itself. This process has to outlive their save.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        signal.signal(signal.SIGUSR1, pass_on)
        for line in process.stderr or ():
            tail = (tail + line)[-TAIL_BYTES:]
            os.write(2, line)
    return process.returncode, warned, tail.decode(errors="replace")


def main(arguments: list[str]) -> int:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("This runs inside a Slurm job. Give the script to sbatch.")
    folder, job = Path(arguments[0]).parents[1], _job_id()
    before = read_json(folder / STATUS)
    status, warned, errors = _train(arguments)
    if status == 0:
        if read_json(folder / STATUS).get("state") == "failed":
            (folder / STATUS).unlink()  # an earlier job's: --eval-only writes no status of its own
        return 0
    after, record = read_json(folder / STATUS), _read_record(job)
    reported = after != before and after.get("state") == "failed"
    signalled = status == EXIT_PREEMPTED or warned or not record.is_running or record.preempted
    if reported or status not in _STOPPED or not signalled:
        if not reported:
            record_failure(folder, explain_exit(status, errors))
        print("The run failed, so the job is not requeued.")
        return status if status > 0 else 128 - status
    progressed = after.get("steps_saved", 0) > before.get("steps_saved", 0)
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    requeue, reason = decide(record, restarts, warned, progressed, errors)
    print(reason + (f" Requeueing job {job}." if requeue else ""), flush=True)
    if requeue:
        commands.call("scontrol", "requeue", job)
    return EXIT_PREEMPTED


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
