"""The loss of a whole dataset, which does not depend on the size of the evaluation batches."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.evaluation import Evaluator
from toolkit.modeling.modes import shapes_made_by
from toolkit.utils import Metrics, comm, events, map_tensors, seeding, tensors_in, to_device
from toolkit.utils.device import CPU

from .criterion import Criterion, Loss, TargetsIn, Terms, in_scope, total_of
from .denominators import MEAN, SUM, Count, denominators, recording_loss_calls
from .rows import Part

# A loss of unknown form is computed on as many samples at once as these limits allow.
_MAX_VALUES = 1 << 26
_MAX_PAIRED_SAMPLES = 1 << 13

Key = tuple[int, int]  # The number of a call within the loss, and of a term within its result.
_REST = (-1, 0)  # The key of what the loss has beside its criteria.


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
        self.loss = loss
        self.size = size

    def reset(self) -> None:
        self._sums: dict[Key, np.ndarray] = {}  # Each is a weighted sum and its weight.
        self._held: dict[int, _Held] = {}
        self._results: dict[Key, float] = {}
        self._last: tuple[Any, Any] | None = None
        self._samples = 0
        self._is_recording = True

    def process(self, inputs: Any, outputs: Any) -> None:
        self._size = self.size(inputs)
        self._samples += self._size
        with recording_loss_calls() as calls:
            rest = self._total(inputs, outputs)
        if rest is None:
            return
        self._last = inputs, outputs
        count: Tensor | int = self._size
        # A loss that declares nothing, but takes the cross-entropy of one set of labels, has the
        # denominator of that.
        if self._call < 0 and len({id(call.targets) for call in calls}) == 1:
            targets, reduction, counter = calls[0]
            if counter and reduction == MEAN:
                count = counter(targets)
        self._add(_REST, rest, count)

    def evaluate(self) -> Metrics:
        # Rank 0 has the dataset's first samples, and so knows the criterion of each call.
        ranks = comm.all_gather({call: held.parts for call, held in self._held.items()})
        if comm.is_main_process():
            for call in self._held:
                self._score(call, [part for own in ranks for part in own.get(call, ())])
        sums = comm.all_gather(self._sums)
        means = {}
        for key in set[Key]().union(*sums):
            total, weight = np.sum([own[key] for own in sums if key in own], 0)
            means[key] = float(total / weight)
        metrics: Metrics = {"num_samples": sum(comm.all_gather(self._samples))}
        if _REST not in means:
            return metrics
        rest = means.pop(_REST)
        added = []
        self._is_recording = False
        if self._last and means:
            added.append(self._total_with(means) - self._total_with({}))
        return {"loss": rest + next(iter(comm.all_gather_items(added)), 0.0)} | metrics

    def _total(self, inputs: object, outputs: object) -> float | None:
        self._call = -1
        with in_scope(self), events.muted():
            loss = self.loss(inputs, outputs)
        return None if loss is None else float(total_of(loss))

    def _total_with(self, results: dict[Key, float]) -> float:
        assert self._last
        self._results = results
        with seeding.isolated_rng(), comm.alone():
            return self._total(*self._last) or 0.0

    def _add(self, key: Key, mean: Any, count: Any) -> None:
        if count:
            self._sums[key] = self._sums.get(key, 0) + np.array([float(mean), 1]) * float(count)

    def _stand_ins(self, loss: Loss) -> Any:
        """Replace each of a call's terms by its result for the dataset, or by 0 until then."""
        numbers = itertools.count()

        def stand_in(term: Tensor) -> Tensor:
            result = self._results.get((self._call, next(numbers)), 0)
            return torch.full_like(term, result, dtype=torch.promote_types(term.dtype, torch.float))

        return map_tensors(stand_in, loss)

    def means(self, terms: Terms, count: Count, targets: Any, targets_in: TargetsIn) -> Terms:
        self._call += 1
        if self._is_recording:
            counts = denominators(count, targets, list(terms), self._size)
            for number, (term, own) in enumerate(zip(terms.values(), counts, strict=True)):
                # A sum is reported for one sample, since a dataset has no natural batch.
                mean, own = (term / self._size, self._size) if own is SUM else (term, own)
                self._add((self._call, number), mean, own)
        return self._stand_ins(terms)

    def whole(self, criterion: Criterion, arguments: tuple[Any, ...]) -> Loss:
        self._call += 1
        if self._is_recording:
            if self._call not in self._held:
                self._held[self._call] = _Held(criterion, arguments, self._size)
            held = self._held[self._call]
            copy = map_tensors(lambda each: each.to(CPU, copy=True), arguments)
            held.parts.append(Part(copy, self._size))
            if sum(part.size for part in held.parts) >= held.most_samples:
                self._score(self._call, held.parts)
                held.parts.clear()
        with comm.alone():
            return self._stand_ins(criterion.compute(*arguments))

    def _score(self, call: int, parts: list[Part]) -> None:
        """Add the loss of these parts together or, if they cannot be joined, of each alone."""
        criterion = self._held[call].criterion
        parts = to_device(parts, self._held[call].device)
        with comm.alone():
            if len(parts) > 1:
                with suppress(ValueError):
                    parts = [Part(criterion.joined(parts), sum(part.size for part in parts))]
            for arguments, size in parts:
                for number, term in enumerate(tensors_in(criterion.compute(*arguments))):
                    self._add((call, number), term.double().mean(), size)


class _Held:
    """The arguments that wait for a loss of unknown form, and how many samples it may get."""

    def __init__(self, criterion: Criterion, arguments: tuple[object, ...], size: int) -> None:
        tensors = tensors_in(arguments)
        self.criterion = criterion
        self.device = tensors[0].device if tensors else CPU
        self.parts: list[Part] = []
        with comm.alone():
            made = shapes_made_by(lambda: criterion.compute(*map_tensors(torch.clone, arguments)))
        # Comparing all pairs of samples takes more room.
        new = set(made) - {each.shape for each in tensors}
        is_pairwise = any(len(shape) == 2 and shape[0] == shape[1] > 1 for shape in new)
        self.most_samples = _MAX_VALUES / max(sum(map(torch.numel, tensors)) / size, 1)
        if is_pairwise:
            self.most_samples = min(self.most_samples, _MAX_PAIRED_SAMPLES)
