"""Finding the targets in a batch, and the predictions among a model's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from toolkit.utils import UserError
from toolkit.utils.tree import target_key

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


def targets_of(batch: Any) -> Any:
    """The `targets` or `labels` of a batch that is a mapping, else its second item."""
    return batch[target_key(batch) or "targets"] if isinstance(batch, Mapping) else batch[1]


def predictions_of(outputs: Any) -> Any:
    """The tensor among `outputs` that a standard loss or metric is about."""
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


def _has_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def join(parts: Sequence[Any]) -> Any:
    """One column of several batches as a whole: a tensor if they stack, else a list of samples."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: join([part[key] for part in parts]) for key in first}
    if not isinstance(first, list | tuple | torch.Tensor) or getattr(first, "ndim", 1) == 0:
        return list(parts)
    if isinstance(first, torch.Tensor) and len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    return [sample for part in parts for sample in part]
