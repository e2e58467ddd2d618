"""Loading weights into a model: strictly, except for a new head when fine-tuning."""

import collections
import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from toolkit.utils import UserError, did_you_mean, seeding, torch_compat

from . import encoders
from .files import is_toolkit_checkpoint, open_checkpoint
from .foreign import as_transformers_reads, is_transformers_model, with_tied
from .lazy import read_all

logger = logging.getLogger(__name__)

_RAW = ("model", "state_dict", "model_state_dict")
_AVERAGED = ("ema", "state_dict_ema", "model_ema")
_WRAPPERS = ("module.", "_orig_mod.")


def load_weights(
    model: nn.Module,
    path: str | os.PathLike[str],
    kind: str = "auto",
    into: str = "",
    allow_new_head: bool = False,
    part: str = "",
) -> None:
    """Load a checkpoint, a bare state dict or a safetensors file into `model`, in place.

    Names and shapes must match, apart from the prefixes that DDP and `torch.compile` add. From a
    checkpoint of MoCo, SwAV, MoBY or DINO, only the query or student encoder is loaded. If the
    function is called while a model is being built under FSDP, each rank reads only its own shards.

    Args:
        model: the module to load into.
        path: a path, URL or folder, as for `read_checkpoint`.
        kind: `raw` for the trained weights, `ema` for their moving average, or `auto` for the
            average if the checkpoint has one.
        into: the dotted name of the submodule that gets the weights, as for `MODEL.WEIGHTS_INTO`.
            The rest of the model is left unchanged.
        allow_new_head: if only the head or last layer does not fit, keep its initial weights
            instead of raising.
        part: the dotted name of the part of the file to load, as for `MODEL.WEIGHTS_FROM`.

    Raises:
        UserError: if the file cannot be read, if the weights do not fit, if `into` or `part` names
            nothing, if `kind` is `ema` and there is no average, or if the checkpoint leaves out
            frozen weights.
    """
    # During a build on the meta device, a torch function mode makes deferred weights look real.
    with torch_compat.without_torch_functions():
        lazily = any(p.is_meta for p in model.parameters())
    load_part(model, open_checkpoint(path, lazily), str(path), kind, into, allow_new_head, part)


def load_part(
    model: nn.Module,
    state: Mapping[str, Any],
    source: str,
    kind: str,
    into: str,
    allow_new_head: bool,
    part: str,
) -> None:
    """Like `load_weights`, for the contents of a file that is already open."""
    weights = select_part(state, kind, source, part)
    target = submodule(model, into)
    if not (is_toolkit_checkpoint(state) or is_transformers_model(target)):
        weights = _encoder_or_all(target, weights, source)
        layout = encoders.find_layout(_flattened(select_weights(state, "raw", source)))
        arch = state.get("arch")
        encoders.check_attention_heads(target, _flattened(weights), layout, arch, source)
    fit_weights(target, weights, source, allow_new_head)
    loaded = set(target.parameters())
    rest = [name for name, parameter in model.named_parameters() if parameter not in loaded]
    if rest:
        logger.info("Outside %s, these keep their initial values: %s.", into, _summary(rest))


def _encoder_or_all(model: nn.Module, weights: Mapping[str, Any], source: str) -> Mapping[str, Any]:
    flat, own = _flattened(weights), _flattened(model.state_dict())
    layout = encoders.find_layout(flat, own)
    if layout:
        weights = encoders.encoder_weights(flat, layout)
        others = [name for name in flat if name.removeprefix(layout.prefix) not in weights]
        logger.info(
            "%s has the layout of %s. Only its encoder is taken, and not: %s.",
            source,
            layout.method,
            _summary(others) or "anything else",
        )
    return encoders.with_timm_swin_names(weights, own)


def trained_preprocessing(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return what a file says about the images that its weights expect, as entries of `info`."""
    if is_toolkit_checkpoint(state):
        return dict(state["info"])
    return encoders.normalization(_flattened(select_weights(state, "raw", "MODEL.WEIGHTS")))


def select_part(state: Mapping[str, Any], kind: str, source: str, part: str) -> Mapping[str, Any]:
    """Return the weights under `part`, looking first in the model's state dict, then elsewhere."""
    weights = select_weights(state, kind, source)
    if not part:
        return weights
    prefix = part.rstrip(".") + "."
    for candidates in weights, state.get("task", {}) if is_toolkit_checkpoint(state) else {}, state:
        flat = _flattened(candidates)
        found = {n.removeprefix(prefix): v for n, v in flat.items() if n.startswith(prefix)}
        if found:
            others = [name for name in _flattened(weights) if not name.startswith(prefix)]
            if others:
                logger.info(
                    "Only %s is taken from %s, and not: %s.", part, source, _summary(others)
                )
            return found
    names = [*_flattened(weights), *_flattened(state.get("task", {})), *_flattened(state)]
    parts = {".".join(name.split(".")[: prefix.count(".")]) for name in names}
    raise UserError(
        f"MODEL.WEIGHTS_FROM: {source} has no part {part!r}. {did_you_mean(part, parts, 20)}"
    )


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return every tensor by its dotted name, without the prefixes of DDP and `torch.compile`."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        name = prefix + _unwrapped(str(name), {})
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{name}.")
        elif isinstance(value, torch.Tensor):
            flat[name] = value
    return flat


def _summary(names: list[str]) -> str:
    """List `names` for a message. If there are many, count them by top-level module instead."""
    if len(names) <= 8:
        return ", ".join(names)
    counts = collections.Counter(name.partition(".")[0] for name in names)
    return ", ".join(f"{top} ({count} tensors)" for top, count in counts.items())


def submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        hint = did_you_mean(name, [name for name, _ in model.named_modules() if name])
        raise UserError(
            f"MODEL.WEIGHTS_INTO: the model has no submodule {name!r}. {hint}"
        ) from None


def select_weights(state: Mapping[str, Any], kind: str, source: str) -> Mapping[str, Any]:
    """Return the model's state dict, raw or averaged, from the contents of a file."""
    if state.get("frozen"):
        raise UserError(
            f"{source} leaves out frozen weights, so it serves resume only. "
            "Use model_best.pth or model_final.pth."
        )
    keys = {"raw": _RAW, "ema": _AVERAGED}.get(kind, _AVERAGED + _RAW)
    for key in keys:
        if isinstance(state.get(key), Mapping):
            return dict(state[key])
    if kind == "ema":
        raise UserError(
            f"MODEL.WEIGHTS_KIND is ema, but {source} has no averaged weights. Use raw."
        )
    return state


def fit_weights(
    model: nn.Module, weights: Mapping[str, Any], source: str, allow_new_head: bool = False
) -> None:
    own = model.state_dict()
    weights = {_unwrapped(str(name), own): value for name, value in weights.items()}
    weights = with_tied(weights, model)
    outside_base: set[str] = set()
    unexpected = [name for name in weights if name not in own]
    if is_transformers_model(model) and weights.keys() != own.keys():
        with seeding.isolated_rng():
            found, unexpected = as_transformers_reads(model, weights)
        weights = {name: value for name, value in weights.items() if name in own} | found
        # Only the task's head may differ, and the pooler, which only some tasks have.
        base = getattr(model, "base_model_prefix", "")
        is_base = not hasattr(model, base)
        roots = {name.partition(".")[0] for name in own} if is_base else {base}
        roots |= {base, *(name.split(".")[1] for name in own if name.startswith(f"{base}."))}
        outside_base = {
            name
            for name in (*own, *unexpected)
            if name.partition(".")[0] not in roots or "pooler" in name
        }
    computed = torch_compat.unsaved_buffer_names(model)
    ignored = [name for name in unexpected if name in computed]
    if ignored:
        logger.info("The model computes these for itself: %s.", _summary(ignored))
    unexpected = [name for name in unexpected if name not in computed]
    misshapen = [name for name in own if name in weights and _differ(own[name], weights[name])]
    missing = [name for name in own if name not in weights and "num_batches_tracked" not in name]
    if misshapen or missing or unexpected:
        head_only = outside_base.issuperset(misshapen + missing + unexpected) or (
            _within_head(misshapen + missing, own) and _within_head(unexpected, weights)
        )
        if not (allow_new_head and head_only and len(misshapen + missing) < len(own)):
            shapes = [
                f"{name} is {tuple(getattr(weights[name], 'shape', ()))}, "
                f"not {tuple(own[name].shape)}"
                for name in misshapen
            ]
            raise _misfit(source, {"wrong shape": shapes, "missing": missing, "unused": unexpected})
        if misshapen or missing:
            logger.info("New head: %s keep initial values.", ", ".join(misshapen + missing))
        if unexpected:
            logger.info("The old head in %s is not used: %s.", source, ", ".join(unexpected))
    fitting = {name: weights[name] for name in own if name in weights and name not in misshapen}
    # A module copies weights but keeps extra state as given, so that must not be lazy.
    fitting |= {name: read_all(v) for name, v in fitting.items() if name.endswith("_extra_state")}
    model.load_state_dict(fitting, strict=False)


def _unwrapped(name: str, own: Mapping[str, Any]) -> str:
    """Remove the prefixes of DDP and `torch.compile`, unless the model has `name` itself."""
    while name not in own and name.startswith(_WRAPPERS):
        name = name.partition(".")[2]
    return name if name in own else name.replace("._orig_mod.", ".")


def _differ(ours: object, theirs: object) -> bool:
    if not isinstance(ours, torch.Tensor) or nn.parameter.is_lazy(ours):
        return False
    return getattr(theirs, "shape", None) != ours.shape


def _within_head(names: list[str], state: Mapping[str, Any]) -> bool:
    """Return whether all `names` are in the last layer of `state`, or in a child such as `fc`."""
    last = str(next(reversed(list(state)), "")).rpartition(".")[0]
    heads = ("head", "fc", "classifier")
    return all(name.rpartition(".")[0] == last or name.split(".")[0] in heads for name in names)


def _misfit(source: str, problems: dict[str, list[str]]) -> UserError:
    lines = ""
    for label, items in problems.items():
        if items:
            more = f", and {len(items) - 3} more" if len(items) > 3 else ""
            lines += f"  {label}: {'; '.join(items[:3])}{more}\n"
    return UserError(
        f"The weights in {source} do not fit the model.\n{lines}Check MODEL.NAME and MODEL.ARGS. "
        "For one part's weights, set MODEL.WEIGHTS_INTO or MODEL.WEIGHTS_FROM."
    )
