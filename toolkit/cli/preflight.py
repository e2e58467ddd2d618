"""The checks that `toolkit train` makes at its start, for commands that start a run later.

Importing this module imports torch.
"""

import os
import sys
from collections.abc import Iterable

from toolkit.checkpoint.migrations import upgrade_config
from toolkit.config import CfgNode
from toolkit.config.resolving import resolve_components
from toolkit.engine.resume import config_changes
from toolkit.runs import RunFolder
from toolkit.utils import UserError


def checked(cfg: CfgNode) -> CfgNode:
    """Return `cfg` with its components checked and all of its paths made absolute."""
    RunFolder.of(cfg)
    return resolve_components(cfg)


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
    saved = folder.config() if folder.has_checkpoint() else {}
    if not saved:
        return {}
    upgrade_config(saved)
    return config_changes(saved | {"OUTPUT_DIR": cfg.OUTPUT_DIR}, cfg)
