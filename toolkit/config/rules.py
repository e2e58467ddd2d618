"""The version of the rules by which a run computes. A stored run keeps those that it began with."""

from collections.abc import Mapping
from typing import Any

from .node import CfgNode

CURRENT = 2


def as_stored(cfg: CfgNode, stored: Mapping[str, Any]) -> CfgNode:
    """A frozen copy of `cfg` with the rules of a checkpoint's config, and its seed if -1 is set."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.RULES = stored.get("RULES", 1)
    if cfg.SEED == -1:
        cfg.SEED = stored["SEED"]
    cfg.freeze()
    return cfg
