"""Choosing parameters by name or module type: freezing, rate multipliers and weight decay."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from torch import nn

from toolkit.utils import UserError, did_you_mean, torch_compat

BATCH_NORM = torch_compat.BatchOrInstanceNorm
# In a torch parameter group, this key holds the name of the group's entry in SOLVER.GROUPS.
GROUP_NAME = "group_name"

_NORMS = (BATCH_NORM, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern matches the parameter `name` or a module that contains it."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def check_patterns(patterns: Iterable[str], names: Sequence[str], key: str) -> None:
    """Raise `UserError`, naming the config key `key`, if a pattern matches none of `names`."""
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            hint = did_you_mean(pattern, {name.partition(".")[0] for name in names})
            raise UserError(f"{key}: the pattern {pattern!r} matches no parameter. {hint}".rstrip())


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    check_patterns(patterns, [name for name, _ in model.named_parameters()], "SOLVER.FREEZE")
    for name, parameter in model.named_parameters():
        if any(matches(name, pattern) for pattern in patterns):
            parameter.requires_grad_(False)


def is_frozen(module: nn.Module) -> bool:
    """Whether `module` has parameters, and none of them is trained."""
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)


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
