"""Building an optimizer and its parameter groups, and checking that each setting has an effect."""

import glob
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tabulate import tabulate
from torch import nn
from torch.optim import Optimizer

from toolkit.config import CfgNode
from toolkit.config.components import bind, parameters, takes_any_argument
from toolkit.utils import Settings, UserError, log_caveat

from .base import OPTIMIZER_REGISTRY, Combined, Group, needs_closure
from .groups import (
    GROUP_NAME,
    first_match,
    group_of,
    layer_factors,
    norms_and_biases,
    read_groups,
    select_parameters,
)


@dataclass(frozen=True)
class OptimizerSpec:
    """Describes one of a task's optimizers: what it trains, and with which settings.

    A field that is left at None takes its value from the config's `SOLVER` section. A name pattern
    is a shell-style pattern that matches the name of a parameter, or of a module that contains the
    parameter, relative to `module`.

    Attributes:
        module: the optimizer trains those parameters of this module that require a gradient.
        lr: the learning rate, in place of `SOLVER.BASE_LR`.
        weight_decay: the weight decay, in place of `SOLVER.WEIGHT_DECAY`.
        optimizer: a registered optimizer's name, or `{NAME, ARGS}`, in place of `SOLVER.OPTIMIZER`.
        scheduler: a registered scheduler's name, or `{NAME, ARGS}`, in place of `SOLVER.SCHEDULER`.
        lr_multipliers: factors for the learning rate, by name pattern. The first pattern that
            matches applies, and the patterns of `SOLVER.LR_MULTIPLIERS` are tried first.
        no_decay: name patterns of the parameters that get no weight decay.
    """

    module: nn.Module
    lr: float | None = None
    weight_decay: float | None = None
    optimizer: Any = None
    scheduler: Any = None
    lr_multipliers: Mapping[str, float] = field(default_factory=dict)
    no_decay: Sequence[str] = ()


def build_optimizer(cfg: CfgNode, spec: OptimizerSpec, **offered: object) -> Optimizer:
    """Build the optimizer that `spec` describes, with a rate and a decay for each parameter group.

    Parameters are grouped by their entry in `SOLVER.GROUPS`, their learning-rate multiplier
    (including `SOLVER.LAYER_DECAY`), and whether weight decay applies to them.

    Args:
        cfg: the whole config. Its `SOLVER` section supplies the settings that `spec` leaves out.
        spec: the module to train, and any settings of its own.
        **offered: further values that the registered optimizer receives if its signature names
            them. `cfg`, `module` and `params` are always offered.

    Returns:
        One optimizer. If entries of `SOLVER.GROUPS` name their own optimizers, the result steps and
        saves all of them together.

    Raises:
        UserError: if every parameter is frozen; if the optimizer's name, its arguments or
            `SOLVER.GROUPS` are invalid; if weight decay is set for an optimizer that has none; or
            if an optimizer that needs a closure or overrides `state_dict` would be combined with
            another.
    """
    entries = read_groups(cfg)
    offered = {"cfg": cfg, "module": spec.module, **offered}
    parts = [
        _build_part(cfg.SOLVER, spec, entries, owner, groups, offered)
        for owner, groups in _parameter_groups(cfg.SOLVER, spec, entries).items()
        if groups
    ]
    if not parts:
        raise UserError("There is nothing to train: every parameter is frozen. See SOLVER.FREEZE.")
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        if needs_closure(part) or type(part).state_dict is not Optimizer.state_dict:
            raise UserError(
                f"SOLVER.GROUPS: {type(part).__name__} needs a closure or saves state of its own, "
                "so it cannot stand beside another optimizer. Remove the groups' OPTIMIZER."
            )
    return Combined(parts)


def build_with_exempt(
    cfg: CfgNode, spec: OptimizerSpec, names: list[str], **offered: object
) -> Optimizer:
    """Build the optimizer with `names` as its norms and biases, for `regroup_optimizer`."""
    cfg = cfg.clone()
    cfg.defrost()
    if not cfg.SOLVER.DECAY_NORMS_AND_BIASES:
        spec = replace(spec, no_decay=[*spec.no_decay, *map(glob.escape, names)])
    cfg.SOLVER.DECAY_NORMS_AND_BIASES = True
    return build_optimizer(cfg, spec, **offered)


# Parameters by their entry's name in SOLVER.GROUPS, their rate's factor, and whether they decay.
_Groups = dict[tuple[str, float, bool], list[nn.Parameter]]


def _parameter_groups(
    solver: CfgNode, spec: OptimizerSpec, entries: dict[str, CfgNode]
) -> dict[str, _Groups]:
    """Group the trained parameters, under the entry that names their optimizer, or under ""."""
    factors = {**spec.lr_multipliers, **solver.LR_MULTIPLIERS}
    patterns = [*solver.LR_MULTIPLIERS, *spec.lr_multipliers]
    exempt = set() if solver.DECAY_NORMS_AND_BIASES else norms_and_biases(spec.module)
    layers = layer_factors(spec.module, solver.LAYER_DECAY)
    groups: dict[str, _Groups] = {name: {} for name in entries}
    for name, parameter in spec.module.named_parameters():
        if parameter.requires_grad:
            factor = factors.get(first_match(name, patterns), 1.0) * layers[parameter]
            decays = not (parameter in exempt or first_match(name, spec.no_decay))
            entry = group_of(name, parameter, entries)
            owner = entry if entries[entry].OPTIMIZER.NAME else ""
            groups[owner].setdefault((entry, factor, decays), []).append(parameter)
    return groups


def _build_part(
    solver: CfgNode,
    spec: OptimizerSpec,
    entries: dict[str, CfgNode],
    owner: str,
    members: _Groups,
    offered: Settings,
) -> Optimizer:
    """Build the optimizer of the `SOLVER.GROUPS` entry `owner`, or the main one if that is ""."""
    chosen = entries[owner].OPTIMIZER if owner else spec.optimizer
    key = f"SOLVER.GROUPS.{owner}.OPTIMIZER" if owner else "SOLVER.OPTIMIZER"
    bound = bind(OPTIMIZER_REGISTRY, chosen or solver.OPTIMIZER, key)
    accepted = _accepted_arguments(bound.factory)
    groups: list[Group] = [
        {"params": params} | ({GROUP_NAME: entry} if entry else {})
        for (entry, _, _), params in members.items()
    ]
    for name, solver_key in ("lr", "BASE_LR"), ("weight_decay", "WEIGHT_DECAY"):
        # The most specific setting wins: the group's, then the spec's, then the optimizer's ARGS,
        # then SOLVER's. ARGS come before the spec if the group or the spec chose the optimizer.
        values = [getattr(spec, name), bound.arguments.get(name)]
        if chosen:
            values.reverse()
        values.insert(0, entries[owner][name.upper()])
        given = [value for value in values if value not in (None, "auto")]
        default = given[0] if given else solver[solver_key]
        if name in accepted:
            bound.arguments[name] = default
        for group, (entry, factor, decays) in zip(groups, members, strict=True):
            value = entries[entry][name.upper()]
            value = default if value == "auto" else value
            if value and name == "weight_decay" and name not in accepted:
                raise UserError(
                    f"SOLVER.WEIGHT_DECAY is {value}, but the optimizer {bound.name} takes no "
                    "weight_decay. Set it to 0, or choose another optimizer."
                )
            value *= factor if name == "lr" else decays
            if value != default:
                group[name] = value
    # Pass a plain list when one group is enough, because some optimizers do not accept groups.
    params = groups[0]["params"] if len(groups) == len(groups[0]) == 1 else groups
    return bound.build(offered | {"params": params})


def _accepted_arguments(factory: Any) -> set[str]:
    """Return the arguments of an optimizer, including those that `**kwargs` passes to a parent."""
    names: set[str] = set()
    parents = [kind for kind in getattr(factory, "__mro__", ()) if "__init__" in vars(kind)]
    for kind in [factory, *parents]:
        if kind is Optimizer:  # It takes any settings, as a dict.
            break
        names.update(parameters(kind))
        if not takes_any_argument(kind):
            return names
    return names | {"lr", "weight_decay"}


def check_specs(cfg: CfgNode, specs: Mapping[str, OptimizerSpec]) -> None:
    """Report each name pattern and each entry of `SOLVER.GROUPS` that would have no effect.

    A config pattern that matches no parameter, or an empty group, raises `UserError`. A multiplier
    that applies to no trained parameter, or an unmatched pattern in a spec, only logs a warning.
    """
    named = [entry for spec in specs.values() for entry in spec.module.named_parameters()]
    trained = [(name, parameter) for name, parameter in named if parameter.requires_grad]
    patterns = cfg.SOLVER.LR_MULTIPLIERS
    groups = read_groups(cfg)
    select_parameters(dict(named), patterns, "SOLVER.LR_MULTIPLIERS")
    decisive = {first_match(name, patterns) for name, _ in trained}
    for pattern in sorted(set(patterns) - decisive):
        log_caveat(
            "SOLVER.LR_MULTIPLIERS: %r has no effect. All that it matches is frozen, or is taken "
            "by an earlier pattern.",
            pattern,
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
                log_caveat(
                    "The pattern %r in the OptimizerSpec %r matches no parameter.", pattern, name
                )


def describe_groups(optimizers: Mapping[str, Optimizer]) -> str:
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
