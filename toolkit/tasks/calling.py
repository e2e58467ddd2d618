"""Calling a model with the arguments that it expects, and finding a loss among its outputs."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.evaluation.batches import targets_of
from toolkit.utils import UserError, seeding
from toolkit.utils.tree import TARGET_KEYS, target_key

from .losses import total_key

_IGNORED_LABEL = -100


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


def skips_first_label(model: nn.Module, targets: Any, loss_for: Callable[[Tensor], Any]) -> bool:
    """Return whether a model shifts its labels, as most but not all causal language models do.

    A model shifts its labels if its loss stays the same when the first label of each row changes.
    If half precision or randomness makes that test unreliable, the class names of the model's
    modules decide.
    """

    def total(labels: Tensor) -> Any:
        with seeding.isolated_rng():
            loss = loss_for(labels.clone())
        return sum(loss.values()) if isinstance(loss, dict) else loss

    if isinstance(targets, Tensor) and targets.dtype == torch.long and targets.ndim == 2:
        changed = targets.clone()
        changed[:, :1] = targets[:, :1] == 0  # Any classifier has the classes 0 and 1.
        with contextlib.suppress(Exception):  # A model may insist on a certain first label.
            first, again, other = map(total, (targets, targets, changed))
            if first.element_size() >= 4 and torch.equal(first, again):
                return torch.equal(first, other)
    names = (type(module).__name__ for module in model.modules())
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def with_targets(batch: Any, targets: Any) -> Any:
    if isinstance(batch, Mapping):
        return {**batch, target_key(batch): targets}
    return batch[0], targets


def count_labels(model: Any, targets: Any, skips_first: bool) -> Tensor | None:
    """Return the denominator of a model's own loss, by the conventions of transformers and torch.

    Labels of -100 are not counted. With `skips_first`, neither is the first label of each row. A
    model's own method `count(targets)` takes priority.
    """
    if hasattr(model, "count"):
        counted: Tensor = model.count(targets)
        return counted
    if not isinstance(targets, Tensor) or targets.dtype != torch.long:
        return None
    return ((targets[..., 1:] if skips_first else targets) != _IGNORED_LABEL).sum()
