"""Whether a Slurm job should start again, and having it do so though Slurm answers badly."""

import dataclasses
import os
import time

from toolkit.utils import UserError

from . import commands

# A job that is ending has only the cluster's KillWait, so squeue gets little time.
_QUERY_PAUSES_S = (1, 2, 0)
_QUERY_S = 5
_REQUEUE_PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 120)
_REQUEUE_S = 30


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


def own_job() -> str:
    """The plain id of an array's last task stands for the whole array."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def read_record(job: str) -> JobRecord | None:
    """None if Slurm gives no answer in a few tries."""
    fields = "State:30,RestartCnt:30,StartTime:30,PreemptTime:30,EndTime:30,Reason:60"
    query = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "-O", fields]
    for pause in _QUERY_PAUSES_S:
        try:
            state, *numbers, reason = commands.call(*query, timeout=_QUERY_S).split(maxsplit=5)
        except (UserError, ValueError) as error:
            print(f"warning: Slurm did not tell the job's state. {error}", flush=True)
            time.sleep(pause)
            continue
        return JobRecord(state, reason.strip(), *(int(n) if n.isdecimal() else 0 for n in numbers))
    return None


def infer_record(restarts: int, terminated: bool, errors: str) -> JobRecord:
    """The record as far as SIGTERM and Slurm's notice to the tasks, in `errors`, show it."""
    if "DUE TO JOB REQUEUE" in errors or "DUE TO NODE FAILURE" in errors:
        return JobRecord("COMPLETING", restarts=restarts + 1)
    if "DUE TO TIME LIMIT" in errors:
        return JobRecord("COMPLETING", "TimeLimit")
    state = "COMPLETING" if terminated else "RUNNING"
    if "DUE TO PREEMPTION" in errors:
        return JobRecord(state, started=1, preempted=1)
    return JobRecord(state)


def requeue(job: str, restarts: int) -> None:
    """Raises UserError if Slurm refuses for minutes. `restarts` is the count before this."""
    for pause in _REQUEUE_PAUSES_S:
        try:
            commands.call("scontrol", "requeue", job, timeout=_REQUEUE_S)
            return
        except UserError as error:
            print(f"warning: {error}", flush=True)
        time.sleep(pause)
        if (record := read_record(job)) and record.restarts > restarts:
            return  # only the answer was lost
    raise UserError(f"Slurm did not requeue job {job}. Submit the run again with --resume.")
