"""Deciding whether a Slurm job should start again, and requeueing it even if Slurm is flaky."""

import dataclasses
import os
import time

from toolkit.utils import UserError

from . import commands

# A job that is ending is killed after the cluster's KillWait, so squeue gets only short timeouts.
_QUERY_PAUSES_S = (1, 2, 0)
_QUERY_S = 5
_REQUEUE_PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 120)
_REQUEUE_S = 30


@dataclasses.dataclass(frozen=True)
class JobRecord:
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

    def was_preempted(self, errors: str) -> bool:
        """Return whether a pre-emption stopped the run, with no scancel after it.

        Once a job is ending, Slurm's record looks the same after a pre-emption as after a scancel
        in the pre-emption's grace period. Such a job therefore counts as pre-empted only if Slurm's
        notice to the tasks, in srun's standard error `errors`, also names that cause.
        """
        ended_by_it = self.ended - self.preempted <= 1 and "DUE TO PREEMPTION" in errors
        return self.preempted >= self.started > 0 and (self.is_running or ended_by_it)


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
    if record.was_preempted(errors):
        return True, "The job was pre-empted."
    if not (record.reason == "TimeLimit" or (warned and record.is_running)):
        return False, "The job was stopped on request, so it is not requeued."
    if not progressed:
        return False, "This start saved no new step, so the job is not requeued. Raise --time."
    return True, "The time limit is near."


def own_job() -> str:
    """Return this job's id, as `ARRAY_TASK` if the job is a task of an array.

    The plain id will not do there, because for an array's last task it means the whole array.
    """
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env["SLURM_JOB_ID"]


def read_record(job: str) -> JobRecord | None:
    """Ask squeue for the job's record. Return None if there is no answer in a few tries."""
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
            commands.call("scontrol", "requeue", job, timeout=_REQUEUE_S)
            return
        except UserError as error:
            print(f"warning: {error}", flush=True)
        time.sleep(pause)
        record = read_record(job)
        if record and record.restarts > restarts:
            return  # the requeue worked, and only Slurm's answer was lost
    raise UserError(f"Slurm did not requeue job {job}. Submit the run again with --resume.")
