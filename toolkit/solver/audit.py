"""Checking that the solver's settings have an effect, and describing the parameter groups."""

import logging
from collections.abc import Mapping

import torch
from tabulate import tabulate

from toolkit.config import CfgNode
from toolkit.utils import CAVEAT, UserError

from .build import OptimizerSpec
from .groups import GROUP_NAME, first_match, group_of, read_groups, select_parameters

logger = logging.getLogger(__name__)


def check_specs(cfg: CfgNode, specs: Mapping[str, OptimizerSpec]) -> None:
    """Report each name pattern and each entry of `SOLVER.GROUPS` that would have no effect.

    A config pattern that matches no parameter, or an empty group, raises `UserError`. A multiplier
    that applies to no trained parameter, or an unmatched pattern in a spec, only logs a warning.
    """
    named = [entry for spec in specs.values() for entry in spec.module.named_parameters()]
    trained = [(name, parameter) for name, parameter in named if parameter.requires_grad]
    patterns, groups = cfg.SOLVER.LR_MULTIPLIERS, read_groups(cfg)
    select_parameters(dict(named), patterns, "SOLVER.LR_MULTIPLIERS")
    decisive = {first_match(name, patterns) for name, _ in trained}
    for pattern in sorted(set(patterns) - decisive):
        logger.warning(
            "SOLVER.LR_MULTIPLIERS: %r has no effect. All that it matches is frozen, or is taken "
            "by an earlier pattern.",
            pattern,
            extra=CAVEAT,
        )
    filled = {group_of(*entry, groups) for entry in trained}
    for name, group in groups.items():
        select_parameters(dict(named), group.MATCH, f"SOLVER.GROUPS: {name}")
        if name and name not in filled:
            raise UserError(
                f"SOLVER.GROUPS: {name} is empty. Its parameters are frozen, belong to an "
                "earlier group, or have other RANKS. Change or remove it."
            )
    for name, spec in specs.items():
        for pattern in [*spec.lr_multipliers, *spec.no_decay]:
            if not any(first_match(each, [pattern]) for each, _ in spec.module.named_parameters()):
                text = "The pattern %r in the OptimizerSpec %r matches no parameter."
                logger.warning(text, pattern, name, extra=CAVEAT)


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
