"""From a sweep to the checked config of each trial."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from toolkit.cli import preflight
from toolkit.cli.launch_folder import freeze_config
from toolkit.config import CfgNode, load_config
from toolkit.config.keys import find_key
from toolkit.runs import RunFolder
from toolkit.utils import UserError

from .names import trial_name
from .pool import Outcome
from .space import REPEATS, Setting
from .sweep_file import Sweep, as_overrides, trial_error

_REHEARSAL = {
    "MODEL.COMPILE": False,
    "TEST.MAX_BATCHES": 1,
    "TENSORBOARD.ENABLED": False,
    "WANDB.ENABLED": False,
    "MLFLOW.ENABLED": False,
}


@dataclasses.dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        folder: Where its process writes: the run's folder, or `eval` in it under --eval-only.
        setting: A name that the trial shares with its repeats over seeds and folds.
        changes: How `cfg` differs from the config of a run that is already in the folder.
    """

    cfg: CfgNode
    folder: Path
    setting: str
    changes: dict[str, str]

    @property
    def done(self) -> bool:
        """Whether the folder holds a finished run with this config."""
        return RunFolder(self.folder).is_finished() and not self.changes


def build_trials(sweep: Sweep, settings: list[Setting], eval_only: bool = False) -> list[Trial]:
    """Make the trials, in sibling folders. Raise at the first that `toolkit train` would refuse.

    With `eval_only`, there is a trial for each run that is finished.
    """
    base = load_config(sweep.config, ["PLUGINS", sweep.fixed.get("PLUGINS", [])])
    root = _root(sweep, base)
    trials: dict[Path, Trial] = {}
    for setting in settings:
        if find_key(setting, "OUTPUT_DIR"):
            raise UserError("OUTPUT_DIR cannot vary: each trial gets a folder inside it.")
        folder = root / trial_name(setting)
        if folder in trials:
            raise UserError(f"The trial {folder.name} comes twice. Remove the repeated value.")
        try:
            cfg = preflight.checked(_merged(base, sweep.fixed, setting, {"OUTPUT_DIR": folder}))
            changes = {} if eval_only else preflight.changes_on_resume(cfg)
        except UserError as error:
            raise trial_error(setting, error) from None
        shared = trial_name({key: setting[key] for key in setting if key.upper() not in REPEATS})
        if not eval_only or RunFolder(folder).is_finished():
            trials[folder] = Trial(cfg, folder / "eval" if eval_only else folder, shared, changes)
    if not trials:
        raise UserError(
            f"There is no finished trial such as {folder} to score. Vary the same keys as the "
            "sweep did, and write several test sets as one list: [A, B]."
        )
    return list(trials.values())


def rehearse(
    trials: Sequence[Trial], run: Callable[..., Iterable[Outcome]], on_login_node: bool
) -> None:
    """Start the first trial in a temporary folder, and refuse a mistake that the trials share.

    A mistake counts as shared if the last trial, which differs most, fails in the same way.

    Args:
        run: `run_trials`, with all arguments but the configs and the flags.
        on_login_node: Use the CPU and take no step. Only a mistake in the input is refused then,
            since any other error may come from the machine.
    """
    errors = set()
    for trial in trials[0], trials[-1]:
        with tempfile.TemporaryDirectory(prefix="toolkit-check-") as folder:
            changes: Setting = {**_REHEARSAL, "OUTPUT_DIR": folder}
            if on_login_node:
                changes |= {"MODEL.DEVICE": "cpu", "SOLVER.AMP.ENABLED": False}
            config = freeze_config(Path(folder), _merged(trial.cfg, changes))
            # Hooks may act outside the run, and must not see a step that is not the run's.
            steps = "0" if on_login_node or trial.cfg.HOOKS else "1"
            for outcome in run([config], ["--stop-at", steps]):
                is_mistake = outcome.status == 2 or (outcome.status == 1 and not on_login_node)
                if not is_mistake or RunFolder(folder).has_checkpoint():
                    return
                errors.add(outcome.error)
    if len(errors) == 1:
        raise UserError(f"{errors.pop()}\nNo trial was started. --skip-check would start them.")


def _root(sweep: Sweep, base: CfgNode) -> Path:
    if key := find_key(sweep.fixed, "OUTPUT_DIR"):
        return RunFolder.of(_merged(base, {key: sweep.fixed[key]})).path
    # Avoid the config's own OUTPUT_DIR, because a plain run of the config would use that folder.
    return Path("output", sweep.name).absolute() if sweep.name else Path(f"{base.OUTPUT_DIR}_sweep")


def _merged(base: CfgNode, *layers: Setting) -> CfgNode:
    cfg = base.clone()
    cfg.defrost()
    cfg.merge_from_list(as_overrides(*layers))
    return cfg
