"""`toolkit submit`."""

import argparse
from pathlib import Path

from toolkit.config import CfgNode, load_config
from toolkit.config.keys import to_path
from toolkit.runs import RunFolder
from toolkit.utils import ArgumentParser, UserError, default_argument_parser
from toolkit.utils.arguments import TrainFlags

from .launch_folder import LAUNCH
from .slurm.commands import jobs_in_queue
from .slurm.script import Job
from .slurm.site import add_slurm_flags, site_from_flags

_EXAMPLES = """\
examples:
  %(prog)s --config-file my.yaml --num-gpus 8 --partition gpu --time 4:00:00
  %(prog)s --config-file my.yaml --site cluster.yaml --sbatch exclusive --dry-run
"""


def _parser() -> ArgumentParser:
    parser = default_argument_parser(
        prog="toolkit submit",
        description="Run `toolkit train` as a Slurm job that saves before its time limit, and\n"
        "requeues itself until the run is done.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--dry-run", action="store_true", help="check, and only print the script")
    add_slurm_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    flags, site = _train_flags(args), site_from_flags(args)
    cfg = load_config(args.config_file, args.opts)

    from . import preflight

    cfg = preflight.checked(cfg)
    preflight.require_inputs([cfg], site.may_make_files, to_path(args.resume_from or ""))
    folder = Path(cfg.OUTPUT_DIR)
    if args.eval_only or args.debug:
        folder /= "eval" if args.eval_only else "debug"
    elif not _has_work_left(cfg, args.resume):
        print(f"The run in {folder} is already finished.")
        return 0
    job = Job(site, folder, {folder: cfg}, args.num_gpus, args.num_machines, flags)
    if args.dry_run:
        job.show()
        return 0
    queued = jobs_in_queue([folder])
    if queued:
        raise UserError(
            f"Job {queued[folder]} is already queued for {folder}. Stop it with scancel "
            f"{queued[folder]}, or change OUTPUT_DIR."
        )
    number = job.submit()
    log = site.options.get("output") or folder / LAUNCH / f"slurm-{number}.out"
    print(f"Submitted job {number}. Its log will be {log}")
    return 0


def _train_flags(args: argparse.Namespace) -> list[str]:
    if args.machine_rank or args.dist_url != "auto":
        raise UserError("Slurm places the machines. Leave out --machine-rank and --dist-url.")
    asked = TrainFlags.of(args)
    flags = ["--resume-from", to_path(asked.resume_from)] if asked.resume_from else []
    if asked.eval_only:
        flags.append("--eval-only")
    if asked.stop_at:
        flags += ["--stop-at", asked.stop_at]
    if asked.debug:
        flags.append("--debug")
    return flags


def _has_work_left(cfg: CfgNode, resume: bool) -> bool:
    """Return whether the job would have anything to do.

    The job itself always passes --resume, so this function refuses an occupied folder, as `toolkit
    train` would, if the user did not give that flag.
    """
    from . import preflight

    folder = RunFolder.of(cfg)
    folder.refuse_if_locked()
    folder.refuse_if_occupied(resume)
    return bool(preflight.changes_on_resume(cfg)) or not folder.is_finished()
