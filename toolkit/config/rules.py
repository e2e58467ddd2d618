"""The version of the rules by which a run computes (see docs/rules.md).

A stored run keeps the version that it began with.
"""

from collections.abc import Mapping
from typing import Any

from .node import CfgNode

CURRENT = 2


def as_stored(cfg: CfgNode, stored: Mapping[str, Any]) -> CfgNode:
    """Return a frozen copy of `cfg` that has the `RULES` of the config stored in a checkpoint.

    The copy also takes the stored choice for a `SEED` of -1 and a `SOLVER.AMP.ENABLED` of `auto`.
    """
    cfg = cfg.clone()
    cfg.defrost()
    if cfg.SEED == -1:
        cfg.SEED = stored["SEED"]
    if cfg.SOLVER.AMP.ENABLED == "auto" and "SOLVER" in stored:
        cfg.SOLVER.AMP.ENABLED = stored["SOLVER"]["AMP"]["ENABLED"]
    cfg.freeze()
    return cfg
