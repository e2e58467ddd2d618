"""Checking that the solver's settings have an effect, and describing the parameter groups."""

import logging
from collections.abc import Mapping

import torch
from tabulate import tabulate

from toolkit.config import CfgNode
from toolkit.utils import UserError
from toolkit.utils.errors import CAVEAT

from .build import OptimizerSpec
from .groups import GROUP_NAME, check_patterns, matches
from .named_groups import group_of, read_groups

logger = logging.getLogger(__name__)


def check_specs(cfg: CfgNode, specs: Mapping[str, OptimizerSpec]) -> None:
    """Report each name pattern and each entry of `SOLVER.GROUPS` that would have no effect.

    A config pattern that matches no parameter, or an empty group, raises `UserError`. A multiplier
    that applies to no trained parameter, or an unmatched pattern in a spec, only logs a warning.
    """
    named = [entry for spec in specs.values() for entry in spec.module.named_parameters()]
    names, groups = [name for name, _ in named], read_groups(cfg)
    trained = [(name, parameter) for name, parameter in named if parameter.requires_grad]
    patterns = cfg.SOLVER.LR_MULTIPLIERS
    check_patterns(patterns, names, "SOLVER.LR_MULTIPLIERS")
    decisive = {next((p for p in patterns if matches(name, p)), None) for name, _ in trained}
    for pattern in (pattern for pattern in patterns if pattern not in decisive):
        logger.warning(
            "SOLVER.LR_MULTIPLIERS: %r has no effect. All that it matches is frozen, or is taken "
            "by an earlier pattern.",
            pattern,
            extra=CAVEAT,
        )
    for group in groups:
        check_patterns(group.MATCH, names, f"SOLVER.GROUPS: {group.NAME}")
        if not any(group_of(*entry, groups) is group for entry in trained):
            raise UserError(
                f"SOLVER.GROUPS: {group.NAME} is empty. Its parameters are frozen, belong to an "
                "earlier group, or have other RANKS. Change or remove it."
            )
    for name, spec in specs.items():
        own = [each for each, _ in spec.module.named_parameters()]
        for field in "lr_multipliers", "no_decay":
            for pattern in getattr(spec, field):
                if not any(matches(each, pattern) for each in own):
                    text = "The pattern %r in %s of the optimizer %r matches no parameter."
                    logger.warning(text, pattern, field, name, extra=CAVEAT)


def describe_groups(optimizers: Mapping[str, torch.optim.Optimizer]) -> str:
    """A table of the parameter groups for the log, or "" if there is only one group."""
    rows = [
        [
            f"{name}/{group[GROUP_NAME]}" if GROUP_NAME in group else name,
            f"{sum(parameter.numel() for parameter in group['params']):,}",
            f"{float(group.get('initial_lr', group['lr'])):.4g}",
            f"{group.get('weight_decay', 0):.4g}",
        ]
        for name, optimizer in optimizers.items()
        for group in optimizer.param_groups
    ]
    headers = ["group", "parameters", "rate", "weight decay"]
    return tabulate(rows, headers, disable_numparse=True) if len(rows) > 1 else ""
