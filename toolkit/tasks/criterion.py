"""`Criterion`: any loss of outputs and targets, made exact however its batch is split."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from toolkit.evaluation.batches import IGNORED, predictions_of
from toolkit.modeling.modes import shapes_made_by, trial
from toolkit.utils import Batch, Settings, UserError, log_caveat, map_tensors
from toolkit.utils.registry import owner
from toolkit.utils.tree import widened

from .denominators import TOTAL, Count, count_of, kind_of, recording_loss_calls, setting_of
from .rows import Part, join_rows, padded_alike

_TOTAL_KEYS = ("loss", "total", "total_loss", "loss_total")
_MISFITS = IndexError, RuntimeError, ValueError
_TAKING_TENSORS = ("torch.", "toolkit.modeling.")  # The losses of these packages take no dict.

Loss = Tensor | Mapping[str, Tensor]
Terms = dict[str, Tensor]
TargetsIn = Callable[[Any], Any] | None


class Scope(Protocol):
    """The whole of which the current batch is a part: a split step, or an evaluation."""

    def means(self, terms: Terms, count: Count, targets: Any, targets_in: TargetsIn) -> Terms:
        """Take terms whose denominators are `count(targets)`, and return what replaces them.

        `targets_in` gives the targets of any batch of the whole. It is None if they are not known.
        """

    def whole(self, criterion: "Criterion", arguments: tuple[Any, ...]) -> Loss:
        """Return what replaces `criterion.compute(*arguments)`, a loss of unknown form."""


_scopes: list[Scope | None] = [None]


@contextmanager
def in_scope(scope: Scope | None) -> Iterator[None]:
    """Make every `Criterion` that is called in the block report to `scope`."""
    _scopes.append(scope)
    try:
        yield
    finally:
        _scopes.pop()


class Criterion(nn.Module):
    """Wraps a loss of `(outputs, targets)`, so that it does not depend on how a batch is split.

    Call it anywhere in a task's `loss`, as often as you like, but equally often for each chunk and
    on each rank. If the batch is split over chunks or ranks, the result can be treated as a mean
    over samples: scaled, and added to other such means.

    torch's usual losses, and any loss with a method `count(targets)` that returns its denominator,
    are weighted by that denominator. Any other loss is computed once, on the outputs of all chunks
    and ranks. That costs one more forward pass for each chunk after the first.

    The loss's own attributes can be read and set through the wrapper.

    Args:
        function: the loss, a module or a function. It returns one value, or a dict of terms.

    Attributes:
        function: the loss.
        kind: for one of torch's or the toolkit's losses, what its targets are: `classes`, `binary`
            (from logits), `probabilities` or `numbers`. For any other loss it is None.
    """

    def __init__(self, function: Callable[..., Loss]) -> None:
        super().__init__()
        self.kind = kind_of(function)
        self._reshapes_targets: bool | None = None
        self._has_checked_outputs = False
        self.function: Any = function

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "function" or name.startswith("_"):
                raise
            return getattr(self.function, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self) and hasattr(getattr(self, "function", None), name):
            setattr(self.function, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, outputs: Any, targets: Any, *extra: Any, **options: Any) -> Loss:
        """Return the loss. Further arguments are passed on to it."""
        return self._apply_to(None, outputs, targets, options, *extra)

    def of_batch(self, outputs: Any, batch: Batch, targets_in: Callable[[Any], Any]) -> Loss:
        """Return the loss for `targets_in(batch)`, which gives the other chunks' targets too."""
        return self._apply_to(targets_in, outputs, targets_in(batch), {})

    def _apply_to(self, targets_in: TargetsIn, outputs: Any, targets: Any, *others: Any) -> Loss:
        if not isinstance(outputs, Tensor) and owner(self.function).startswith(_TAKING_TENSORS):
            outputs = self._predictions_in(outputs)
        arguments = (outputs, targets, *others)
        scope = _scopes[-1]
        if scope is None:
            return self.compute(*arguments)
        # Further arguments, such as `weight`, can change the denominator of one of torch's losses.
        count = None if self.kind and (len(others) > 1 or others[0]) else count_of(self.function)
        if count is None:
            return scope.whole(self, arguments)
        return as_means(self.compute(*arguments), count, targets, targets_in)

    def _predictions_in(self, outputs: object) -> Any:
        predictions = predictions_of(outputs)
        is_training = isinstance(predictions, Tensor) and predictions.requires_grad
        if is_training and isinstance(outputs, list | tuple) and not self._has_checked_outputs:
            self._has_checked_outputs = True
            trained = [each for each in outputs if getattr(each, "requires_grad", False)]
            if any(_may_be_meant(each, predictions) for each in trained if each is not predictions):
                log_caveat(
                    "The model returns %d tensors, and the loss and the metrics use only one, of "
                    "shape %s. If that is wrong, return a dict with `logits`, or write your own "
                    "loss.",
                    len(trained),
                    tuple(predictions.shape),
                )
        return predictions

    def compute(self, outputs: Any, targets: Any, options: Settings, *extra: Any) -> Loss:
        """Return the loss of these samples alone, without the pitfalls of torch's losses."""

        def call(outputs: object, targets: object) -> Any:
            return self.function(outputs, targets, *extra, **options)

        if not (isinstance(outputs, Tensor) and isinstance(targets, Tensor)):
            return call(outputs, targets)
        if self.kind != "classes":
            return call(outputs, self._matched(outputs, targets, call))
        try:
            loss = call(outputs, targets)
        except _MISFITS:
            self._refuse_unfit_labels(outputs, targets)
            raise
        if hasattr(self.function, "count") or extra or options:
            return loss
        if loss.is_cpu and is_scalar(loss) and not math.isnan(loss.item()):
            return loss
        # torch's mean over no labels is NaN.
        labelled = targets != setting_of(self.function, "ignore_index", IGNORED)
        return torch.where(labelled.any(), loss, 0.0)

    def _matched(self, outputs: Tensor, targets: Tensor, call: Callable[..., Loss]) -> Tensor:
        """Return the targets in the shape and type that the loss needs.

        With outputs (N, 1) and targets (N,), torch would compare every output with every target.
        """
        if outputs.shape != targets.shape and outputs.squeeze().shape == targets.squeeze().shape:
            if self._reshapes_targets is None and self.kind is None and len(outputs) > 1:
                self._reshapes_targets = self._broadcasts_by_mistake(outputs, targets, call)
            if self.kind or self._reshapes_targets:
                targets = targets.reshape(outputs.shape)
        is_narrow = not targets.is_floating_point() or targets.itemsize < outputs.itemsize
        if self.kind and is_narrow and targets.shape == outputs.shape:
            return targets.to(torch.promote_types(outputs.dtype, torch.float32))
        return targets

    def _broadcasts_by_mistake(
        self, outputs: Tensor, targets: Tensor, call: Callable[..., Loss]
    ) -> bool:
        """Return whether the loss fails or compares all pairs, but not once the shapes agree.

        A loss that squeezes its outputs does the reverse, and a ranking loss does so either way.
        """

        def goes_wrong(given: Tensor) -> bool:
            try:
                shapes = shapes_made_by(lambda: call(outputs.clone(), given.clone()))
                pairs = torch.broadcast_shapes(outputs.shape, targets.shape).numel()
            except _MISFITS:
                return True
            return pairs > outputs.numel() and any(shape.numel() == pairs for shape in shapes)

        with trial(self), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return goes_wrong(targets) and not goes_wrong(targets.reshape_as(outputs))

    def _refuse_unfit_labels(self, outputs: Tensor, labels: Tensor) -> None:
        if labels.is_floating_point() or outputs.ndim < 2:
            return
        expected = (len(outputs), *outputs.shape[2:])
        if labels.shape != expected:
            raise UserError(
                f"The outputs have shape {tuple(outputs.shape)}, with classes on the second axis, "
                f"so the loss needs labels of shape {expected}, not {tuple(labels.shape)}. "
                "Reshape one."
            ) from None
        kept = labels[labels != setting_of(self.function, "ignore_index", IGNORED)]
        outside = kept[(kept < 0) | (kept >= outputs.shape[1])]
        if len(outside):
            raise UserError(
                f"The data has the label {int(outside[0])}, but the model has {outputs.shape[1]} "
                "output(s). It needs one for each class, and labels count from 0. A single logit "
                "for two classes needs a binary cross-entropy as its loss."
            ) from None

    def joined(self, parts: Sequence[Part]) -> Any:
        """Join the arguments of `compute` for several parts of a batch.

        Parts of different lengths are padded, if that is seen not to change the loss.

        Raises:
            ValueError: if the parts cannot be joined.
        """
        with suppress(ValueError):
            return join_rows(parts)

        def value(part: Part) -> Tensor:
            with trial(self), torch.no_grad():
                # A loss may work in place, so it gets copies.
                copies = map_tensors(lambda tensor: widened(tensor).clone(), part.data)
                return total_of(self.compute(*copies))

        with recording_loss_calls() as calls:
            value(parts[0])
        ignore_index = next((call.counter.ignore_index for call in calls if call.counter), None)
        padded = padded_alike(parts, ignore_index)
        for before, after in zip(parts, padded, strict=True):
            if not torch.allclose(value(before), value(after), equal_nan=True):
                raise ValueError("their shapes differ, and padding changes the loss")
        return join_rows(padded)


def _may_be_meant(other: Tensor, predictions: Tensor) -> bool:
    """Whether a model's further output could be its prediction or a loss, or trains other weights.

    A recurrent state, or the features that led to the predictions, is none of these.
    """
    if other.ndim == 0 or other.shape == predictions.shape:
        return True
    own_nodes = graph_of(other) - graph_of(predictions)
    return any(not node.next_functions for node in own_nodes)  # Such a node stands for a weight.


def graph_of(tensor: Tensor) -> set[torch.autograd.graph.Node]:
    """Return the nodes of autograd's graph that a backward pass from `tensor` would reach."""
    reached = set()
    waiting = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return reached


def as_means(loss: Loss, count: Count, targets: object, targets_in: TargetsIn) -> Loss:
    """Return a loss whose denominator is `count(targets)` as one that is a mean over samples."""
    scope = _scopes[-1]
    if scope is None:
        return loss
    terms = scope.means(terms_of(loss), count, targets, targets_in)
    if not isinstance(loss, Mapping):
        return terms[TOTAL]
    key = total_key(loss)
    if key:
        terms[key] = terms.pop(TOTAL)
    return terms


def total_key(terms: Mapping[str, object]) -> str | None:
    """Return the key under which a dict of losses already holds their total, or None."""
    return next((key for key in _TOTAL_KEYS if terms.get(key) is not None), None)


def terms_of(loss: Loss) -> Terms:
    """Return a loss's terms by name. If one is named `TOTAL`, the others are only logged.

    Raises:
        UserError: if a term that is trained is not a tensor with one value.
    """
    terms = dict(loss) if isinstance(loss, Mapping) else {TOTAL: loss}
    key = total_key(terms)
    if key:
        total = terms.pop(key)
        terms = {name: term for name, term in terms.items() if is_scalar(term)} | {TOTAL: total}
    for name, term in terms.items():
        if not is_scalar(term):
            found = (
                f"has shape {tuple(term.shape)}" if torch.is_tensor(term) else f"is {term!r:.60}"
            )
            what = f"loss/{name}" if name else "loss"
            raise UserError(
                f"A loss must be a tensor with one value, its mean, but {what} {found}."
            )
    return terms


def total_of(loss: Loss) -> Tensor:
    """Return the value that is trained: the loss's own total, or else the sum of its terms."""
    terms = terms_of(loss)
    return terms[TOTAL] if TOTAL in terms else functools.reduce(torch.add, terms.values())


def is_scalar(term: object) -> bool:
    return isinstance(term, Tensor) and term.numel() == 1
