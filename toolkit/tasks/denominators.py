"""What a loss is a mean over: known from its type, declared by it, or seen in a trial call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.evaluation.batches import IGNORED
from toolkit.modeling import losses
from toolkit.utils import UserError, torch_compat

Kind = Literal["classes", "binary", "probabilities", "numbers"]

Count = Callable[[Any], Any]
"""Gives a loss's denominator for its targets: a number, `SUM`, None for the number of samples, or a
dict of those by term."""

TOTAL = ""
"""The name, among a loss's terms, of a total that the loss has computed itself."""

SUM = "sum"

_KINDS: dict[Kind, tuple[object, ...]] = {
    "classes": (
        nn.CrossEntropyLoss,
        nn.NLLLoss,
        F.cross_entropy,
        F.nll_loss,
        losses.CrossEntropy,
        losses.Focal,
    ),
    "binary": (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, losses.BinaryCrossEntropy),
    "probabilities": (nn.BCELoss, F.binary_cross_entropy),
    "numbers": (
        nn.MSELoss,
        nn.L1Loss,
        nn.SmoothL1Loss,
        nn.HuberLoss,
        nn.PoissonNLLLoss,
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.poisson_nll_loss,
        losses.MeanSquaredError,
        losses.MeanAbsoluteError,
    ),
}

# aten's codes for the argument `reduction`.
MEAN = 1
SUMMED = 2
# A value that no real loss reaches, and that stays recognisable when it is scaled.
_MARK = 2.0**60


def setting_of(loss: object, name: str, default: object) -> Any:
    """Return an argument of a loss, such as `ignore_index`."""
    if isinstance(loss, partial):
        return loss.keywords.get(name, default)
    return getattr(loss, name, default)


def kind_of(loss: object) -> Kind | None:
    """Return the kind of a loss of torch or the toolkit. A subclass of one may compute anything."""
    known = type(loss) if isinstance(loss, nn.Module) else getattr(loss, "func", loss)
    return next((kind for kind, members in _KINDS.items() if known in members), None)


def count_of(loss: Any) -> Count | None:
    """Return the count of a loss that declares one or is of a known type, and otherwise None."""
    if callable(getattr(loss, "count", None)):
        return loss.count
    kind = kind_of(loss)
    if kind is None:
        return None
    if setting_of(loss, "reduction", "mean") == "sum":
        return lambda targets: SUM
    if kind != "classes":
        return torch.numel
    return _ClassCount(setting_of(loss, "weight", None), setting_of(loss, "ignore_index", IGNORED))


def denominators(count: Count, targets: object, names: list[str], size: int) -> list[Any]:
    """Return the denominator of each named term, a number or `SUM`, for `size` samples."""
    counted = count(targets)
    by_term = counted if isinstance(counted, Mapping) else dict.fromkeys(names, counted)
    if TOTAL in names and by_term and TOTAL not in by_term:
        raise UserError(
            "The loss comes as one total, so its terms cannot have counts of their own. Return "
            "the terms alone: they are summed for you."
        )
    return [size if by_term.get(name) is None else by_term[name] for name in names]


@dataclass
class _ClassCount:
    """The denominator of torch's class losses. `first` labels of each row are left out."""

    weight: Tensor | None = None
    ignore_index: int = IGNORED
    first: int = 0

    def __call__(self, targets: Tensor) -> Tensor | int:
        # For class probabilities, torch does not divide by the class weights.
        if targets.is_floating_point():
            return targets[:, 0].numel()
        labels = targets[..., self.first :]
        kept = labels != self.ignore_index
        if self.weight is None:
            return kept.sum()
        return (self.weight.to(labels.device)[labels * kept] * kept).sum()


class LossCall(NamedTuple):
    """A call of torch's cross-entropy, NLL or CTC loss. CTC has no `counter`."""

    targets: Tensor
    reduction: int
    counter: _ClassCount | None


@contextmanager
def recording_loss_calls(marked: bool = False) -> Iterator[list[LossCall]]:
    """List the block's calls of those losses. If `marked`, each gives a huge value instead."""
    calls: list[LossCall] = []

    def by_class(
        logits: Tensor,
        targets: Tensor,
        weight: Tensor | None = None,
        reduction: int = MEAN,
        ignore_index: int = IGNORED,
        *_: object,
    ) -> Tensor | None:
        if type(targets) is Tensor:  # The compiler traces with tensors that have no values.
            calls.append(LossCall(targets, reduction, _ClassCount(weight, ignore_index)))
        return mark(logits, () if reduction else logits.shape[:1] + logits.shape[2:])

    def ctc(log_probabilities: Tensor, targets: Tensor, *others: Any) -> Tensor | None:
        reduction = others[3] if len(others) > 3 else MEAN
        calls.append(LossCall(targets, reduction, None))
        return mark(log_probabilities, () if reduction else log_probabilities.shape[1:2])

    def mark(like: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        return torch.full(shape, _MARK, device=like.device) if marked else None

    handlers: torch_compat.Handlers = {
        "cross_entropy_loss": by_class,
        "nll_loss_nd": by_class,
        "ctc_loss.Tensor": ctc,
        "ctc_loss.IntList": ctc,
    }
    with torch_compat.intercepting(handlers, often=True):
        yield calls


def count_of_own_loss(compute: Callable[[], Mapping[str, Tensor]], labels: object) -> Count:
    """Find out what the terms of a model's own loss are means over, by watching `compute` run.

    A term that comes from one of torch's losses has that loss's denominator, and the other terms
    are means over samples. If the model calls none of them, the labels that are not -100 are
    counted, as is usual in transformers.
    """
    with recording_loss_calls(marked=True) as calls:
        values = {name: float(term) for name, term in compute().items()}
    count = None
    if isinstance(labels, Tensor) and labels.dtype == torch.long:
        if not calls:
            return _ClassCount()
        count = _count_in_terms_of(labels, calls[0])

    def counts(targets: object) -> dict[str, Any]:
        counted = count(targets) if count else None
        return {
            name: SUM if value == _MARK and calls[0].reduction == SUMMED else counted
            for name, value in values.items()
            if calls and abs(value) > _MARK**0.5
        }

    return counts


def _count_in_terms_of(labels: Tensor, call: LossCall) -> Count | None:
    """Return the function of a model's labels that gives the denominator of `call`, if any does."""
    targets, _, counter = call
    if counter is None or torch.equal(targets.flatten(), labels.flatten()):
        return counter
    # A causal language model shifts its labels, and so never predicts the first one of a row.
    shifted = [replace(counter, first=1)] if labels.ndim > 1 else []
    return next((count for count in [*shifted, counter] if count(labels) == counter(targets)), None)
