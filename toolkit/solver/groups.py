"""Choosing parameters by name, type or depth, for their rate, weight decay and freezing."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from toolkit.config import CfgNode
from toolkit.config.section import merge
from toolkit.utils import UserError, did_you_mean, torch_compat

BATCH_NORM = torch_compat.BatchOrInstanceNorm
# In a torch parameter group, this key holds the name of the group's entry in SOLVER.GROUPS.
GROUP_NAME = "group_name"

_NORMS = (BATCH_NORM, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_LISTS = (nn.ModuleList, nn.Sequential)


def first_match(name: str, patterns: Iterable[str]) -> str:
    """Return the first shell-style pattern that matches a parameter or a module above it, or ""."""
    for pattern in patterns:
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*"):
            return pattern
    return ""


def select_parameters(
    named: Mapping[str, nn.Parameter], patterns: Iterable[str], key: str
) -> list[nn.Parameter]:
    """Return the parameters that the config key's patterns match. Each must match at least one."""
    selected = []
    for pattern in patterns:
        found = [parameter for name, parameter in named.items() if first_match(name, [pattern])]
        if not found:
            hint = did_you_mean(pattern, {name.partition(".")[0] for name in named})
            raise UserError(f"{key}: the pattern {pattern!r} matches no parameter. {hint}".rstrip())
        selected += found
    return selected


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in select_parameters(dict(model.named_parameters()), patterns, "SOLVER.FREEZE"):
        parameter.requires_grad_(False)


def is_frozen(module: nn.Module) -> bool:
    """Whether `module` has parameters, and none of them is trained."""
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def norms_and_biases(module: nn.Module) -> set[nn.Parameter]:
    """The parameters that get no weight decay under `SOLVER.DECAY_NORMS_AND_BIASES false`.

    These are biases and the parameters of torch's norm layers. Other libraries define their own
    norm layers, so parameters are also recognised by shape: every vector counts, and so does
    a weight such as (C, 1, 1) if its module's class or attribute is named as a norm.
    """
    found = set()
    for path, child in module.named_modules():
        named_norm = "norm" in type(child).__name__.lower() or re.search(r"norm\d*$", path)
        for name, parameter in child.named_parameters(recurse=False):
            by_class = isinstance(child, _NORMS) or "bias" in name.split("_")
            by_shape = sum(side > 1 or not named_norm for side in parameter.shape) <= 1
            if by_class or by_shape:
                found.add(parameter)
    return found


def read_groups(cfg: CfgNode) -> dict[str, CfgNode]:
    """Return the entries of `SOLVER.GROUPS` by name, with the keys that they leave out filled in.

    They follow an entry named "", which changes no setting, for the parameters that match no group.
    """
    groups = {"": _default_entry("")}
    for index, entry in enumerate(cfg.SOLVER.GROUPS):
        key = f"SOLVER.GROUPS.{index}"
        group = _default_entry(f"group{index}")
        if not isinstance(entry, Mapping):
            raise UserError(f"{key} is {entry!r}; expected keys, as {{MATCH: head, LR: 0.01}}.")
        merge(group, entry, f"{key}.")
        if not (group.MATCH or group.RANKS):
            raise UserError(f"{key} chooses no parameters. Give it MATCH, RANKS or both.")
        if group.NAME in groups:
            raise UserError(f"{key}: two groups are named {group.NAME!r}. Rename one.")
        groups[group.NAME] = group
    return groups


def _default_entry(name: str) -> CfgNode:
    group = CfgNode({"NAME": name})
    group.define("MATCH", (), "", str)
    group.define("RANKS", (), "", int, minimum=0)
    for key in "LR", "WEIGHT_DECAY":
        group.define(key, "auto", "", float, auto=True, minimum=0)
    for key in "OPTIMIZER", "SCHEDULER":
        group.define_component(key, "", "", key.lower())
    for key in "START", "STOP":
        group.define(key, 0, "", "length")
    return group


def group_of(name: str, parameter: nn.Parameter, groups: dict[str, CfgNode]) -> str:
    """Return the name of the first group whose `MATCH` and `RANKS` both accept the parameter."""
    for group in groups.values():
        is_named = not group.MATCH or first_match(name, group.MATCH)
        if group.NAME and is_named and parameter.ndim in (group.RANKS or [parameter.ndim]):
            return group.NAME
    return ""


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The model's blocks: the members of its outermost module lists that have parameters."""
    for child in module.children():
        if not isinstance(module, _LISTS) or isinstance(child, (*_LISTS, nn.ModuleDict)):
            yield from blocks_of(child)
        elif list(child.parameters()):
            yield child


def layer_factors(module: nn.Module, decay: float) -> dict[nn.Parameter, float]:
    """Each parameter's rate factor: 1 in the last layer, `decay` in the one before, and so on.

    This is `SOLVER.LAYER_DECAY` (Clark et al., 2020).

    As in BEiT, each block is one layer, everything before the blocks is one layer, and everything
    after them is one layer. In a model without lists of blocks, each child module is a layer.
    """
    blocks = list(blocks_of(module)) or list(module.children())
    owners = {p: block for block in reversed(blocks) for p in block.parameters()}
    depths = {}
    depth = 0
    previous = None
    for parameter in module.parameters():
        depth += owners.get(parameter) is not previous
        depths[parameter] = depth
        previous = owners.get(parameter)
    return {parameter: decay ** (depth - own) for parameter, own in depths.items()}
