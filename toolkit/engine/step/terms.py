"""Splitting a loss into named terms, and weighting each chunk's loss within the whole batch."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.data import Chunk
from toolkit.engine.runtime import Runtime
from toolkit.tasks import Phase
from toolkit.tasks.losses import not_one_value, total_key
from toolkit.utils import UserError, comm
from toolkit.utils.errors import CAVEAT

logger = logging.getLogger(__name__)

_OTHER_TERMS = ""  # The key of the count that serves all terms without a count of their own.


class Term(NamedTuple):
    """A value to log, with its weight in the mean over the step's chunks and ranks."""

    name: str
    value: Any
    weight: Any


class ChunkWeights:
    """Weights the loss of each chunk, so that the gradients add up to those of the whole batch.

    `name` is the name under which the phase's loss is logged.
    """

    def __init__(self, phase: Phase, runtime: Runtime, name: str) -> None:
        self.phase, self.runtime, self.name = phase, runtime, name
        self._counts: list[dict[str, Any]] = []
        self._shares: dict[str, Tensor] = {}
        self._total_was_checked = False
        if not phase.splittable and runtime.plan.accumulation_steps > 1:
            raise UserError(
                f"The loss of the phase {phase.name} needs its whole batch at once, so "
                "SOLVER.ACCUMULATION_STEPS must be 1. To save memory, use more processes or "
                "MODEL.CHECKPOINT_ACTIVATIONS."
            )

    def weigh(self, result: Any, chunks: list[Chunk], index: int) -> tuple[Tensor, list[Term]]:
        """Return the value to call `backward` on for chunk `index`, and the terms to log for it."""
        world = self.runtime.plan.world_size
        is_whole = world == 1 and len(chunks) == 1
        if is_whole and _is_scalar(result):
            return result, [Term(self.name, result, 1)]
        terms, trained = self._split(result)
        first, *rest = (terms[key] for key in trained)
        total = sum(rest, first)
        logged = {f"{self.name}/{key}": term for key, term in terms.items() if key}
        if is_whole:
            return total, [Term(*entry, 1) for entry in (*logged.items(), (self.name, total))]
        # Gradient sync and the log both take a mean, so multiply here to get a sum.
        if self.phase.reduction == "sum":
            entries = (*logged.items(), (self.name, total))
            return total * world, [Term(n, v * world * len(chunks), 1) for n, v in entries]
        # Count after the first loss has run, because a count may depend on what the loss did.
        if index == 0:
            self._count(chunks, terms)
        counts = self._counts[index]
        owners = {key: key if key in counts else _OTHER_TERMS for key in terms}
        weights = {key: self._shares[owner] * counts[owner] for key, owner in owners.items()}
        named = [Term(f"{self.name}/{k}", v, counts[owners[k]]) for k, v in terms.items() if k]
        if len({owners[key] for key in trained}) == 1:
            whole = Term(self.name, total, counts[owners[trained[0]]])
            return total * weights[trained[0]], [*named, whole]
        first, *rest = (terms[key] * weights[key] for key in trained)
        part = sum(rest, first)
        return part, [*named, Term(self.name, part * len(chunks), 1)]

    def _count(self, chunks: list[Chunk], terms: Mapping[str, Tensor]) -> None:
        count, self._counts = self.phase.count, []
        for chunk in chunks:
            found = count(chunk.batch) if count else None
            found = chunk.count if found is None else found
            own = found if isinstance(found, Mapping) else {_OTHER_TERMS: found}
            self._counts.append({_OTHER_TERMS: chunk.count, **own})
        keys = list(self._counts[0])
        if "" in terms and len(keys) > 1:
            raise UserError(
                f"{self.name} comes as one total, so its terms cannot have counts of their own. "
                "Return the terms alone: they are summed for you."
            )
        totals = [torch.as_tensor(sum(each[key] for each in self._counts)).float() for key in keys]
        if count is not None:  # `count` may return a tensor on one rank and a number on another.
            totals = [total.to(self.runtime.device, non_blocking=True) for total in totals]
        # Gradient sync divides by the number of ranks.
        shares = self.runtime.plan.world_size / comm.all_reduce_sum(torch.stack(totals)).clamp(
            1e-12
        )
        self._shares = dict(zip(keys, shares, strict=True))

    def _split(self, result: Any) -> tuple[dict[str, Tensor], list[str]]:
        """Return the terms by name, and the names of the trained ones. A total is named `""`."""
        terms = dict(result) if isinstance(result, Mapping) else {"": result}
        trained = list(terms)
        if (
            isinstance(result, Mapping)
            and self.runtime.cfg.RULES > 1
            and (key := total_key(result))
        ):
            total = terms.pop(key)
            terms = {name: term for name, term in terms.items() if _is_scalar(term)} | {"": total}
            trained = [""]
            self._check_total(key, terms)
        for key, term in terms.items():
            if not _is_scalar(term):
                raise not_one_value(f"{self.name}/{key}" if key else self.name, term)
        return terms, trained

    def _check_total(self, key: str, terms: Mapping[str, Tensor]) -> None:
        """Warn once about terms that have a gradient but are not part of the total.

        The author of `{"loss": a, "extra": b}` may expect `a + b` to be trained, but only `a` is.
        """
        if self._total_was_checked or not _is_scalar(terms[""]):
            return
        self._total_was_checked = True
        others = {name: term for name, term in terms.items() if name and term.requires_grad}
        left_out = [name for name, term in others.items() if not _feeds(term, terms[""])]
        if left_out:
            logger.warning(
                "The loss has an entry %r, which is taken as its total. %s is no part of it, so is "
                "only logged. To train on the sum of all entries, rename %r.",
                key,
                ", ".join(left_out),
                key,
                extra=CAVEAT,
            )


def _is_scalar(term: Any) -> bool:
    return isinstance(term, Tensor) and term.numel() == 1


def _feeds(term: Tensor, total: Tensor) -> bool:
    """Return whether the autograd graph shows that `total` was computed from `term`."""
    seen, waiting = set(), [total.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return term.grad_fn in seen
