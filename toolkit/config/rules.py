"""The version of the rules by which a run computes (see docs/rules.md).

A stored run keeps the version that it began with.
"""

from collections.abc import Mapping
from typing import Any

from .node import CfgNode

CURRENT = 2


def as_stored(cfg: CfgNode, stored: Mapping[str, Any]) -> CfgNode:
    """Return a frozen copy of `cfg` that has the `RULES` of the config stored in a checkpoint.

    If `cfg.SEED` is -1, the copy also takes the stored seed.
    """
    cfg = cfg.clone()
    cfg.defrost()
    cfg.RULES = stored.get("RULES", 1)
    if cfg.SEED == -1:
        cfg.SEED = stored["SEED"]
    cfg.freeze()
    return cfg
