"""Matching weights to a model that ties some of them, or that is from transformers."""

import copy
from typing import Any

import torch
from torch import nn

from toolkit.utils import State, logger, seeding, torch_compat
from toolkit.utils.output import quiet

from .lazy import LazyTensor, read_all


def is_transformers_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)


def is_outside_base(model: nn.Module, name: str) -> bool:
    """Return whether a weight is of a task's head, or of the pooler, which only some tasks have."""
    root = name.partition(".")[0]
    in_base = root == model.base_model_prefix or hasattr(model.base_model, root)
    return "pooler" in name or not in_base


def as_transformers_reads(model: Any, weights: State) -> tuple[State, list[str]]:
    """Return the weights under the names that `model` uses, and the names of the unused ones.

    transformers saves some models under other names than they have in memory, adds or drops the
    base model's prefix, and leaves out tied weights. Its own loader handles all of that, so it is
    used unless the weights are lazy and match by prefix alone.
    """
    if any(isinstance(value, LazyTensor) for value in weights.values()):
        if matched := _matched_by_prefix(model, weights):
            return matched
        logger.warning(
            "Only transformers can match these weights to the model, so for a moment each rank "
            "holds all of them."
        )
    # The caller reports what is left out.
    with quiet(), torch_compat.without_dispatch_modes(), seeding.isolated_rng():
        loaded, report = type(model).from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict=read_all(weights),
            dtype=model.dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        found = loaded.state_dict()
    for entry in *report["missing_keys"], *report["mismatched_keys"]:
        found.pop(entry if isinstance(entry, str) else entry[0], None)
    return found, sorted(report["unexpected_keys"])


def _matched_by_prefix(model: nn.Module, weights: State) -> tuple[State, list[str]] | None:
    """Match weights without reading them, if only the head differs. Otherwise return None."""
    own = model.state_dict()
    prefix = f"{model.base_model_prefix}."
    own_names = {name.removeprefix(prefix): name for name in own}
    renamed = {own_names.get(name.removeprefix(prefix), name): weights[name] for name in weights}
    found = with_tied(renamed, model)
    missing = own.keys() - found
    unused = found.keys() - own
    may_be_renamed = {own[name].shape for name in missing} & {found[n].shape for n in unused}
    if may_be_renamed or not all(is_outside_base(model, name) for name in missing | unused):
        return None
    return found, sorted(unused)


def with_tied(weights: State, model: nn.Module) -> State:
    """Add the missing names of tied weights, because safetensors stores only one name of each."""
    own = model.state_dict(keep_vars=True)
    ids = {name: id(value) for name, value in own.items() if torch.is_tensor(value)}
    stored = {ids[name]: weights[name] for name in ids if name in weights}
    return weights | {n: stored[ids[n]] for n in ids if n not in weights and ids[n] in stored}
