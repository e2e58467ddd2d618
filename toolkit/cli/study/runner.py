"""Running a sweep: through the rungs of `--prune`, if there are any, and then to the end."""

import argparse
import shlex
import shutil
import sys
import tempfile
import textwrap
from collections import Counter
from contextlib import nullcontext, suppress
from pathlib import Path

from toolkit.runs import RunFolder
from toolkit.utils import UserError, device, signals
from toolkit.utils.errors import EXIT_FAILED, EXIT_PREEMPTED

from ..preflight import require_inputs
from ..slurm.commands import jobs_in_queue, largest_array
from ..slurm.script import Job
from ..slurm.site import Site
from .formats import as_text
from .pool import OUTPUT, Pool, divide_machine
from .runs import read_run, record_command
from .sweep_file import Sweep
from .table import build_table
from .trials import Trial, build_trials, choose_rungs, losers, merged

_SLURM_JOBS = 16
_REHEARSAL = {
    "MODEL.COMPILE": False,
    "TEST.MAX_BATCHES": 1,
    "TENSORBOARD.ENABLED": False,
    "WANDB.ENABLED": False,
    "MLFLOW.ENABLED": False,
}


class SweepRunner:
    """Starts the trials that are due, on this machine or, if there is a `site`, on Slurm.

    Args:
        args: The flags of `toolkit sweep`.
        command: The words after `toolkit`, which a report shows and a later Slurm job repeats.
        can_fork: Whether this process has started no threads yet.
    """

    def __init__(
        self,
        sweep: Sweep,
        args: argparse.Namespace,
        command: list[str],
        site: Site | None,
        can_fork: bool,
    ) -> None:
        self.args = args
        self.command = command
        self.site = site
        trials = self.trials = build_trials(sweep, args.eval_only)
        self.root = Path(trials[0].cfg.OUTPUT_DIR).parent
        self.ended = Counter[str]()
        cores = device.usable_cores()
        gpus = [] if site else device.gpus_to_share([trial.cfg.MODEL.DEVICE for trial in trials])
        # All trials count, not only the due ones, so that a repeated command uses as many threads.
        slots = divide_machine(cores, gpus, args.num_gpus, args.jobs, len(trials))
        # Scores depend on the number of threads, and pruning's decisions must not depend on --jobs.
        jobs = None if args.prune else args.jobs
        share = divide_machine(cores, gpus, args.num_gpus, jobs, len(trials))[0].cores
        threads = len(share) // args.num_gpus
        self.pool = Pool(slots, args.num_gpus, threads, can_fork and not gpus)

    def run(self) -> int:
        args = self.args
        trials = self.trials
        rungs = choose_rungs(trials) if args.prune else ()
        self._check()
        if signals.stop_requested():
            return EXIT_PREEMPTED
        trains_here = not (self.site or args.dry_run)
        with nullcontext() if args.dry_run else RunFolder(self.root).lock():
            if not args.dry_run and args.after_rung < 0:
                record_command(self.root, f"toolkit {shlex.join(self.command)}")
            for number, rung in enumerate([*rungs, ""]):
                flags = ["--stop-at", rung] if rung else []
                if args.eval_only:
                    flags.append("--eval-only")
                has_run = number <= args.after_rung
                due, is_busy = self._select(trials, rung, retry=not has_run)
                if due and has_run:
                    print("The array was cut short. Run the same command again to go on.")
                elif due and self.site:
                    self._submit(self.site, due, flags, f"--after-rung={number}" if rung else "")
                elif trains_here:
                    self._run_here(due, flags)
                if not rung or is_busy or (due and not trains_here) or self._is_stopped():
                    break
                lost = losers(trials, rung)
                for trial in trials:
                    if trial.setting in lost and not args.dry_run:
                        RunFolder(trial.folder).record_pruned()
                trials = [trial for trial in trials if trial.setting not in lost]
        return self._conclude() if trains_here else 0

    def _check(self) -> None:
        args = self.args
        trials = self.trials
        site = self.site
        may_appear = bool(site and site.may_make_files)
        require_inputs([trial.cfg for trial in trials if not trial.done], may_appear)
        has_begun = any(RunFolder.of(trial.cfg).has_checkpoint() for trial in trials)
        needs_cluster = site and (may_appear or args.num_gpus > 1 or self._queued())
        if not (args.skip_check or has_begun or needs_cluster or args.after_rung >= 0):
            # A mistake counts as shared if the last trial, which differs most, fails alike.
            error = self._rehearse(trials[0])
            if error and error == self._rehearse(trials[-1]):
                raise UserError(f"{error}\nNo trial was started. --skip-check would start them.")

    def _rehearse(self, trial: Trial) -> str:
        """Start a trial in a temporary folder, and return the mistake that this shows, if any.

        A login node uses its CPU and takes no step. Only a mistake in the input counts there, since
        any other error may come from the machine.
        """
        with tempfile.TemporaryDirectory(prefix="toolkit-check-") as folder:
            changes = {**_REHEARSAL, "OUTPUT_DIR": folder}
            if self.site:
                changes |= {"MODEL.DEVICE": "cpu", "SOLVER.AMP.ENABLED": False}
            # Hooks may act outside the run, and must not see a step that is not the run's.
            flags = ["--stop-at", "0" if self.site or trial.cfg.HOOKS else "1"]
            cfg = merged(trial.cfg, changes)
            for _, status, error in self.pool.run({Path(folder): cfg}, flags):
                is_mistake = status == 2 or (status == 1 and not self.site)
                if is_mistake and not RunFolder(folder).has_checkpoint():
                    return error
        return ""

    def _queued(self) -> dict[Path, str]:
        can_ask = shutil.which("squeue") and not self.args.dry_run
        return jobs_in_queue(trial.folder for trial in self.trials) if can_ask else {}

    def _select(self, trials: list[Trial], rung: str, retry: bool) -> tuple[list[Trial], bool]:
        """Return the trials to start, and whether any others are still running or queued."""
        # With --dry-run, only the sbatch script goes to standard output, so it can be redirected.
        out = sys.stderr if self.site and self.args.dry_run else sys.stdout
        due = []
        counts = Counter[str]()
        queued = self._queued()
        for trial in trials:
            folder = RunFolder(trial.folder)
            name = Path(trial.cfg.OUTPUT_DIR).name
            if trial.done:
                state = "finished"
            elif rung in folder.stops():
                state = "scored"
            elif folder.is_locked():
                state = "running"
            elif trial.folder in queued:
                state = "queued"
            elif not retry and folder.status().get("state") == "failed":
                state = "failed"
            else:
                state = "to run"
                due.append(trial)
                for key, change in trial.changes.items():
                    print(f"warning: {name} began with another {key}: {change}", file=out)
            counts[state] += 1
            if self.args.dry_run:
                print(f"{state:<9}{name}", file=out)
        goal = f", up to {rung}" if rung else ""
        print(f"{len(trials)} trials in {self.root}{goal}: {_tally(counts)}.", file=out, flush=True)
        return due, "running" in counts or "queued" in counts

    def _submit(self, site: Site, due: list[Trial], flags: list[str], sequel_flag: str) -> None:
        args = self.args
        if not args.dry_run and len(due) > (most := largest_array()):
            print(f"An array holds {most} trials here. Run the command again for the others.")
            due = due[:most]
        runs = {trial.folder: trial.cfg for trial in due}
        job = Job(site, self.root, runs, args.num_gpus, 1, flags, args.jobs or _SLURM_JOBS)
        if array := job.submit(args.dry_run):
            print(f"Submitted job {array}, an array of {len(due)}, {job.throttle} at a time.")
            if sequel_flag:
                sequel = job.submit_sequel(array, [*self.command, sequel_flag])
                print(f"After it, job {sequel} will prune the trials and submit the rest.")
            print(f"Follow it with: toolkit compare {shlex.quote(str(self.root))}")

    def _run_here(self, due: list[Trial], flags: list[str]) -> None:
        runs = {trial.folder: trial.cfg for trial in due}
        count = 0
        for count, (folder, status, error) in enumerate(self.pool.run(runs, flags), 1):
            if status:
                state = "failed" if error else "stopped"
            else:
                state = "scored" if flags else "finished"
                RunFolder(folder).forget_failure()  # An evaluation writes no status of its own.
            self.ended[state] += 1
            print(f"[{count}/{len(due)}] {state:<9}{folder.relative_to(self.root)}", flush=True)
            if error:
                print(textwrap.indent(f"{error}\nSee {folder / OUTPUT}", "    "), flush=True)
        self.ended["not started"] += len(due) - count

    def _is_stopped(self) -> bool:
        return self.ended["stopped"] + self.ended["not started"] > 0

    def _conclude(self) -> int:
        status = EXIT_FAILED if self.ended["failed"] else 0
        if self._is_stopped():
            status = EXIT_PREEMPTED
        if status:
            print(f"{_tally(self.ended)}. Run the same command again to resume or retry.")
        with suppress(UserError):  # `toolkit compare` will report a damaged folder.
            runs = [read_run(Path(trial.cfg.OUTPUT_DIR)) for trial in self.trials]
            if any(run.results for run in runs):
                print(as_text(build_table([run for run in runs if run.state != "pruned"])), end="")
        print(f"See more with: toolkit compare {shlex.quote(str(self.root))}")
        return status


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)
