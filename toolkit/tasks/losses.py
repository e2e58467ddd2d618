"""Inspecting and calling a loss that was written elsewhere, such as one of torch's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.modeling.losses import (
    BinaryCrossEntropy,
    CrossEntropy,
    MeanAbsoluteError,
    MeanSquaredError,
)
from toolkit.utils import UserError

_TOTALS = ("loss", "total", "total_loss", "loss_total")
_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_BY_ELEMENT = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss),
    *(BinaryCrossEntropy, MeanSquaredError, MeanAbsoluteError),
)
_FUNCTIONS_BY_ELEMENT = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss),
    *(F.soft_margin_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)


def total_key(terms: Mapping[str, Any]) -> str | None:
    """Return the key under which a dict of losses already holds their total, or None."""
    return next((key for key in _TOTALS if terms.get(key) is not None), None)


def _setting(criterion: Any, name: str, default: Any) -> Any:
    if isinstance(criterion, functools.partial):
        return criterion.keywords.get(name, default)
    return getattr(criterion, name, default)


def is_summed(criterion: Any, rules: int) -> bool:
    return rules > 1 and _setting(criterion, "reduction", "mean") == "sum"


def not_one_value(name: str, term: Any) -> UserError:
    found = f"has shape {tuple(term.shape)}" if hasattr(term, "shape") else f"is {term!r:.60}"
    return UserError(f"A loss must be a tensor with one value, its mean, but {name} {found}.")


def takes_a_tensor(criterion: Any) -> bool:
    """Return whether the loss is torch's or the toolkit's, and so cannot take a dict of outputs."""
    function = getattr(criterion, "func", criterion)
    return str(getattr(function, "__module__", "")).startswith(("torch.", "toolkit.modeling."))


def counter_of(criterion: Any, rules: int) -> Callable[[Any], Any] | None:
    """Return a function from targets to the denominator of the loss's mean, if one is known.

    Without such a function, the loss is taken to be a mean over samples.
    """
    if hasattr(criterion, "count") or rules == 1:
        return getattr(criterion, "count", None)
    if _is_by_class(criterion):
        return functools.partial(_count_classes, criterion)
    return _count_elements if _is_by_element(criterion) else None


def _is_by_class(criterion: Any) -> bool:
    function = getattr(criterion, "func", criterion)
    return isinstance(criterion, _BY_CLASS) or function in (F.cross_entropy, F.nll_loss)


def _is_by_element(criterion: Any) -> bool:
    function = getattr(criterion, "func", criterion)
    return isinstance(criterion, _BY_ELEMENT) or function in _FUNCTIONS_BY_ELEMENT


def _count_elements(targets: Any) -> int | None:
    return targets.numel() if isinstance(targets, Tensor) else None


def _count_classes(criterion: Any, targets: Any) -> Tensor | int | None:
    if not isinstance(targets, Tensor):
        return None
    # For class probabilities, torch does not divide by the class weights.
    if targets.is_floating_point():
        return targets[:, 0].numel()
    kept = targets != _setting(criterion, "ignore_index", -100)
    weight = _setting(criterion, "weight", None)
    return kept.sum() if weight is None else (weight[targets * kept] * kept).sum()


def apply_criterion(criterion: Any, outputs: Any, targets: Any, rules: int) -> Any:
    """Return `criterion(outputs, targets)`, guarding against three pitfalls of torch's losses.

    Targets are reshaped where they would broadcast against the outputs, labels that do not fit get
    a clear error, and a batch whose labels are all ignored has a loss of 0 instead of NaN.
    """
    are_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
    if are_tensors and rules > 1 and outputs.shape != targets.shape and _is_by_element(criterion):
        # With outputs (N, 1) and targets (N,), torch would compare every output with every target.
        is_alike = outputs.squeeze().shape == targets.squeeze().shape
        targets = targets.reshape(outputs.shape) if is_alike else targets
    try:
        loss = criterion(outputs, targets)
    except (IndexError, RuntimeError, ValueError):
        if are_tensors and (_is_by_class(criterion) or isinstance(criterion, CrossEntropy)):
            _refuse_unfit_labels(criterion, outputs, targets)
        raise
    if isinstance(criterion, _BY_CLASS) and criterion.reduction == "mean":
        count = torch.as_tensor(_count_classes(criterion, targets))
        return torch.where(count > 0, loss, 0.0)  # torch's mean over no targets is NaN
    return loss


def _refuse_unfit_labels(criterion: Any, outputs: Tensor, labels: Tensor) -> None:
    if labels.is_floating_point() or outputs.ndim < 2:
        return
    if labels.shape != (expected := (len(outputs), *outputs.shape[2:])):
        raise UserError(
            f"The outputs have shape {tuple(outputs.shape)}, with classes on the second axis, so "
            f"the loss needs labels of shape {expected}, not {tuple(labels.shape)}. Reshape one."
        ) from None
    kept = labels[labels != _setting(criterion, "ignore_index", -100)]
    if len(outside := kept[(kept < 0) | (kept >= outputs.shape[1])]):
        raise UserError(
            f"The data has the label {int(outside[0])}, but the model has {outputs.shape[1]} "
            "output(s). It needs one for each class, and labels count from 0."
        ) from None


class CriterionCount:
    """Computes the criterion's denominator, but only if the task's loss uses the criterion.

    A subclass with its own `loss` may never call the criterion. A forward hook detects the call, so
    the answer is known once the loss has run.
    """

    def __init__(self, criterion: Any, rules: int, loss_is_inherited: bool) -> None:
        self.counter = counter_of(criterion, rules)
        self.was_called = loss_is_inherited or rules == 1 or not isinstance(criterion, nn.Module)
        if self.counter and not self.was_called:
            criterion.register_forward_pre_hook(self._notice)

    def _notice(self, *_: Any) -> None:
        self.was_called = True

    def applies(self) -> bool:
        return self.counter is not None and self.was_called

    def __call__(self, targets: Any) -> Any:
        return self.counter(targets) if self.counter and self.was_called else None
