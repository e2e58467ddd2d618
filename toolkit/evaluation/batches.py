"""Finding a batch's targets and a model's predictions, and joining those of several batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import Batch, UserError, target_key, tensors_in

IGNORED = -100  # The label of a sample that is not scored, as in torch's losses.

Inferred = tuple[Batch, Any, int]
"""An evaluation batch, the model's outputs for it, and its number of samples."""

_POOLED_VALUES = 1 << 18

_PREDICTION_KEYS = (
    "logits",
    "out",
    "output",
    "outputs",
    "pred",
    "preds",
    "prediction",
    "predictions",
)


def targets_of(batch: Batch) -> Any:
    """The `targets` or `labels` of a batch that is a mapping, else its second item."""
    return batch[target_key(batch) or "targets"] if isinstance(batch, Mapping) else batch[1]


def predictions_of(outputs: object) -> Any:
    """Pick the predictions out of a model's outputs, for a standard loss or metric.

    Args:
        outputs: what the model returned for a batch.

    Returns:
        For a mapping, the entry with a usual name such as `logits`, `out` or `pred`, or else its
        only tensor that is not a scalar. For an object with a `logits` attribute, that attribute.
        For a list or tuple, its first tensor that is not a scalar. Otherwise `outputs` itself.

    Raises:
        UserError: if a mapping has no usual name, and not exactly one such tensor.
    """
    if isinstance(outputs, Mapping):
        named = [outputs[key] for key in _PREDICTION_KEYS if key in outputs]
        candidates = named[:1] or [value for value in outputs.values() if _has_rows(value)]
        if len(candidates) != 1:
            raise UserError(
                f"The model returns {list(outputs)}, and it is not clear which is its prediction. "
                "Call that entry `logits`, or write a LOSS and an evaluator that take the dict."
            )
        return candidates[0]
    if isinstance(outputs, list | tuple) and not hasattr(outputs, "logits"):
        return next((value for value in outputs if _has_rows(value)), outputs)
    return getattr(outputs, "logits", outputs)


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def pooled(results: Iterable[Inferred]) -> Iterator[Inferred]:
    """Join small, consecutive batches of tensors, because scoring each has a fixed cost."""
    for shapes, alike in groupby(results, _shapes_of_rows):
        count = _POOLED_VALUES // max(sum(map(torch.Size.numel, shapes)), 1)
        if not shapes or count < 2:
            yield from alike
            continue
        # A model may write the outputs of every batch into the same tensor.
        columns = ((*batch, outputs.clone()) for batch, outputs, _ in alike)
        while some := list(islice(columns, count)):
            *batch, outputs = map(torch.cat, zip(*some, strict=True))
            yield batch, outputs, len(outputs)


def _shapes_of_rows(result: Inferred) -> list[torch.Size]:
    """Return the shapes of a batch and its outputs, if all are tensors with a row per sample."""
    batch, outputs, size = result
    columns = [*batch, outputs] if type(batch) is list else [None]
    shapes = [each.shape for each in columns if type(each) is Tensor and each.ndim]
    return shapes if [shape[0] for shape in shapes] == [size] * len(columns) else []


def join(parts: Sequence[Any]) -> Any:
    """Join one column's batches: into a tensor if their shapes agree, else a list of samples."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: join([part[key] for part in parts]) for key in first}
    if not isinstance(first, list | tuple | Tensor) or getattr(first, "ndim", 1) == 0:
        return list(parts)
    if isinstance(first, Tensor) and len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    return [sample for part in parts for sample in part]


def join_outputs(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Join a model's outputs for batches of `sizes` samples, in the form that each of them has."""
    first = parts[0]
    if isinstance(first, Mapping):
        # An entry without tensors, such as a cache, has nothing for each sample.
        keys = [key for key, value in first.items() if tensors_in(value)]
        joined = {key: join_outputs([part[key] for part in parts], sizes) for key in keys}
        return type(first)(**joined) if is_dataclass(first) else joined
    pairs = zip(parts, sizes, strict=True)
    # A list with an entry for each sample, as from a detector, is one output and not several.
    is_several = isinstance(first, list) and any(len(part) != size for part, size in pairs)
    if is_several or isinstance(first, tuple):
        return tuple(join_outputs(column, sizes) for column in zip(*parts, strict=True))
    if isinstance(first, Tensor):
        parts = [torch.atleast_1d(part) for part in parts]  # A batch of one may be squeezed.
    return join(parts)
