"""Loading weights into a model: strictly, except for a new head when fine-tuning."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from toolkit.utils import UserError, did_you_mean

from .files import read_checkpoint

logger = logging.getLogger(__name__)

_WRAPPERS = ("module.", "_orig_mod.")


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str],
    kind: str = "auto",
    into: str = "",
    allow_new_head: bool = False,
) -> None:
    """Load a checkpoint, bare state dict or safetensors file into `model`.

    Args:
        kind: `raw`, `ema`, or `auto` for the average if the checkpoint has one.
        into: the dotted name of the submodule that the weights belong to.
        allow_new_head: let the last layer keep its initial weights if the file's do not fit.
    """
    weights = select_weights(read_checkpoint(path), kind, str(path))
    fit_weights(submodule(model, into), weights, str(path), allow_new_head)


def submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        hint = did_you_mean(name, [name for name, _ in model.named_modules() if name])
        raise UserError(
            f"MODEL.WEIGHTS_INTO: the model has no submodule {name!r}. {hint}"
        ) from None


def select_weights(state: Mapping[str, Any], kind: str, source: str) -> Mapping[str, Any]:
    """The model's state dict out of what a file held."""
    if state.get("frozen"):
        raise UserError(
            f"{source} leaves out frozen weights, so it serves resume only. "
            "Use model_best.pth or model_final.pth."
        )
    if kind == "ema" and not isinstance(state.get("ema"), Mapping):
        raise UserError(
            f"MODEL.WEIGHTS_KIND is ema, but {source} has no averaged weights. Use raw."
        )
    for key in ("model", "state_dict") if kind == "raw" else ("ema", "model", "state_dict"):
        if isinstance(state.get(key), Mapping):
            return dict(state[key])
    return state


def fit_weights(
    model: nn.Module, weights: Mapping[str, Any], source: str, allow_new_head: bool = False
) -> None:
    own = model.state_dict()
    weights = {_unwrapped(str(name), own): value for name, value in weights.items()}
    misshapen = [name for name in own if name in weights and _differ(own[name], weights[name])]
    missing = [name for name in own if name not in weights and "num_batches_tracked" not in name]
    unexpected = [name for name in weights if name not in own]
    if misshapen or missing or unexpected:
        head_only = _within_head(misshapen + missing, own) and _within_head(unexpected, weights)
        if not (allow_new_head and head_only and len(misshapen + missing) < len(own)):
            raise UserError(_describe_misfit(source, own, weights, misshapen, missing, unexpected))
        if misshapen or missing:
            logger.warning("New head: %s keep initial values.", ", ".join(misshapen + missing))
        if unexpected:
            logger.warning("The old head in %s is not used: %s.", source, ", ".join(unexpected))
    fitting = {name: weights[name] for name in own if name in weights and name not in misshapen}
    model.load_state_dict(fitting, strict=False)


def _unwrapped(name: str, own: Mapping[str, Any]) -> str:
    """`name` without what DDP and `torch.compile` add, unless the model has that name itself."""
    while name not in own and name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name if name in own else name.replace("._orig_mod.", ".")


def _differ(ours: Any, theirs: Any) -> bool:
    if not isinstance(ours, torch.Tensor) or nn.parameter.is_lazy(ours):
        return False
    return getattr(theirs, "shape", None) != ours.shape


def _within_head(names: list[str], state: Mapping[str, Any]) -> bool:
    """Whether all `names` belong to the last layer of `state`, or to a child named as a head."""
    last = str(next(reversed(list(state)), "")).rpartition(".")[0]
    heads = ("head", "fc", "classifier")
    return all(name.rpartition(".")[0] == last or name.split(".")[0] in heads for name in names)


def _describe_misfit(
    source: str,
    own: Mapping[str, Any],
    weights: Mapping[str, Any],
    misshapen: list[str],
    missing: list[str],
    unexpected: list[str],
) -> str:
    shapes = [
        f"{name} is {tuple(getattr(weights[name], 'shape', ()))}, not {tuple(own[name].shape)}"
        for name in misshapen
    ]
    lines = [f"The weights in {source} do not fit the model."]
    for label, items in (("wrong shape", shapes), ("missing", missing), ("unused", unexpected)):
        if items:
            more = f", and {len(items) - 3} more" if len(items) > 3 else ""
            lines.append(f"  {label}: {'; '.join(items[:3])}{more}")
    lines.append("Check MODEL.NAME and MODEL.ARGS. For one part's weights, set MODEL.WEIGHTS_INTO.")
    return "\n".join(lines)
