"""A step's batch that is split over chunks or ranks, and how its losses add up to the whole."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from toolkit.data import BatchPlan, Chunk
from toolkit.evaluation.batches import targets_of
from toolkit.modeling.modes import scratch_buffers
from toolkit.tasks import Criterion, Phase, SupervisedTask, Task
from toolkit.tasks.calling import has_targets
from toolkit.tasks.criterion import Loss, TargetsIn, Terms, in_scope
from toolkit.tasks.denominators import SUM, Count, denominators
from toolkit.tasks.rows import Part
from toolkit.utils import UserError, comm, events, map_tensors, seeding, tensors_in, torch_compat

EnterChunk = Callable[[int], None]
"""Tells the task and the hooks the index of the chunk that is about to run."""

_DECLARE = "If it is a mean, give it a method `count(targets)` that returns its denominator."
_UNEQUAL_CALLS = (
    "The task calls its criterion more often for some chunks of a batch than for others, so they "
    "cannot be weighted. Call it for every chunk, and mark unwanted labels with -100."
)


@dataclass
class Split:
    """The `Scope` of one phase's pass over this rank's chunks.

    Every chunk's loss is weighted by its share of the samples. What a `Criterion` returns here is
    made to suit that weight. All that needs the other chunks or ranks is done during the first
    chunk, and is kept by the number of the call.

    Args:
        defers: whether a loss that is a single mean may be weighted without asking the other ranks.
            The caller must then divide the gradients by the ranks' mean `weight`.

    Attributes:
        denominator: that of such a loss on this rank, and None for any other loss.
    """

    task: Task
    plan: BatchPlan
    phase: Phase
    chunks: list[Chunk]
    enter_chunk: EnterChunk
    defers: bool
    denominator: float | None = None

    def __post_init__(self) -> None:
        # If the phase says what its loss is, that holds for any criterion in it.
        self.count = (lambda batch: SUM) if self.phase.reduction == "sum" else self.phase.count
        self.sizes = [chunk.count for chunk in self.chunks]
        self.kept: list[Any] = []
        self.leaves: list[Tensor] = []  # These must get their gradients in the first chunk.
        self._seeds: list[int] = []

    def scope(self, index: int) -> AbstractContextManager[None]:
        """Return the context for the forward pass of the chunk of this index."""
        self._index = index
        self._calls = 0
        if self._seeds:  # The chunk must draw the numbers that it drew in the preview.
            seeding.seed_all(self._seeds[index])
        return in_scope(None if self.count else self)

    def finish(self, terms: Terms) -> Terms:
        """Return the terms of the current chunk's loss as means over its samples."""
        if self.count:
            terms = self.means(terms, self.count, self.chunks[0].batch, lambda batch: batch)
        if self._calls != len(self.kept):
            raise UserError(_UNEQUAL_CALLS)
        if self.defers and not self.kept and self.denominator is None:
            self.denominator = self.sizes[0]
        return terms

    @cached_property
    def samples(self) -> Tensor:
        """The number of samples in the whole batch."""
        return comm.all_reduce_sum(torch.tensor(float(sum(self.sizes))))

    @property
    def weight(self) -> Tensor | float:
        """The weight of the current chunk's loss. Gradient sync divides by the number of ranks."""
        if self.denominator is not None:
            return self.plan.world_size * self.denominator / self.plan.batch_size
        return comm.get_world_size() / self.samples * self.sizes[self._index]

    def _keep(self, compute: Callable[[], object]) -> Any:
        """Return what `compute` gave for this call in the first chunk."""
        if self._index == 0:
            self.kept.append(compute())
        elif self._calls == len(self.kept):
            raise UserError(_UNEQUAL_CALLS)
        self._calls += 1
        return self.kept[self._calls - 1]

    def means(self, terms: Terms, count: Count, targets: object, targets_in: TargetsIn) -> Terms:
        # A step or a model that calls a criterion itself may go on to add to the terms.
        is_final = isinstance(self.task, SupervisedTask) and targets_in and not self.kept
        if self.defers and is_final and len(terms) == 1:
            [(name, term)] = terms.items()
            [denominator] = denominators(count, targets, [name], self.sizes[0])
            if denominator is not SUM:
                self.denominator = float(denominator)
                return terms if denominator else {name: term.where(torch.tensor(False), 0)}
        factors = self._keep(lambda: self._factors(list(terms), count, targets, targets_in))
        own = {name: column[self._index] for name, column in factors.items()}
        # A mean over nothing may be NaN, and has no weight.
        return {name: torch.where(own[name] > 0, terms[name] * own[name], 0.0) for name in terms}

    def _factors(
        self, names: list[str], count: Count, targets: object, targets_in: TargetsIn
    ) -> Terms:
        """Return each chunk's share of each term's denominator, over its share of the samples."""
        batch = self.chunks[0].batch
        is_nested = isinstance(batch, list | tuple | Mapping)
        if not targets_in and is_nested and has_targets(batch) and targets is targets_of(batch):
            targets_in = targets_of
        later = [targets_in(c.batch) for c in self.chunks[1:]] if targets_in else self._preview()
        pairs = zip([targets, *later], self.sizes, strict=True)
        rows = [[size, *denominators(count, each, names, size)] for each, size in pairs]
        table = torch.stack([self._number(each) for row in rows for each in row])
        table = table.view(len(rows), -1)
        totals = comm.all_reduce_sum(table.sum(0)).clamp(1e-12)
        self.samples = totals[0]
        share = self.samples / table[:, 0]
        return {
            name: share if rows[0][column] is SUM else share / totals[column] * table[:, column]
            for column, name in enumerate(names, 1)
        }

    def _number(self, number: Any) -> Tensor:
        if isinstance(number, Tensor) and not number.is_cpu:
            return number.detach().float().reshape(())
        # A CUDA graph can fill in a number from the host, but cannot copy it.
        value = 1 if number is SUM else float(number)
        return torch.full((), value, device=self.plan.device, dtype=torch.float32)

    def whole(self, criterion: Criterion, arguments: tuple[object, ...]) -> Loss:
        """Compute the loss once, and hand each later chunk the gradient of its own outputs.

        This is the gradient cache of Gao et al. (2021). The first chunk's backward pass goes
        through the loss, and leaves those gradients in the outputs that the preview gave.
        """
        loss, previewed = self._keep(lambda: self._whole(criterion, arguments))
        if self._index == 0:
            self.kept[-1] = map_tensors(Tensor.detach, loss), previewed
            return _scaling_gradients(loss, 1 / self.weight)
        # This has a gradient even if only the loss's own parameters are trained.
        zero = torch.zeros((), device=self.plan.device, requires_grad=True)
        earlier = tensors_in(previewed[self._index - 1])
        for tensor, leaf in zip(tensors_in(arguments), earlier, strict=True):
            if leaf.grad is not None:
                zero = zero + _zero_with_gradient(tensor, leaf.grad)
        return map_tensors(lambda term: term + zero, loss)

    def _whole(self, criterion: Criterion, arguments: tuple[object, ...]) -> tuple[Loss, list[Any]]:
        previewed = self._preview()
        for later in previewed:
            for first, argument in zip(arguments, later, strict=True):
                if any(tensor.requires_grad for tensor in tensors_in(first)):
                    floats = filter(torch.is_floating_point, tensors_in(argument))
                    self.leaves += map(Tensor.requires_grad_, floats)
        # Every rank computes the same loss, but has the gradient of its own rows only. Gradient
        # sync takes the mean of those, where their sum is needed.
        own = list(map(Part, [arguments, *previewed], self.sizes))
        ranks = comm.all_gather_tensors(own, self.plan.device)
        ranks[comm.get_rank()] = _scaling_gradients(own, len(ranks))
        collectives = torch_compat.collectives_so_far()
        with comm.alone():
            try:
                joined = criterion.joined([part for parts in ranks for part in parts])
            except ValueError as error:
                raise UserError(
                    "The loss needs the outputs and targets of the whole batch, but those of its "
                    f"chunks and processes cannot be joined: {error}. {_DECLARE}"
                ) from error
            loss = criterion.compute(*joined)
        if torch_compat.collectives_so_far() != collectives:
            raise UserError(
                "The loss calls torch.distributed, but it is given the outputs of all processes "
                f"already. Remove that call. {_DECLARE}"
            )
        return loss, previewed

    def _preview(self) -> list[Any]:
        """Run the later chunks as far as the current call, and return what they pass to it."""
        indices = range(len(self.chunks))
        if len(indices) == 1:
            return []
        if not self._seeds:
            seed = int(torch.randint(1 << 31, ()))
            self._seeds = [seeding.derive_seed(seed, index) for index in indices]
        with seeding.isolated_rng(), events.muted(), scratch_buffers(self.task):
            found = list(map(self._preview_chunk, indices[1:]))
        self.enter_chunk(0)
        torch.clear_autocast_cache()  # It may hold weights that were cast without a gradient.
        return found

    def _preview_chunk(self, index: int, with_gradients: bool = False) -> Any:
        seeding.seed_all(self._seeds[index])
        self.enter_chunk(index)
        try:
            with in_scope(_Preview(self.kept)), torch.set_grad_enabled(with_gradients):
                self.phase.loss(map_tensors(torch.clone, self.chunks[index].batch))
        except _Reached as reached:
            return map_tensors(Tensor.detach, reached.args[0])
        except RuntimeError as error:
            # A model may take derivatives in its forward pass.
            if with_gradients or "does not require grad" not in str(error):
                raise
            return self._preview_chunk(index, with_gradients=True)
        raise UserError(_UNEQUAL_CALLS)


class _Reached(Exception):
    """Ends a preview. Its argument is what the wanted call was given."""


class _Preview:
    """The `Scope` of a chunk's preview, which lets the calls that are in `kept` pass."""

    def __init__(self, kept: list[Any]) -> None:
        self.earlier = iter(kept)

    def means(self, terms: Terms, count: Count, targets: object, targets_in: TargetsIn) -> Terms:
        if next(self.earlier, None) is None:
            raise _Reached(targets)
        return terms

    def whole(self, criterion: Criterion, arguments: tuple[object, ...]) -> Loss:
        kept = next(self.earlier, None)
        if kept is None:
            raise _Reached(arguments)
        return map_tensors(torch.clone, kept[0])


def _with_gradient(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Return a copy of `tensor`, whose gradient goes through `change` on its way back."""
    copy = tensor.clone()
    if copy.requires_grad:
        copy.register_hook(change)
    return copy


def _scaling_gradients(tree: object, factor: Tensor | float) -> Any:
    return map_tensors(lambda tensor: _with_gradient(tensor, lambda old: old * factor), tree)


def _zero_with_gradient(tensor: Tensor, gradient: Tensor) -> Tensor:
    """Return a zero whose backward pass gives `tensor` this gradient."""
    return _with_gradient(tensor, lambda _: gradient).flatten()[:0].sum()
