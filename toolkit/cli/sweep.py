"""`toolkit sweep`."""

import argparse
import collections
import contextlib
import shlex
import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

from toolkit.runs import RunFolder
from toolkit.utils import ArgumentParser, UserError
from toolkit.utils.arguments import positive_int
from toolkit.utils.errors import EXIT_FAILED, EXIT_PREEMPTED

from .launch_folder import freeze_config
from .slurm.commands import jobs_in_queue, largest_array
from .slurm.script import Job
from .slurm.site import Site, add_slurm_flags, site_from_flags, slurm_flags_given
from .study import pool
from .study.formats import as_text
from .study.runs import read_run
from .study.sweep_file import load_sweep
from .study.table import build_table

if TYPE_CHECKING:
    from .study.trials import Trial

_SLURM_JOBS = 16
_EXAMPLES = """\
examples:
  %(prog)s --config-file quickstart SOLVER.BASE_LR 0.1,0.01 SEED 0,1,2
  %(prog)s --config-file quickstart --draws 20 SOLVER.BASE_LR 'loguniform(1e-3,1)'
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
    if can_fork:
        import torch

        # Importing a plugin could start torch's thread pool, and a forked trial would then hang.
        torch.set_num_threads(1)
    from .preflight import require_inputs
    from .study.trials import build_trials

    trials = build_trials(sweep, settings)
    # With --dry-run, only the sbatch script goes to standard output, so that it can be redirected.
    with contextlib.redirect_stdout(sys.stderr if site and args.dry_run else sys.stdout):
        due = _select(trials, args.dry_run)
    require_inputs([trial.cfg for trial in due], may_appear=bool(site and site.may_make_files))
    if site:
        return _submit(args, site, due)
    return 0 if args.dry_run else _run_here(args, trials, due, can_fork)


def _select(trials: list["Trial"], dry_run: bool) -> list["Trial"]:
    """Return the trials to start: those that are not finished, running or queued."""
    due, counts = [], collections.Counter[str]()
    unfinished = [trial.folder for trial in trials if not trial.done]
    queued = jobs_in_queue(unfinished) if shutil.which("squeue") and not dry_run else {}
    for trial in trials:
        if trial.done:
            state = "finished"
        elif RunFolder(trial.folder).is_locked():
            state = "running"
        elif trial.folder in queued:
            state = "queued"
        else:
            state = "to run"
            due.append(trial)
        counts[state] += 1
        if dry_run:
            print(f"{state:<9}{trial.folder.name}")
        for key, change in trial.changes.items():
            print(f"warning: {trial.folder.name} began with another {key}: {change}")
    print(f"{len(trials)} trials in {trials[0].folder.parent}: {_tally(counts)}.", flush=True)
    return due


def _submit(args: argparse.Namespace, site: Site, due: list["Trial"]) -> int:
    if not due:
        return 0
    if not args.dry_run and len(due) > (most := largest_array()):
        print(f"An array holds {most} trials here. Run the command again for the others.")
        due = due[:most]
    root, runs = due[0].folder.parent, {trial.folder: trial.cfg for trial in due}
    job = Job(site, root, runs, args.num_gpus, throttle=args.jobs or _SLURM_JOBS)
    if args.dry_run:
        job.show()
    else:
        print(f"Submitted job {job.submit()}, an array of {len(due)}, {job.throttle} at a time.")
        print(f"Follow it with: toolkit compare {shlex.quote(str(root))}")
    return 0


def _run_here(
    args: argparse.Namespace, trials: list["Trial"], due: list["Trial"], can_fork: bool
) -> int:
    from toolkit.utils.device import gpus_to_share, usable_cores

    root = trials[0].folder.parent
    gpus = gpus_to_share([trial.cfg.MODEL.DEVICE for trial in trials])
    # Count all trials, not only the due ones, so that a repeated command uses as many threads.
    slots = pool.divide_machine(usable_cores(), gpus, args.num_gpus, args.jobs, len(trials))
    counts = collections.Counter[str]()
    with RunFolder(root).lock():
        configs = [freeze_config(trial.folder, trial.cfg) for trial in due]
        for outcome in pool.run_trials(configs, slots, fork=can_fork and not gpus):
            counts[outcome.state] += 1
            print(f"[{counts.total()}/{len(due)}] {outcome.state:<9}{outcome.folder.name}")
            if outcome.error:
                print(
                    textwrap.indent(f"{outcome.error}\nSee {outcome.folder / pool.OUTPUT}", "    ")
                )
            sys.stdout.flush()
    counts["not started"] = len(due) - counts.total()
    if counts["finished"] < len(due):
        print(f"{_tally(counts)}. Run the same command again to resume or retry.")
    with contextlib.suppress(UserError):  # `toolkit compare` will report a damaged folder.
        runs = [read_run(trial.folder) for trial in trials]
        if any(run.state == "finished" for run in runs):
            print(as_text(build_table(runs)), end="")
    print(f"See more with: toolkit compare {shlex.quote(str(root))}")
    if counts["stopped"] or counts["not started"]:
        return EXIT_PREEMPTED
    return EXIT_FAILED if counts["failed"] else 0


def _tally(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)
