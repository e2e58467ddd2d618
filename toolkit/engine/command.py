"""Carrying out a training command's flags: `--resume`, `--eval-only` and `--debug`."""

import tempfile
from collections.abc import Callable
from typing import Any

from toolkit.config import CfgNode, load_config
from toolkit.config.resolving import resolve_components
from toolkit.launch import watchdog
from toolkit.launch.agreement import confirm_one_job
from toolkit.runs import RunFolder
from toolkit.tasks.task import Results
from toolkit.utils import UserError, comm
from toolkit.utils.arguments import TrainFlags

from .run.resume import config_changes
from .tuning import default_setup

_DEBUG_OVERRIDES = {
    "SOLVER.MAX_ITER": 5,
    "LOG_PERIOD": 1,
    "TEST.EVAL_PERIOD": 0,
    "TEST.MAX_BATCHES": 2,
    "DATALOADER.NUM_WORKERS": 0,
    "MODEL.COMPILE": False,
    "WANDB.ENABLED": False,
}


def run_command(
    flags: TrainFlags, build_trainer: Callable[..., Any], evaluate: Callable[[CfgNode], Results]
) -> Results:
    """Load the config, then train or evaluate as `flags` ask.

    `build_trainer` is `DefaultTrainer` or a subclass, and `evaluate` is that class's `test`.
    """
    cfg = load_config(flags.config_file, flags.opts)
    with watchdog.watching(cfg.DISTRIBUTED.TIMEOUT):
        default_setup(cfg)
        modes = {"--resume": flags.resume, "--eval-only": flags.eval_only, "--debug": flags.debug}
        confirm_one_job(cfg, modes | {"--resume-from": flags.resume_from})
        return _run(cfg, flags, build_trainer, evaluate)


def _run(
    cfg: CfgNode,
    flags: TrainFlags,
    build_trainer: Callable[..., Any],
    evaluate: Callable[[CfgNode], Results],
) -> Results:
    results: Results
    if flags.debug:
        if flags.eval_only and not cfg.MODEL.WEIGHTS:
            raise UserError(
                "--debug works in a throw-away folder, so --eval-only needs MODEL.WEIGHTS."
            )
        with tempfile.TemporaryDirectory(prefix="toolkit-debug-") as folder:
            cfg.defrost()
            for key, value in (_DEBUG_OVERRIDES | {"OUTPUT_DIR": comm.broadcast(folder)}).items():
                cfg.merge_from_list([key, value])
            cfg.freeze()
            results = evaluate(cfg) if flags.eval_only else build_trainer(cfg, debug=True).train()
        print("That folder was temporary, and is removed.")
    elif flags.eval_only:
        results = evaluate(cfg)
    elif flags.resume and comm.decided_by_main(lambda: _is_finished(cfg)):
        if comm.is_main_process():
            print(f"The run in {cfg.OUTPUT_DIR} is already finished.")
        results = RunFolder.of(cfg).results()
    else:
        results = build_trainer(cfg, resume=flags.resume, resume_from=flags.resume_from).train()
    return results


def _is_finished(cfg: CfgNode) -> bool:
    """Return whether the folder's files alone show that the run of this config is complete."""
    folder = RunFolder.of(cfg)
    saved = folder.config()
    if not (saved and folder.is_finished()):
        return False
    return config_changes(saved, resolve_components(cfg)).keys() <= {"OUTPUT_DIR"}
