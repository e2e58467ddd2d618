"""From a sweep to the checked config of each trial."""

import dataclasses
from pathlib import Path

from toolkit.cli import preflight
from toolkit.config import CfgNode, load_config
from toolkit.config.section import find_key
from toolkit.runs import RunFolder
from toolkit.utils import UserError

from .names import trial_name
from .space import Setting
from .sweep_file import Sweep, as_overrides, trial_error


@dataclasses.dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        changes: How `cfg` differs from the config of a run that is already in the folder.
        done: Whether the folder holds a finished run with this config.
    """

    cfg: CfgNode
    changes: dict[str, str]
    done: bool

    @property
    def folder(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR)


def build_trials(sweep: Sweep, settings: list[Setting]) -> list[Trial]:
    """Make the trials, in sibling folders. Raise at the first that `toolkit train` would refuse."""
    base = load_config(sweep.config, ["PLUGINS", sweep.fixed.get("PLUGINS", [])])
    root = _root(sweep, base)
    trials: dict[str, Trial] = {}
    for setting in settings:
        if find_key(setting, "OUTPUT_DIR"):
            raise UserError("OUTPUT_DIR cannot vary: each trial gets a folder inside it.")
        name = trial_name(setting)
        if name in trials:
            raise UserError(f"The trial {name} comes twice. Remove the repeated value.")
        try:
            cfg = preflight.checked(
                _merged(base, sweep.fixed, setting, {"OUTPUT_DIR": root / name})
            )
            changes = preflight.changes_on_resume(cfg)
        except UserError as error:
            raise trial_error(setting, error) from None
        trials[name] = Trial(cfg, changes, RunFolder.of(cfg).is_finished() and not changes)
    return list(trials.values())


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
