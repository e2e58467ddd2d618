"""Turning a chunk's loss into its part of the whole batch's loss, and into terms to log."""

import logging
from typing import Any, NamedTuple

from torch import Tensor

from toolkit.tasks import Phase
from toolkit.tasks.criterion import Terms, graph_of, is_scalar, terms_of, total_key, total_of
from toolkit.tasks.denominators import SUM, TOTAL
from toolkit.utils import CAVEAT

from .split import Split

logger = logging.getLogger(__name__)


class Term(NamedTuple):
    """A value to log, with its weight in the mean over the step's chunks and ranks."""

    name: str
    value: Any
    weight: int


def weigh(phase: Phase, name: str, result: Any, split: Split | None) -> tuple[Tensor, list[Term]]:
    """Return the value to call `backward` on, and the terms to log under `name`."""
    if split is None and is_scalar(result):
        return result, [Term(name, result, 1)]
    terms, size = terms_of(result), 1
    if split:
        size = split.chunk.count
        if declares_form(phase):
            count = phase.count if phase.reduction == "mean" and phase.count else lambda _: SUM
            terms = split.means(terms, count, split.chunk.batch, lambda batch: batch)
        split.end()
    total = total_of(terms)
    logged = [Term(f"{name}/{key}", term, size) for key, term in terms.items() if key != TOTAL]
    return total * split.weight if split else total, [*logged, Term(name, total, size)]


def declares_form(phase: Phase) -> bool:
    """Return whether the phase says what its loss is, which then holds for any criterion in it."""
    return phase.count is not None or phase.reduction == "sum"


def warn_of_untrained_terms(result: Any) -> None:
    """Warn about terms that have a gradient but are not part of the loss's own total.

    The author of `{"loss": a, "extra": b}` may expect `a + b` to be trained, but only `a` is.
    """
    terms: Terms = terms_of(result)
    if TOTAL not in terms or len(terms) == 1:
        return
    reached = graph_of(terms[TOTAL])
    left_out = [
        name for name, term in terms.items() if term.grad_fn and term.grad_fn not in reached
    ]
    if left_out:
        key = total_key(result)
        logger.warning(
            "The loss has an entry %r, which is taken as its total. %s is no part of it, so is "
            "only logged. To train on the sum of all entries, rename %r.",
            key,
            ", ".join(left_out),
            key,
            extra=CAVEAT,
        )
