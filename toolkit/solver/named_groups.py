"""`SOLVER.GROUPS`: parameters with an optimizer, rate, decay, schedule or span of their own."""

from collections.abc import Mapping

from torch import nn

from toolkit.config import CfgNode
from toolkit.config.section import merge
from toolkit.utils import UserError

from .groups import matches


def read_groups(cfg: CfgNode) -> list[CfgNode]:
    """Validate the entries of `SOLVER.GROUPS`, and fill in the keys that each one leaves out."""
    groups: list[CfgNode] = []
    for index, entry in enumerate(cfg.SOLVER.GROUPS):
        key, group = f"SOLVER.GROUPS.{index}", CfgNode()
        group.define("NAME", f"group{index}", "")
        group.define("MATCH", (), "", str)
        group.define("RANKS", (), "", int, minimum=0)
        group.define("LR", "auto", "", float, auto=True, minimum=0)
        group.define("WEIGHT_DECAY", "auto", "", float, auto=True, minimum=0)
        group.define_component("OPTIMIZER", "", "", "optimizer")
        group.define_component("SCHEDULER", "", "", "scheduler")
        group.define("START", 0, "", "length")
        group.define("STOP", 0, "", "length")
        if not isinstance(entry, Mapping):
            raise UserError(f"{key} is {entry!r}; expected keys, as {{MATCH: head, LR: 0.01}}.")
        merge(group, entry, f"{key}.")
        if not (group.MATCH or group.RANKS):
            raise UserError(f"{key} chooses no parameters. Give it MATCH, RANKS or both.")
        if any(other.NAME == group.NAME for other in groups):
            raise UserError(f"{key}: two groups are named {group.NAME}. Rename one.")
        groups.append(group)
    return groups


def group_of(name: str, parameter: nn.Parameter, groups: list[CfgNode]) -> CfgNode | None:
    """The first group whose `MATCH` and `RANKS` both accept the parameter, or None."""
    for group in groups:
        named = not group.MATCH or any(matches(name, pattern) for pattern in group.MATCH)
        if named and (not group.RANKS or parameter.ndim in group.RANKS):
            return group
    return None
