"""From a sweep to the checked config of each trial."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from toolkit.cli import preflight
from toolkit.config import CfgNode, load_config
from toolkit.config.section import find_key
from toolkit.config.yaml_text import Plain
from toolkit.engine.run.folder import output_dir
from toolkit.utils import UserError

from .names import trial_name
from .space import Setting
from .sweep_file import Sweep


@dataclasses.dataclass
class Trial:
    """One run of a sweep.

    Attributes:
        changes: how `cfg` differs from the run that is in the folder already.
        done: that run is finished, and has this config.
    """

    cfg: CfgNode
    changes: dict[str, str]
    done: bool

    @property
    def folder(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR)


def build_trials(sweep: Sweep, settings: list[Setting]) -> list[Trial]:
    """In folders side by side. Raises at the first trial that `toolkit train` would refuse."""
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
            raise UserError(f"Trial {name}: {error}\nNo trial was started.") from None
        trials[name] = Trial(cfg, changes, preflight.is_finished(cfg) and not changes)
    return list(trials.values())


def _root(sweep: Sweep, base: CfgNode) -> Path:
    if key := find_key(sweep.fixed, "OUTPUT_DIR"):
        return output_dir(_merged(base, {key: sweep.fixed[key]}))
    # Not the config's own folder, which a plain run of it would use.
    return Path("output", sweep.name).absolute() if sweep.name else Path(f"{base.OUTPUT_DIR}_sweep")


def _merged(base: CfgNode, *layers: Setting) -> CfgNode:
    cfg = base.clone()
    cfg.defrost()
    pairs = [(key, _as_override(key, value)) for layer in layers for key, value in layer.items()]
    cfg.merge_from_list([word for pair in pairs for word in pair])
    return cfg


def _as_override(key: str, value: Any) -> Any:
    """An argument has no declared type, so one that was quoted needs its quotes to stay text."""
    *sections, last = key.upper().split(".")
    was_quoted = isinstance(value, str) and not isinstance(value, Plain)
    is_argument = "ARGS" in sections and last != "NAME"
    return json.dumps(value, ensure_ascii=False) if was_quoted and is_argument else value
