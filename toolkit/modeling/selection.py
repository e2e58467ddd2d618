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
    # Each module answers to its dotted name, and to its classes short of `Module` and `object`.
    names = {
        module: [name, *(kind.__name__ for kind in type(module).__mro__[:-2])]
        for name, module in model.named_modules()
    }
    matching = set()
    for pattern in patterns:
        found = {module for module in names if fnmatch.filter(names[module], pattern)}
        if not found:
            hint = did_you_mean(pattern, {type(module).__name__ for module in names})
            raise UserError(f"{key}: no module of the model matches {pattern!r}. {hint}".rstrip())
        matching |= {
            module for module in found if not isinstance(module, nn.ModuleList | nn.ModuleDict)
        }
    if not matching:
        raise UserError(
            f"{key} matches only lists of modules. Match their members: '{patterns[0]}.*'"
        )
    inner = {each for module in matching for each in module.modules() if each is not module}
    return [module for module in names if module in matching and module not in inner]
