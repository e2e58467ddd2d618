"""`toolkit submit`."""

from toolkit.config import load_config
from toolkit.config.keys import to_path
from toolkit.config.resolving import resolve_components
from toolkit.runs import RunFolder
from toolkit.utils import UserError, default_argument_parser
from toolkit.utils.arguments import refuse_conflicting_flags

from .slurm.commands import jobs_in_queue
from .slurm.script import Job
from .slurm.site import add_slurm_flags, site_from_flags

_EXAMPLES = """\
examples:
  %(prog)s --config-file my.yaml --num-gpus 8 --partition gpu --time 4:00:00
  %(prog)s --config-file my.yaml --site cluster.yaml --sbatch exclusive --dry-run
"""


def main(argv: list[str]) -> None:
    parser = default_argument_parser(
        prog="toolkit submit",
        description="Run `toolkit train` as a Slurm job that saves before its time limit, and\n"
        "requeues itself until the run is done.",
        epilog=_EXAMPLES,
    )
    parser.add_argument("--dry-run", action="store_true", help="check, and only print the script")
    add_slurm_flags(parser)
    args = parser.parse_args(argv)
    if args.machine_rank or args.dist_url != "auto":
        raise UserError("Slurm places the machines. Leave out --machine-rank and --dist-url.")
    refuse_conflicting_flags(args)
    site = site_from_flags(args)
    cfg = load_config(args.config_file, args.opts)

    from .preflight import changes_on_resume, require_inputs

    cfg = resolve_components(cfg)
    resume_from = to_path(args.resume_from or "")
    require_inputs([cfg], site.may_make_files, resume_from)
    run = RunFolder.of(cfg)
    folder = run.path
    flags = ["--resume-from", resume_from] if resume_from else []
    if args.stop_at:
        flags += ["--stop-at", args.stop_at]
    if args.debug:
        folder = run.path / "debug"
        flags.append("--debug")
    if args.eval_only:
        folder = run.path / "eval"
        flags.append("--eval-only")
    if folder == run.path:
        # The job itself always passes --resume, so an occupied folder has to be refused here.
        run.refuse_if_locked()
        run.refuse_if_occupied(args.resume)
        if not changes_on_resume(cfg) and run.is_finished():
            print(f"The run in {folder} is already finished.")
            return
    if not args.dry_run and (queued := jobs_in_queue([folder]).get(folder)):
        raise UserError(
            f"Job {queued} is already queued for {folder}. Stop it with scancel {queued}, or "
            "change OUTPUT_DIR."
        )
    job = Job(site, folder, {folder: cfg}, args.num_gpus, args.num_machines, flags)
    if number := job.submit(args.dry_run):
        log = site.options.get("output") or folder / f"launch/slurm-{number}.out"
        print(f"Submitted job {number}. Its log will be {log}")
