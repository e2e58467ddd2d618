"""Choosing a model's modules by pattern."""

import fnmatch
from collections.abc import Sequence

from torch import nn

from toolkit.utils import UserError, did_you_mean


def select_modules(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Module]:
    """The outermost modules whose class name or dotted name matches a shell-style pattern.

    Module lists and dicts are passed over, because they have no forward pass. `key` is the config
    key that the `UserError` names if a pattern matches nothing, or if only such containers match.
    """
    modules = dict(model.named_modules())
    matching = set()
    for pattern in patterns:
        found = {
            name
            for name, module in modules.items()
            if _has_class(module, pattern) or fnmatch.fnmatchcase(name, pattern)
        }
        if not found:
            hint = did_you_mean(pattern, {type(module).__name__ for module in modules.values()})
            raise UserError(f"{key}: no module of the model matches {pattern!r}. {hint}".rstrip())
        matching |= found
    chosen: list[str] = []
    for name, module in modules.items():
        has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        inside = any(name.startswith(f"{outer}.") or not outer for outer in chosen)
        if name in matching and has_forward and not inside:
            chosen.append(name)
    if not chosen:
        raise UserError(
            f"{key} matches only lists of modules. Match their members: '{patterns[0]}.*'"
        )
    return [modules[name] for name in chosen]


def _has_class(module: nn.Module, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(kind.__name__, pattern) for kind in type(module).__mro__[:-2])
