"""Deciding whether a Slurm job should start again, and requeueing it even if Slurm is flaky."""

import time
from typing import NamedTuple

from toolkit.utils import UserError

from .commands import call

# A job that is ending is killed after the cluster's KillWait, so squeue gets only short timeouts.
_QUERY_PAUSES_S = (1, 2, 0)
_QUERY_S = 5
_REQUEUE_PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 120)
_REQUEUE_S = 30


class JobRecord(NamedTuple):
    """Slurm's record of this job. Times are Unix times in seconds, or 0 if they are not set."""

    state: str
    reason: str = ""
    restarts: int = 0
    started: int = 0
    preempted: int = 0
    ended: int = 0

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING")


def decide(
    record: JobRecord, restarts: int, warned: bool, progressed: bool, errors: str
) -> tuple[bool, str]:
    """Return whether to requeue a run that a signal stopped, and the reason.

    Args:
        record: Slurm's current record of the job.
        restarts: The job's restart count when this start began.
        warned: Whether the warning of the time limit arrived.
        progressed: Whether this start saved more steps than it began with.
        errors: The end of srun's standard error.
    """
    if record.restarts > restarts:
        return False, "Slurm has requeued the job."
    # Once a job is ending, Slurm's record looks the same after a pre-emption as after a scancel in
    # the pre-emption's grace period. So Slurm's notice to the tasks must also name that cause.
    ended_by_it = record.ended - record.preempted <= 1 and "DUE TO PREEMPTION" in errors
    if record.preempted >= record.started > 0 and (record.is_running or ended_by_it):
        return True, "The job was pre-empted."
    if not (record.reason == "TimeLimit" or (warned and record.is_running)):
        return False, "The job was stopped on request, so it is not requeued."
    if not progressed:
        return False, "This start saved no new step, so the job is not requeued. Raise --time."
    return True, "The time limit is near."


def read_record(job: str) -> JobRecord | None:
    """Ask squeue for the job's record. Return None if there is no answer in a few tries."""
    fields = "State:30,RestartCnt:30,StartTime:30,PreemptTime:30,EndTime:30,Reason:60"
    query = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "-O", fields]
    for pause in _QUERY_PAUSES_S:
        try:
            state, *numbers, reason = call(*query, timeout=_QUERY_S).split(maxsplit=5)
        except (UserError, ValueError) as error:
            print(f"warning: Slurm did not tell the job's state. {error}", flush=True)
            time.sleep(pause)
            continue
        return JobRecord(state, reason.strip(), *(int(n) if n.isdecimal() else 0 for n in numbers))
    return None


def infer_record(restarts: int, terminated: bool, errors: str) -> JobRecord:
    """Reconstruct the record without squeue, from SIGTERM and Slurm's notice in `errors`."""
    if "DUE TO JOB REQUEUE" in errors or "DUE TO NODE FAILURE" in errors:
        return JobRecord("COMPLETING", restarts=restarts + 1)
    if "DUE TO TIME LIMIT" in errors:
        return JobRecord("COMPLETING", "TimeLimit")
    state = "COMPLETING" if terminated else "RUNNING"
    if "DUE TO PREEMPTION" in errors:
        return JobRecord(state, started=1, preempted=1)
    return JobRecord(state)


def requeue(job: str, restarts: int) -> None:
    """Requeue the job, and raise a UserError if Slurm still refuses after several minutes.

    `restarts` is the job's restart count before the requeue.
    """
    for pause in _REQUEUE_PAUSES_S:
        try:
            call("scontrol", "requeue", job, timeout=_REQUEUE_S)
            return
        except UserError as error:
            print(f"warning: {error}", flush=True)
        time.sleep(pause)
        record = read_record(job)
        if record and record.restarts > restarts:
            return  # the requeue worked, and only Slurm's answer was lost
    raise UserError(f"Slurm did not requeue job {job}. Submit the run again with --resume.")
