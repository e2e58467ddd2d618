"""The loss of a whole dataset, which does not depend on the size of the evaluation batches."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.evaluation import Evaluator
from toolkit.modeling.trials import shapes_made_by
from toolkit.utils import comm, events, seeding
from toolkit.utils.tree import map_tensors, tensors_in, to_device

from .criterion import Criterion, Loss, TargetsIn, Terms, in_scope, total_of
from .denominators import MEAN, SUM, Count, denominators, recording_loss_calls
from .rows import Part

# A loss of unknown form is computed on as many samples at once as these limits allow.
_MAX_VALUES = 1 << 26
_MAX_PAIRED_SAMPLES = 1 << 13

Key = tuple[int, int]  # The number of a call within the loss, and of a term within its result.


class MeanLoss(Evaluator):
    """Reports `loss` and `num_samples`, unless another evaluator does.

    A task's loss may combine the results of a `Criterion`, which have their own denominators, with
    means over samples. While the batches are processed, each such result is recorded and replaced
    by 0, so that the rest can be averaged. At the end the loss is computed once more, with the
    results for the whole dataset in their places, to find what they add.

    Args:
        loss: a function of a batch and its outputs that returns the loss, or None if there is none.
        size: a function that returns the number of samples in a batch.
    """

    fills_gaps = True

    def __init__(self, loss: Callable[[Any, Any], Loss | None], size: Callable[[Any], int]) -> None:
        self.loss, self.size = loss, size

    def reset(self) -> None:
        self._sums: dict[Key | None, Tensor] = collections.defaultdict(_zeros)
        self._held: dict[int, tuple[Criterion, list[Part], float]] = {}
        self._results: dict[Key, float] | None = None
        self._last: tuple[Any, Any] | None = None
        self._samples = 0

    def process(self, inputs: Any, outputs: Any) -> None:
        self._size = self.size(inputs)
        self._samples += self._size
        with recording_loss_calls() as calls:
            rest = self._total(inputs, outputs)
        if rest is None:
            return
        self._last, count = (inputs, outputs), float(self._size)
        # A loss that declares nothing, but takes the cross-entropy of one set of labels, has the
        # denominator of that.
        has_labels = len({id(call.targets) for call in calls}) == 1
        if self._call < 0 and has_labels and calls[0].counter and calls[0].reduction == MEAN:
            count = float(calls[0].counter(calls[0].targets))
        self._add(None, rest, count)

    def evaluate(self) -> dict[str, float]:
        # Rank 0 has the dataset's first samples, and so knows the criterion of each call.
        held = comm.all_gather({call: parts for call, (_, parts, _) in self._held.items()})
        if comm.is_main_process():
            for call in self._held:
                self._score(call, [part for own in held for part in own.get(call, ())])
        sums: dict[Key | None, Tensor] = collections.defaultdict(_zeros)
        for own in comm.all_gather(dict(self._sums)):
            for key, pair in own.items():
                sums[key] += pair
        means = {
            key: float(total / count) if count else 0.0 for key, (total, count) in sums.items()
        }
        samples: dict[str, float] = {"num_samples": sum(comm.all_gather(self._samples))}
        if None not in means:
            return samples
        results = {key: mean for key, mean in means.items() if key is not None}
        added = None
        if self._last and results:
            with comm.alone():
                added = self._total_with(results) - self._total_with({})
        added = next((each for each in comm.all_gather(added) if each is not None), 0.0)
        return {"loss": means[None] + added} | samples

    def _total(self, inputs: Any, outputs: Any) -> float | None:
        self._call = -1
        with in_scope(self), events.muted():
            loss = self.loss(inputs, outputs)
        return None if loss is None else float(total_of(loss))

    def _total_with(self, results: dict[Key, float]) -> float:
        assert self._last
        self._results = results
        with seeding.isolated_rng():
            return self._total(*self._last) or 0.0

    def _add(self, key: Key | None, mean: float, count: float) -> None:
        if count:
            self._sums[key] += torch.tensor([mean * count, count], dtype=torch.float64)

    def _stand_ins(self, loss: Any) -> Any:
        """Replace each of a call's terms by its result for the dataset, or by 0 until then."""
        results, numbers = self._results or {}, itertools.count()

        def stand_in(term: Tensor) -> Tensor:
            dtype = torch.promote_types(term.dtype, torch.float32)
            return torch.full_like(term, results.get((self._call, next(numbers)), 0), dtype=dtype)

        return map_tensors(stand_in, loss)

    def means(self, terms: Terms, count: Count, targets: Any, targets_in: TargetsIn) -> Terms:
        self._call += 1
        if self._results is None:
            counts = denominators(count, targets, list(terms), self._size)
            for number, (term, own) in enumerate(zip(terms.values(), counts, strict=True)):
                # A sum is reported for one sample, since a dataset has no natural batch.
                mean, own = (term / self._size, self._size) if own is SUM else (term, own)
                self._add((self._call, number), float(mean), float(own))
        replaced: Terms = self._stand_ins(terms)
        return replaced

    def whole(self, criterion: Criterion, arguments: tuple[Any, ...]) -> Loss:
        self._call += 1
        part = Part(map_tensors(lambda each: each.to("cpu", copy=True), arguments), self._size)
        self._device = next((each.device for each in tensors_in(arguments)), torch.device("cpu"))
        if self._results is None:
            if self._call not in self._held:
                self._held[self._call] = criterion, [], self._most_samples(criterion, part)
            _, parts, most = self._held[self._call]
            parts.append(part)
            if sum(each.size for each in parts) >= most:
                self._score(self._call, parts)
                parts.clear()
        with comm.alone():
            replaced: Loss = self._stand_ins(criterion.compute(*arguments))
        return replaced

    def _most_samples(self, criterion: Criterion, part: Part) -> float:
        """Return how many samples the loss may get at once. Comparing all pairs takes more room."""
        copy = map_tensors(lambda each: each.to(self._device, copy=True), part.data)
        with comm.alone():
            shapes = shapes_made_by(functools.partial(criterion.compute, *copy))
        given = [each.shape for each in tensors_in(part.data)]
        squares = [shape for shape in shapes if len(shape) == 2 and shape[0] == shape[1] > 1]
        is_pairwise = any(shape not in given for shape in squares)
        values = sum(each.numel() for each in tensors_in(part.data)) / part.size
        return min(_MAX_VALUES / max(values, 1), _MAX_PAIRED_SAMPLES if is_pairwise else math.inf)

    def _score(self, call: int, parts: list[Part]) -> None:
        """Add the loss of these parts together or, if they cannot be joined, of each alone."""
        criterion, parts = self._held[call][0], to_device(parts, self._device)
        with comm.alone():
            if len(parts) > 1:
                with contextlib.suppress(ValueError):
                    parts = [Part(criterion.joined(parts), sum(part.size for part in parts))]
            for part in parts:
                for number, term in enumerate(tensors_in(criterion.compute(*part.data))):
                    self._add((call, number), float(term.double().mean()), part.size)


def _zeros() -> Tensor:
    """Return an empty pair of a weighted sum and its weight."""
    return torch.zeros(2, dtype=torch.float64)
