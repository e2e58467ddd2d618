"""`toolkit sweep`."""

import argparse
import collections
import contextlib
import functools
import gc
import importlib
import shlex
import shutil
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from toolkit.runs import RunFolder
from toolkit.utils import ArgumentParser, UserError, signals
from toolkit.utils.arguments import positive_int
from toolkit.utils.errors import EXIT_FAILED, EXIT_PREEMPTED

from .launch_folder import freeze_config
from .slurm.commands import jobs_in_queue, largest_array
from .slurm.script import Job
from .slurm.site import Site, add_slurm_flags, site_from_flags, slurm_flags_given
from .study import pool
from .study.formats import as_text
from .study.runs import read_run, record_command
from .study.sweep_file import load_sweep
from .study.table import build_table

if TYPE_CHECKING:
    from .study.trials import Trial

_SLURM_JOBS = 16
_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart SOLVER.BASE_LR 0.1,0.01 SEED 0,1,2
  %(prog)s --config-file quickstart --draws 20 SOLVER.BASE_LR 'loguniform(1e-3,1)'
  %(prog)s --config-file studies/prune_fashion_mnist --prune
  %(prog)s --config-file studies/optimizers --slurm --jobs 8 --time 30

Run the same command again to skip the finished trials and resume the others.
"""


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="toolkit sweep",
        description="Train a grid or random draws of configs.",
        epilog=_EXAMPLES,
    )
    add = parser.add_argument
    add(
        "--config-file",
        "--sweep-file",
        required=True,
        metavar="FILE",
        help="a config or a NAME.sweep.yaml file, by its path or its shipped name",
    )
    add("--draws", type=positive_int, metavar="N", help="try N random settings, not the whole grid")
    add("--draw-seed", type=int, metavar="S", help="chooses the draws (default: 0)")
    add(
        "--jobs",
        type=positive_int,
        metavar="N",
        help=f"trials at a time (default: one per GPU, or else per core; {_SLURM_JOBS} on Slurm)",
    )
    add(
        "--num-gpus",
        "--num-procs",
        type=positive_int,
        default=1,
        metavar="N",
        help="processes per trial",
    )
    modes = parser.add_mutually_exclusive_group().add_argument
    modes("--prune", action="store_true", help="stop the worse trials early, by validation scores")
    modes("--eval-only", action="store_true", help="score the finished trials on DATASETS.TEST")
    add("--skip-check", action="store_true", help="do not try a trial's start beforehand")
    # On Slurm, the job that follows a rung's array repeats the command with that rung's number.
    add("--after-rung", type=int, default=-1, help=argparse.SUPPRESS)
    add("--dry-run", action="store_true", help="check and list the trials, and start none")
    add("--slurm", action="store_true", help="submit the trials as a Slurm array")
    add_slurm_flags(parser)
    parser.add_overrides("KEY A,B,C varies a key, and KEY VALUE fixes one")
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if not args.slurm and (flags := slurm_flags_given(args)):
        raise UserError(f"{flags[0]} is for Slurm. Add --slurm, or leave it out.")
    site = site_from_flags(args) if args.slurm else None
    sweep = load_sweep(args.config_file)
    sweep.override(args.opts)
    space = sweep.space
    space.draws = args.draws or space.draws
    space.draw_seed = space.draw_seed if args.draw_seed is None else args.draw_seed
    if not (space.grid or space.cases):
        raise UserError("Nothing varies. Give a key several values, such as SEED 0,1,2.")
    settings = space.settings()
    sweep.check_early(settings)

    can_fork = sys.platform == "linux" and "torch" not in sys.modules
    # The garbage collector would waste time on the many lasting objects of these imports. Once
    # they are frozen, it also does not write to their pages, which a forked trial would then copy.
    gc.disable()
    import torch

    if can_fork:
        # Importing a plugin could start torch's thread pool, and a forked trial would then hang.
        torch.set_num_threads(1)
    from .study.trials import build_trials

    # Every forked trial would otherwise import these for itself.
    importlib.import_module("toolkit.engine.writers.tensorboard")
    Image.preinit()
    gc.freeze()
    gc.enable()

    trials = build_trials(sweep, settings, args.eval_only)
    with signals.deferred():
        return _Study(argv, args, site, trials, can_fork).run()


class _Study:
    """Takes the trials through the rungs of --prune, if there are any, and then to their end."""

    def __init__(
        self,
        argv: list[str],
        args: argparse.Namespace,
        site: Site | None,
        trials: list["Trial"],
        can_fork: bool,
    ) -> None:
        from toolkit.utils.device import gpus_to_share, usable_cores

        self.argv, self.args, self.site, self.trials = argv, args, site, trials
        self.root = Path(trials[0].cfg.OUTPUT_DIR).parent
        gpus = [] if site else gpus_to_share([trial.cfg.MODEL.DEVICE for trial in trials])
        divide = functools.partial(pool.divide_machine, usable_cores(), gpus, args.num_gpus)
        # All trials count, not only the due ones, so that a repeated command uses as many threads.
        slots = divide(args.jobs, len(trials))
        if args.prune:
            # Scores depend on the number of threads, and decisions must not depend on --jobs.
            slots = [slot._replace(threads=divide(None, len(trials))[0].threads) for slot in slots]
        self.start = functools.partial(pool.run_trials, slots=slots, fork=can_fork and not gpus)
        self.counts = collections.Counter[str]()

    def run(self) -> int:
        from .study import pruning

        args, trials = self.args, self.trials
        rungs = pruning.choose_rungs(trials) if args.prune else ()
        self._check()
        if signals.stop_requested():
            return EXIT_PREEMPTED
        with contextlib.nullcontext() if args.dry_run else RunFolder(self.root).lock():
            if not args.dry_run and args.after_rung < 0:
                record_command(self.root, ["toolkit", "sweep", *self.argv])
            for number, rung in enumerate([*rungs, ""]):
                flags = ["--stop-at", rung] if rung else []
                if args.eval_only:
                    flags.append("--eval-only")
                has_run = number <= args.after_rung
                due, is_busy = self._select(trials, rung, retry=not has_run)
                if due and has_run:
                    print("The array was cut short. Run the same command again to go on.")
                elif due and self.site:
                    self._submit(self.site, due, flags, number if rung else None)
                elif not args.dry_run:
                    self._run_here(due, flags, rung)
                is_waiting = is_busy or (due and (self.site or args.dry_run))
                if is_waiting or not rung or self.counts["stopped"] or self.counts["not started"]:
                    break
                lost = pruning.losers(trials, rung)
                for trial in trials:
                    if trial.setting in lost and not args.dry_run:
                        RunFolder(trial.folder).record_pruned()
                trials = [trial for trial in trials if trial.setting not in lost]
        return 0 if self.site or args.dry_run else self._conclude()

    def _check(self) -> None:
        from .preflight import require_inputs
        from .study.trials import rehearse

        trials, site = self.trials, self.site
        may_appear = bool(site and site.may_make_files)
        require_inputs([trial.cfg for trial in trials if not trial.done], may_appear)
        has_begun = any(RunFolder.of(trial.cfg).has_checkpoint() for trial in trials)
        if site and not self.args.dry_run and jobs_in_queue([trial.folder for trial in trials]):
            has_begun = True
        needs_cluster = may_appear or (site and self.args.num_gpus > 1)
        if not (has_begun or needs_cluster or self.args.skip_check or self.args.after_rung >= 0):
            rehearse(trials, self.start, on_login_node=bool(site))

    def _select(self, trials: list["Trial"], rung: str, retry: bool) -> tuple[list["Trial"], bool]:
        """Return the trials to start, and whether any others are still running or queued."""
        dry_run = self.args.dry_run
        # With --dry-run, only the sbatch script goes to standard output, so it can be redirected.
        tell = functools.partial(print, file=sys.stderr if self.site and dry_run else sys.stdout)
        folders = [trial.folder for trial in trials]
        queued = jobs_in_queue(folders) if shutil.which("squeue") and not dry_run else {}
        due, counts = [], collections.Counter[str]()
        for trial in trials:
            folder = RunFolder(trial.folder)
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
                    tell(f"warning: {trial.folder.name} began with another {key}: {change}")
            counts[state] += 1
            if dry_run:
                tell(f"{state:<9}{self._name(trial.folder)}")
        goal = f", up to {rung}" if rung else ""
        tell(f"{len(trials)} trials in {self.root}{goal}: {_tally(counts)}.", flush=True)
        return due, bool(counts["running"] or counts["queued"])

    def _submit(self, site: Site, due: list["Trial"], flags: list[str], rung: int | None) -> None:
        args = self.args
        if not args.dry_run and len(due) > (most := largest_array()):
            print(f"An array holds {most} trials here. Run the command again for the others.")
            due = due[:most]
        runs = {trial.folder: trial.cfg for trial in due}
        job = Job(site, self.root, runs, args.num_gpus, 1, flags, args.jobs or _SLURM_JOBS)
        if args.dry_run:
            job.show()
            return
        array = job.submit()
        print(f"Submitted job {array}, an array of {len(due)}, {job.throttle} at a time.")
        if rung is not None:
            sequel = job.submit_sequel(array, ["sweep", *self.argv, f"--after-rung={rung}"])
            print(f"After it, job {sequel} will prune the trials and submit the rest.")
        print(f"Follow it with: toolkit compare {shlex.quote(str(self.root))}")

    def _run_here(self, due: list["Trial"], flags: list[str], rung: str) -> None:
        configs = [freeze_config(trial.folder, trial.cfg) for trial in due]
        ended = 0
        for ended, (folder, status, error) in enumerate(self.start(configs, flags), 1):
            if status:
                state = "failed" if error else "stopped"
            else:
                state = "scored" if rung or self.args.eval_only else "finished"
                RunFolder(folder).forget_failure()  # An evaluation writes no status of its own.
            self.counts[state] += 1
            print(f"[{ended}/{len(due)}] {state:<9}{self._name(folder)}", flush=True)
            if error:
                print(textwrap.indent(f"{error}\nSee {folder / pool.OUTPUT}", "    "), flush=True)
        self.counts["not started"] += len(due) - ended

    def _conclude(self) -> int:
        is_stopped = self.counts["stopped"] or self.counts["not started"]
        if is_stopped or self.counts["failed"]:
            print(f"{_tally(self.counts)}. Run the same command again to resume or retry.")
        with contextlib.suppress(UserError):  # `toolkit compare` will report a damaged folder.
            runs = [read_run(Path(trial.cfg.OUTPUT_DIR)) for trial in self.trials]
            if any(run.results for run in runs):
                shown = [run for run in runs if run.state != "pruned"]
                print(as_text(build_table(shown)), end="")
        print(f"See more with: toolkit compare {shlex.quote(str(self.root))}")
        if is_stopped:
            return EXIT_PREEMPTED
        return EXIT_FAILED if self.counts["failed"] else 0

    def _name(self, folder: Path) -> str:
        return folder.relative_to(self.root).parts[0]


def _tally(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)
