"""Calling a model with the arguments that it expects, and finding a loss among its outputs."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from toolkit.evaluation.batches import targets_of
from toolkit.utils import UserError
from toolkit.utils.tree import TARGET_KEYS, target_key

from .criterion import total_key


def target_parameter(model: nn.Module) -> inspect.Parameter | None:
    """Return the parameter of `forward` through which a model takes its targets, if it has one."""
    later = list(inspect.signature(model.forward).parameters.values())[1:]
    return next((each for each in later if each.name in (*TARGET_KEYS, "y")), None)


def call_model(model: nn.Module, batch: Any, targets_as: str | None = None) -> Any:
    """Call the model on a batch. If `targets_as` is given, pass the targets under that keyword."""
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2
    if isinstance(batch, Tensor):
        return model(batch)
    if not (is_pair or isinstance(batch, Mapping)):
        is_row = isinstance(batch, list | tuple)
        raise _unknown_batch(f"{len(batch)} item(s)" if is_row else type(batch).__name__)
    given = {targets_as: targets_of(batch)} if targets_as and has_targets(batch) else {}
    if is_pair or "inputs" in batch:
        inputs = batch[0] if is_pair else batch["inputs"]
        return model(**inputs, **given) if _are_keywords(model, inputs) else model(inputs, **given)
    return model(**{name: v for name, v in batch.items() if name != target_key(batch)}, **given)


def has_targets(batch: Any) -> bool:
    if isinstance(batch, Mapping):
        return target_key(batch) is not None
    return len(batch) > 1 if isinstance(batch, list | tuple) else not isinstance(batch, Tensor)


def require_targets(batch: Any) -> Any:
    if not has_targets(batch):
        raise _unknown_batch(f"the keys {list(batch)}" if isinstance(batch, Mapping) else "Tensor")
    return targets_of(batch)


def _unknown_batch(found: str) -> UserError:
    return UserError(
        "The supervised task needs batches that are (inputs, targets), or a dict with the key "
        f"'targets' or 'labels', but got {found}. Change the dataset's items, or give it a collate "
        "method."
    )


def _are_keywords(model: nn.Module, inputs: Any) -> bool:
    """Return whether `inputs` is a dict of the model's keyword arguments, as from a tokenizer."""
    if not isinstance(inputs, Mapping):
        return False
    return next(iter(inspect.signature(model.forward).parameters), None) in inputs


def own_loss(outputs: Any) -> Tensor | dict[str, Tensor] | None:
    """Return the loss that a model computed, or None if its outputs hold no loss.

    The loss may be the only output, an entry or attribute `loss`, the only scalar in a tuple, or a
    dict of terms.
    """
    if isinstance(outputs, Mapping):
        scalars = {name: value for name, value in outputs.items() if _is_scalar(value)}
        all_terms = scalars and len(scalars) == len(outputs)
        return scalars if total_key(scalars) or all_terms else None
    if isinstance(outputs, list | tuple):
        found = [value for value in outputs if _is_scalar(value)]
        return found[0] if len(found) == 1 else getattr(outputs, "loss", None)
    loss = getattr(outputs, "loss", outputs)
    return loss if _is_scalar(loss) else None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
