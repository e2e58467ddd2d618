"""Calling a model with the arguments that it expects, and finding a loss among its outputs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from toolkit.evaluation.batches import targets_of
from toolkit.modeling import evaluation_mode
from toolkit.utils import (
    TARGET_KEYS,
    Batch,
    Settings,
    UserError,
    signature_of,
    target_key,
    tensors_in,
)
from toolkit.utils.registry import owner

from .criterion import Loss, total_key


class Forward(NamedTuple):
    """A model's `forward`: all its parameters, how many need a value, and that of the targets."""

    parameters: Mapping[str, inspect.Parameter]
    required: int
    targets: inspect.Parameter | None


# Reading a signature takes longer than running a small model.
_signatures = WeakKeyDictionary[object, Forward]()


def forward_of(model: nn.Module) -> Forward:
    """Return the signature of a model's `forward`."""
    key = getattr(model.forward, "__func__", model.forward)
    if key not in _signatures:
        parameters = signature_of(model.forward).parameters
        listed = list(parameters.values())
        required = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in listed)
        targets = next((p for p in listed[1:] if p.name in (*TARGET_KEYS, "y")), None)
        _signatures[key] = Forward(parameters, required, targets)
    return _signatures[key]


def call_model(model: nn.Module, batch: Batch, targets_as: str | None = None) -> Any:
    """Call the model on a batch. If `targets_as` is given, pass the targets under that keyword."""
    inputs, keywords = _arguments(model, batch)
    if targets_as and has_targets(batch):
        keywords[targets_as] = targets_of(batch)
    return model(*inputs, **keywords)


def _arguments(model: nn.Module, batch: Batch) -> tuple[Sequence[object], Settings]:
    """Return a batch's inputs, as the positional and the keyword arguments of `forward`."""
    inputs = batch
    if isinstance(batch, (list, tuple)):
        if len(batch) != 2:
            raise _unknown_batch(f"{len(batch)} item(s)")
        inputs = batch[0]
    elif isinstance(batch, Mapping):
        inputs = batch.get("inputs", batch)
    elif not isinstance(batch, Tensor):
        raise _unknown_batch(type(batch).__name__)
    if isinstance(inputs, Tensor):
        return [inputs], {}
    parameters, required, targets = forward_of(model)
    needs_targets = targets is not None and targets.default is targets.empty
    if inputs is batch:
        inputs = {name: value for name, value in batch.items() if name != target_key(batch)}
    elif isinstance(inputs, list | tuple) and required - needs_targets > 1:
        return inputs, {}
    # A dict is taken apart only if it names the first parameter, as a tokenizer's does.
    elif not (isinstance(inputs, Mapping) and next(iter(parameters), None) in inputs):
        return [inputs], {}
    # Texts that `forward` does not name, such as ids or what was tokenized, only describe a sample.
    keywords = {k: v for k, v in inputs.items() if k in parameters or not _is_text(v)}
    if len(keywords) == required == 1 and keywords.keys().isdisjoint(parameters):
        return list(keywords.values()), {}  # The only input needs no name.
    return [], keywords


def _is_text(value: object) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(each, str) or _is_text(each) for each in value[:1]
    )


def refuse_unused_entries(model: nn.Module, batch: Batch, evaluators: Sequence[object]) -> None:
    """Raise a UserError if a batch has numbers that reach neither the model nor the loss.

    A user's own evaluator gets whole batches, and so may use any of their entries.
    """
    if not all(owner(each).startswith("toolkit.") for each in evaluators):
        return
    unused = []
    if isinstance(batch, Mapping) and "inputs" in batch:
        used = "inputs", target_key(batch)
        unused = [name for name in batch if name not in used and tensors_in(batch[name])]
    _, keywords = _arguments(model, batch)
    parameters = forward_of(model).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in keywords:
        if name not in parameters and not (takes_any and _reads(model, keywords, name)):
            unused.append(name)
    if unused:
        raise UserError(
            f"Nothing uses the batch's {', '.join(map(repr, unused))}: the model does not take "
            "that, and the loss gets only the targets. Remove it from the data, or use it in a "
            "Task's `loss`, or in fit's `step(model, batch)`."
        )


def _reads(model: nn.Module, keywords: Settings, name: str) -> bool:
    """Return whether a model with `**kwargs` reads one. It does if it fails on a useless value."""
    try:
        with evaluation_mode(model):
            model(**keywords | {name: object()})
    except Exception:
        return True
    return False


def has_targets(batch: Batch) -> bool:
    if isinstance(batch, Mapping):
        return target_key(batch) is not None
    return len(batch) > 1 if isinstance(batch, list | tuple) else not isinstance(batch, Tensor)


def require_targets(batch: Batch) -> Any:
    if not has_targets(batch):
        raise _unknown_batch(f"the keys {list(batch)}" if isinstance(batch, Mapping) else "Tensor")
    return targets_of(batch)


def _unknown_batch(found: str) -> UserError:
    return UserError(
        "The supervised task needs batches that are (inputs, targets), or a dict with the key "
        f"'targets' or 'labels', but got {found}. Change the dataset's items, give it a collate "
        "method, or give fit a function `step(model, batch)`."
    )


def own_loss(outputs: Any) -> Loss | None:
    """Return the loss that a model computed, or None if its outputs hold no loss.

    The loss may be the only output, an entry or attribute `loss`, the only scalar in a tuple, or a
    dict of terms.
    """
    if isinstance(outputs, Mapping):
        scalars = {name: value for name, value in outputs.items() if is_loss(value)}
        all_terms = scalars and len(scalars) == len(outputs)
        return scalars if total_key(scalars) or all_terms else None
    if isinstance(outputs, list | tuple):
        found = [value for value in outputs if is_loss(value)]
        return found[0] if len(found) == 1 else getattr(outputs, "loss", None)
    loss = getattr(outputs, "loss", outputs)
    return loss if is_loss(loss) else None


def is_loss(value: object) -> bool:
    """Return whether `value` is a single floating-point number in a tensor."""
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
