"""The checks that `toolkit train` makes at its start, for commands that start a run later.

Importing this module imports torch, and registers the components that a config may name.
"""

import os
import sys
from collections.abc import Iterable

from toolkit.checkpoint.files import open_checkpoint
from toolkit.checkpoint.migrations import upgrade_config, with_replaced_settings
from toolkit.config import CfgNode
from toolkit.config.section import flatten
from toolkit.engine.resume import config_changes, starting_files
from toolkit.runs.folder import FINAL, RunFolder
from toolkit.utils import UserError


def require_inputs(configs: Iterable[CfgNode], may_appear: bool, resume_from: str = "") -> None:
    """Refuse weights and datasets whose paths do not exist.

    With `may_appear`, only warn, because the files may be created before the job starts.
    """
    paths = {resume_from: "--resume-from"}
    for cfg in configs:
        if not RunFolder.of(cfg).has_checkpoint():
            paths[cfg.MODEL.WEIGHTS] = "MODEL.WEIGHTS"
        for split in ("TRAIN", "VAL", "TEST"):
            paths |= {spec.NAME: f"DATASETS.{split}" for spec in cfg.DATASETS[split]}
    for path, key in paths.items():
        if os.path.isabs(path) and not os.path.exists(path):
            problem = f"{key} names {path}, which does not exist"
            if not may_appear:
                raise UserError(f"{problem}. Correct the path.")
            print(f"warning: {problem} yet.", file=sys.stderr)


def changes_on_resume(cfg: CfgNode) -> dict[str, str]:
    """Return how `cfg` differs from the run it would resume. Raise if resuming would be refused."""
    folder = RunFolder.of(cfg)
    folder.refuse_if_occupied(resume=True)
    saved = folder.has_checkpoint() and folder.config()
    if not saved:
        return {}
    upgrade_config(saved)
    try:
        changes = config_changes({"config": saved | {"OUTPUT_DIR": cfg.OUTPUT_DIR}}, cfg)
    except UserError:  # Only the checkpoint, which is slower to open, says what was upgraded.
        state = open_checkpoint(folder.path, verify=False)
        state["config"]["OUTPUT_DIR"] = cfg.OUTPUT_DIR
        changes = config_changes(state, with_replaced_settings(cfg, state["info"]))
    # A finished run is not started again, so it could not notice a file that has been replaced.
    values = flatten({"MODEL": cfg.MODEL, "TASK": cfg.TASK}).values()
    if folder.is_finished() and any(os.path.isabs(str(value)) for value in values):
        final = open_checkpoint(folder.path / FINAL, verify=False)
        starting_files(cfg, final.get("trainer", {}).get("environment", {}))
    return changes
