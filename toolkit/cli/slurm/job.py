"""The program that a Slurm job runs: `python -m toolkit.cli.slurm.job CONFIG [TRAIN FLAG]...`.

It runs `toolkit train` on the frozen config under srun, forwards Slurm's warning of the time limit,
and requeues the job if the run is not finished.
"""

import math
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from signal import SIGKILL, SIGTERM, SIGUSR1

from toolkit.runs import RunFolder
from toolkit.utils import UserError, exit_status, output
from toolkit.utils.errors import EXIT_PREEMPTED

from ..launch_folder import TAIL, explain_exit
from .requeue import JobRecord, decide, infer_record, read_record, requeue

# Requeue at least this long before the job's end, when Slurm may kill this process too.
_LAST_CHANCE_S = 10
_POLL_S = 0.2
_QUERY_PERIOD_S = 3
_LONGEST_QUERY_PERIOD_S = 60


class _Start:
    """One start of the job: its srun process, and the signals that have arrived since.

    Attributes:
        before: The run's status when this start began.
        errors: The end of srun's standard error.
    """

    def __init__(self, arguments: list[str]) -> None:
        self.folder = RunFolder(Path(arguments[0]).parents[1])
        self.before = self.folder.status()
        self.restarts = int(os.getenv("SLURM_RESTART_COUNT", 0))
        self.job = os.environ["SLURM_JOB_ID"]
        # For the last task of an array, the plain id would mean the whole array.
        if task := os.getenv("SLURM_ARRAY_TASK_ID"):
            self.job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
        self.signals: set[int] = set()
        self.errors = ""
        self.said = ""
        self.requeued = False
        self.next_query = 0.0
        srun = ["srun", "--export=ALL", "--kill-on-bad-exit=1"]
        if cores := os.getenv("SLURM_CPUS_PER_TASK"):  # Some versions of srun do not inherit it.
            srun.append(f"-c{cores}")
        srun += [sys.executable, "-m", "toolkit", "train", "--config-file", *arguments]
        self.process = subprocess.Popen(srun, stderr=subprocess.PIPE)
        for number in SIGTERM, SIGUSR1:
            signal.signal(number, self.pass_on)

    def pass_on(self, number: int, frame: object) -> None:
        """Ask the run to save and stop, while this process stays alive to requeue the job.

        The signal sent is always SIGUSR1, which srun forwards. On SIGTERM, srun kills its tasks.
        """
        self.signals.add(number)
        self.next_query = time.time() + _POLL_S
        self.process.send_signal(SIGUSR1)

    def copy_errors(self) -> None:
        for raw in self.process.stderr or ():
            line = raw.decode(errors="replace")
            self.errors = (self.errors + line)[-TAIL:]
            sys.stderr.write(line)

    def run(self) -> int:
        """Wait for srun to end, requeue the job if it should go on, and return its exit status."""
        copier = threading.Thread(target=self.copy_errors)
        copier.start()
        while self.process.poll() is None:
            time.sleep(_POLL_S)
            is_stopping = self.signals or "DUE TO PREEMPTION" in self.errors
            if is_stopping and not self.requeued and time.time() >= self.next_query:
                self.requeue_while_possible()
        copier.join()
        status = self.process.returncode
        if status == 0:
            self.folder.forget_failure()  # It is from an earlier job: --eval-only writes no status.
            return 0
        if self.requeued:
            return EXIT_PREEMPTED
        after = self.folder.status()
        record = self.record()
        reported = after != self.before and after.get("state") == "failed"
        code = status if status > 0 else 128 - status
        # srun exits with the worst status of its tasks, and kills the others as soon as one has
        # exited with 75. So a run that stopped properly may also seem to have been killed.
        signalled = self.signals or not record.is_running or record.preempted
        seems_killed = signalled and code - 128 in (SIGTERM, SIGUSR1, SIGKILL)
        if not reported:
            if code == EXIT_PREEMPTED or seems_killed:
                self.settle(record)
                return EXIT_PREEMPTED
            self.folder.record_failure(explain_exit(status, self.errors))
        print("The run failed, so the job is not requeued.")
        return code

    def requeue_while_possible(self) -> None:
        """Requeue the job shortly before its end, even if the run has not saved yet.

        A long step may outlast the job. The run then resumes from its last periodic checkpoint.
        """
        self.next_query = math.inf  # A signal that arrives during the query lowers this again.
        record = self.record()
        left = (record.ended or math.inf) - _LAST_CHANCE_S - time.time() if record.is_running else 0
        pause = min(left, _LONGEST_QUERY_PERIOD_S) if left > 0 else _QUERY_PERIOD_S
        self.next_query = min(self.next_query, time.time() + pause)
        if left <= 0 and self.process.poll() is None:
            self.settle(record, "The run is still stopping. So far: ")

    def record(self) -> JobRecord:
        terminated = SIGTERM in self.signals
        return read_record(self.job) or infer_record(self.restarts, terminated, self.errors)

    def settle(self, record: JobRecord, preface: str = "") -> None:
        """Requeue the job if it should go on, and say why or why not."""
        progressed = self.folder.status().get("steps_saved", 0) > self.before.get("steps_saved", 0)
        warned = SIGUSR1 in self.signals
        self.requeued, reason = decide(record, self.restarts, warned, progressed, self.errors)
        if self.requeued:
            print(f"{reason} Requeueing job {self.job}.", flush=True)
            requeue(self.job, self.restarts)
        elif reason != self.said:
            print(preface + reason, flush=True)
        self.said = reason


@output.tolerant()  # A failure to write the log must not prevent the requeue.
def main() -> int:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("This runs inside a Slurm job. Give the script to sbatch.")
    return _Start(sys.argv[1:]).run()


if __name__ == "__main__":
    sys.exit(exit_status(main))
