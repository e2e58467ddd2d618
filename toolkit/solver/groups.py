"""Choosing parameters by name or module type: freezing, rate multipliers and weight decay."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from toolkit.utils import UserError, did_you_mean, torch_compat

BATCH_NORM = torch_compat.BatchOrInstanceNorm
_NORMS = (BATCH_NORM, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def matches(name: str, pattern: str) -> bool:
    """Whether a shell-style pattern names this parameter, or a module that holds it."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def check_patterns(patterns: Iterable[str], names: Sequence[str], key: str) -> None:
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


def parameter_groups(
    module: nn.Module,
    multipliers: Mapping[str, float],
    decay_norms_and_biases: bool,
    no_decay: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """The trained parameters, grouped by `lr_multiplier` and by whether they are `decayed`."""
    exempt = set()
    if not decay_norms_and_biases:
        for child in module.modules():
            for name, parameter in child.named_parameters(recurse=False):
                if isinstance(child, _NORMS) or "bias" in name.split("_"):
                    exempt.add(parameter)
    groups: dict[tuple[float, bool], list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            factor = next((f for pattern, f in multipliers.items() if matches(name, pattern)), 1.0)
            spared = parameter in exempt or any(matches(name, pattern) for pattern in no_decay)
            groups.setdefault((factor, not spared), []).append(parameter)
    return [
        {"params": params, "lr_multiplier": factor, "decayed": decayed}
        for (factor, decayed), params in groups.items()
    ]
