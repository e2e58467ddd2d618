"""Building an optimizer and its parameter groups from a config and a module."""

import dataclasses
import glob
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from toolkit.config import CfgNode
from toolkit.config.components import bind, parameters, takes_any_argument
from toolkit.utils import UserError

from .combined import Combined, needs_closure
from .groups import GROUP_NAME, matches, norms_and_biases
from .layer_decay import layer_factors
from .named_groups import group_of, read_groups
from .optimizers import OPTIMIZER_REGISTRY


@dataclasses.dataclass(frozen=True)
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
    lr_multipliers: Mapping[str, float] = dataclasses.field(default_factory=dict)
    no_decay: Sequence[str] = ()


def build_optimizer(cfg: CfgNode, spec: OptimizerSpec, **offered: Any) -> torch.optim.Optimizer:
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
    named = read_groups(cfg)
    groups = _parameter_groups(cfg, spec, named)
    if not groups:
        raise UserError("There is nothing to train: every parameter is frozen. See SOLVER.FREEZE.")
    offered = {"cfg": cfg, "module": spec.module, **offered}
    parts = []
    for owner in [None, *named]:
        members = [group for group in groups if group.owner is owner]
        if members:
            parts.append(_build_part(cfg, spec, owner, members, offered))
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        if needs_closure(part) or type(part).state_dict is not torch.optim.Optimizer.state_dict:
            raise UserError(
                f"SOLVER.GROUPS: {type(part).__name__} needs a closure or saves state of its own, "
                "so it cannot stand beside another optimizer. Remove the groups' OPTIMIZER."
            )
    return Combined(parts)


def build_with_exempt(
    cfg: CfgNode, spec: OptimizerSpec, names: list[str], **offered: Any
) -> torch.optim.Optimizer:
    """Build the optimizer with `names` as its norms and biases, for `regroup_optimizer`."""
    cfg = cfg.clone()
    cfg.defrost()
    if not cfg.SOLVER.DECAY_NORMS_AND_BIASES:
        spec = dataclasses.replace(spec, no_decay=[*spec.no_decay, *map(glob.escape, names)])
    cfg.SOLVER.DECAY_NORMS_AND_BIASES = True
    return build_optimizer(cfg, spec, **offered)


@dataclasses.dataclass
class _Group:
    """Parameters with the same `SOLVER.GROUPS` entry, rate multiplier and use of weight decay."""

    named: CfgNode | None
    factor: float
    decayed: bool
    params: list[nn.Parameter] = dataclasses.field(default_factory=list)

    @property
    def owner(self) -> CfgNode | None:
        """The entry whose own optimizer trains these parameters, or None for the main one."""
        return self.named if self.named and self.named.OPTIMIZER.NAME else None


def _parameter_groups(
    cfg: CfgNode, spec: OptimizerSpec, named_groups: list[CfgNode]
) -> list[_Group]:
    solver, module = cfg.SOLVER, spec.module
    multipliers = dict(solver.LR_MULTIPLIERS)
    multipliers |= {k: v for k, v in spec.lr_multipliers.items() if k not in multipliers}
    exempt = set() if solver.DECAY_NORMS_AND_BIASES else norms_and_biases(module)
    layers = layer_factors(module, solver.LAYER_DECAY) if solver.LAYER_DECAY != 1 else {}
    groups: dict[tuple[Any, ...], _Group] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            factor = next((f for pattern, f in multipliers.items() if matches(name, pattern)), 1.0)
            factor *= layers.get(parameter, 1)
            decayed = not (parameter in exempt or any(matches(name, p) for p in spec.no_decay))
            named = group_of(name, parameter, named_groups)
            key = named and named.NAME, factor, decayed
            groups.setdefault(key, _Group(named, factor, decayed)).params.append(parameter)
    return list(groups.values())


def _build_part(
    cfg: CfgNode,
    spec: OptimizerSpec,
    owner: CfgNode | None,
    members: list[_Group],
    offered: Mapping[str, Any],
) -> torch.optim.Optimizer:
    """Build the optimizer of the `SOLVER.GROUPS` entry `owner`, or the main one if that is None."""
    chosen = owner.OPTIMIZER if owner else spec.optimizer
    key = f"SOLVER.GROUPS.{owner.NAME}.OPTIMIZER" if owner else "SOLVER.OPTIMIZER"
    bound = bind(OPTIMIZER_REGISTRY, chosen or cfg.SOLVER.OPTIMIZER, key)
    accepted, settings = _accepted_arguments(bound.factory), {}
    for name, solver_key in ("lr", "BASE_LR"), ("weight_decay", "WEIGHT_DECAY"):
        # The most specific setting wins: the group's, then the spec's, then the optimizer's ARGS,
        # then SOLVER's. ARGS come before the spec if the group or the spec chose the optimizer.
        values = [getattr(spec, name), bound.arguments.get(name)]
        values = values[::-1] if chosen else values
        values.insert(0, owner[name.upper()] if owner else None)
        given = [value for value in values if value not in (None, "auto")]
        settings[name] = given[0] if given else cfg.SOLVER[solver_key]
    bound.arguments |= {name: value for name, value in settings.items() if name in accepted}
    groups = []
    for member in members:
        own = {name: member.named[name.upper()] for name in settings} if member.named else {}
        wanted = settings | {name: value for name, value in own.items() if value != "auto"}
        if wanted["weight_decay"] and "weight_decay" not in accepted:
            raise UserError(
                f"SOLVER.WEIGHT_DECAY is {wanted['weight_decay']}, but the optimizer {bound.name} "
                "takes no weight_decay. Set it to 0, or choose another optimizer."
            )
        wanted["lr"] *= member.factor
        wanted["weight_decay"] = wanted["weight_decay"] if member.decayed else 0.0
        group = {name: value for name, value in wanted.items() if value != settings[name]}
        if member.named:
            group[GROUP_NAME] = member.named.NAME
        groups.append({"params": member.params, **group})
    # Pass a plain list when one group is enough, because some optimizers do not accept groups.
    params = groups[0]["params"] if [list(group) for group in groups] == [["params"]] else groups
    optimizer: torch.optim.Optimizer = bound.build({**offered, "params": params})
    return optimizer


def _accepted_arguments(factory: Any) -> set[str]:
    """The arguments that an optimizer takes, including those that `**kwargs` passes to a parent."""
    names = set(parameters(factory))
    if takes_any_argument(factory):
        parents = [
            kind for kind in getattr(factory, "__mro__", ())[1:-1] if "__init__" in vars(kind)
        ]
        passed_on = _accepted_arguments(parents[0]) if parents else {"defaults"}
        names |= {"lr", "weight_decay"} if "defaults" in passed_on else passed_on
    return names
