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

from toolkit.cli.launch_folder import TAIL_BYTES, explain_exit
from toolkit.runs import RunFolder
from toolkit.utils import UserError, exit_status, output
from toolkit.utils.errors import EXIT_PREEMPTED

from .requeue import JobRecord, decide, infer_record, own_job, read_record, requeue

# srun exits with the worst status of its tasks, and kills the other tasks as soon as one has exited
# with 75. A run that stopped properly may therefore show any of these statuses.
_ENDING = (signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL)
_STOPPED = (EXIT_PREEMPTED, *(128 + number for number in _ENDING), *(-n for n in _ENDING))

# Requeue at least this long before the job's end, when Slurm may kill this process too.
_LAST_CHANCE_S = 10
_POLL_S = 0.2
_QUERY_PERIOD_S = 3
_LONGEST_QUERY_PERIOD_S = 60


class _Start:
    """One start of the job: its srun process, and the signals that have arrived since."""

    def __init__(self, arguments: list[str]) -> None:
        self.folder, self.job = RunFolder(Path(arguments[0]).parents[1]), own_job()
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.before = self.folder.status()
        self.warned = self.terminated = self.requeued = False
        self._tail, self._next_query, self._said = b"", 0.0, ""
        cores = os.environ.get("SLURM_CPUS_PER_TASK")  # some versions of srun do not inherit it
        srun = ["srun", "--export=ALL", "--kill-on-bad-exit=1"]
        if cores:
            srun.append(f"-c{cores}")
        train = [sys.executable, "-m", "toolkit", "train", "--config-file", *arguments]
        self._process = subprocess.Popen([*srun, *train], stderr=subprocess.PIPE)
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._pass_on)

    def _pass_on(self, number: int, frame: object) -> None:
        """Ask the run to save and stop, while this process stays alive to requeue the job.

        The signal sent is always SIGUSR1, which srun forwards. On SIGTERM, srun kills its tasks.
        """
        self.warned |= number == signal.SIGUSR1
        self.terminated |= number == signal.SIGTERM
        self._next_query = time.time() + _POLL_S
        self._process.send_signal(signal.SIGUSR1)

    @property
    def errors(self) -> str:
        """The end of srun's standard error."""
        return self._tail.decode(errors="replace")

    def _copy_errors(self) -> None:
        for line in self._process.stderr or ():
            self._tail = (self._tail + line)[-TAIL_BYTES:]
            output.tell(line.decode(errors="replace").removesuffix("\n"))

    def wait(self) -> int:
        """Wait for srun to end, and return its exit status."""
        copier = threading.Thread(target=self._copy_errors)
        copier.start()
        while self._process.poll() is None:
            time.sleep(_POLL_S)
            is_stopping = self.warned or self.terminated or b"DUE TO PREEMPTION" in self._tail
            if is_stopping and not self.requeued and time.time() >= self._next_query:
                self._requeue_while_possible()
        copier.join()
        return self._process.returncode

    def _requeue_while_possible(self) -> None:
        """Requeue the job shortly before its end, even if the run has not saved yet.

        A long step may outlast the job. The run then resumes from its last periodic checkpoint.
        """
        self._next_query = math.inf
        record = self.record()
        left = (record.ended or math.inf) - _LAST_CHANCE_S - time.time() if record.is_running else 0
        pause = min(left, _LONGEST_QUERY_PERIOD_S) if left > 0 else _QUERY_PERIOD_S
        self._next_query = min(self._next_query, time.time() + pause)
        if left <= 0 and self._process.poll() is None:
            self.settle(record, is_final=False)

    def record(self) -> JobRecord:
        return read_record(self.job) or infer_record(self.restarts, self.terminated, self.errors)

    def settle(self, record: JobRecord, is_final: bool = True) -> None:
        """Requeue the job if it should go on, and say why or why not."""
        saved = self.folder.status().get("steps_saved", 0)
        progressed = saved > self.before.get("steps_saved", 0)
        self.requeued, reason = decide(record, self.restarts, self.warned, progressed, self.errors)
        if self.requeued:
            print(f"{reason} Requeueing job {self.job}.", flush=True)
            requeue(self.job, self.restarts)
        elif reason != self._said:
            print(
                reason if is_final else f"The run is still stopping. So far: {reason}", flush=True
            )
        self._said = reason


@output.tolerant()  # A failure to write the log must not prevent the requeue.
def main(arguments: list[str]) -> int:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("This runs inside a Slurm job. Give the script to sbatch.")
    start = _Start(arguments)
    status, folder = start.wait(), start.folder
    after = folder.status()
    if status == 0:
        folder.forget_failure()  # It is from an earlier job: --eval-only writes no status.
        return 0
    if start.requeued:
        return EXIT_PREEMPTED
    record = start.record()
    reported = after != start.before and after.get("state") == "failed"
    asked = status == EXIT_PREEMPTED or start.warned or start.terminated
    signalled = asked or not record.is_running or record.preempted
    if reported or status not in _STOPPED or not signalled:
        if not reported:
            folder.record_failure(explain_exit(status, start.errors))
        print("The run failed, so the job is not requeued.")
        return status if status > 0 else 128 - status
    start.settle(record)
    return EXIT_PREEMPTED


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
