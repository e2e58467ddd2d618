"""Calling a model with the arguments that it expects, and finding a loss among its outputs."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from toolkit.evaluation.batches import targets_of
from toolkit.modeling import evaluation_mode
from toolkit.utils import UserError
from toolkit.utils.registry import signature_of
from toolkit.utils.tree import TARGET_KEYS, target_key, tensors_in

from .criterion import total_key


def _parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return signature_of(model.forward).parameters


def required_arguments(model: nn.Module) -> int:
    """Return how many positional arguments `forward` must be given."""
    parameters = _parameters(model).values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def target_parameter(model: nn.Module) -> inspect.Parameter | None:
    """Return the parameter of `forward` through which a model takes its targets, if it has one."""
    later = list(_parameters(model).values())[1:]
    return next((each for each in later if each.name in (*TARGET_KEYS, "y")), None)


def call_model(model: nn.Module, batch: Any, targets_as: str | None = None) -> Any:
    """Call the model on a batch. If `targets_as` is given, pass the targets under that keyword."""
    if isinstance(batch, Tensor):
        return model(batch)
    if not (isinstance(batch, Mapping) or (isinstance(batch, list | tuple) and len(batch) == 2)):
        is_row = isinstance(batch, list | tuple)
        raise _unknown_batch(f"{len(batch)} item(s)" if is_row else type(batch).__name__)
    given = {targets_as: targets_of(batch)} if targets_as and has_targets(batch) else {}
    keywords = _keywords(model, batch)
    if keywords is not None:
        return model(**keywords, **given)
    inputs = batch["inputs"] if isinstance(batch, Mapping) else batch[0]
    if isinstance(inputs, list | tuple) and _takes_apart(model):
        return model(*inputs, **given)
    return model(inputs, **given)


def _takes_apart(model: nn.Module) -> bool:
    """Return whether `forward` needs several inputs, and not one that is a list of them."""
    targets = target_parameter(model)
    return (
        required_arguments(model) - (targets is not None and targets.default is targets.empty) > 1
    )


def _keywords(model: nn.Module, batch: Any) -> dict[str, Any] | None:
    """Return the model's inputs as keyword arguments, or None if they are not of that form."""
    if isinstance(batch, Mapping) and "inputs" not in batch:
        entries = {name: value for name, value in batch.items() if name != target_key(batch)}
    else:
        entries = batch["inputs"] if isinstance(batch, Mapping) else batch[0]
        # A dict is taken apart only if it names the first parameter, as a tokenizer's does.
        if not isinstance(entries, Mapping) or next(iter(_parameters(model)), None) not in entries:
            return None
    texts = [name for name, value in entries.items() if _is_text(value)]
    if not texts:
        return dict(entries)
    # Texts that `forward` does not name, such as ids or what was tokenized, only describe a sample.
    unnamed = set(texts) - _parameters(model).keys()
    return {name: value for name, value in entries.items() if name not in unnamed}


def _is_text(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(each, str) or _is_text(each) for each in value[:1]
    )


def refuse_unused_entries(model: nn.Module, batch: Any) -> None:
    """Raise a UserError if a batch has numbers that reach neither the model nor the loss."""
    if not (isinstance(batch, Mapping) or (isinstance(batch, list | tuple) and len(batch) == 2)):
        return
    unused = []
    if isinstance(batch, Mapping) and "inputs" in batch:
        others = batch.keys() - {"inputs", target_key(batch)}
        unused = [name for name in batch if name in others and tensors_in(batch[name])]
    keywords, parameters = _keywords(model, batch) or {}, _parameters(model)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in keywords:
        if name not in parameters and not (takes_any and _reads(model, keywords, name)):
            unused.append(name)
    if unused:
        raise UserError(
            f"Nothing uses the batch's {', '.join(map(repr, unused))}: the model does not take "
            "that, and the loss gets only the targets. Remove it from the data, or use it in a "
            "function `step(model, batch)`."
        )


def _reads(model: nn.Module, keywords: dict[str, Any], name: str) -> bool:
    """Return whether a model with `**kwargs` reads one. It does if it fails on a useless value."""
    try:
        with evaluation_mode(model):
            model(**keywords | {name: object()})
    except Exception:
        return True
    return False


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
        f"'targets' or 'labels', but got {found}. Change the dataset's items, give it a collate "
        "method, or give fit a function `step(model, batch)`."
    )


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
