"""A step's batch that is split over chunks or ranks, and how its losses add up to the whole."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from toolkit.data import Chunk
from toolkit.evaluation.batches import targets_of
from toolkit.modeling.modes import scratch_buffers
from toolkit.tasks import Criterion, Task
from toolkit.tasks.calling import has_targets
from toolkit.tasks.criterion import TargetsIn, Terms, in_scope
from toolkit.tasks.denominators import SUM, Count, denominators
from toolkit.tasks.rows import Part
from toolkit.tasks.task import Loss
from toolkit.utils import UserError, comm, events, seeding, torch_compat
from toolkit.utils.tree import map_tensors, tensors_in

_DECLARE = "If it is a mean, give it a method `count(targets)` that returns its denominator."


class Split:
    """The `Scope` of one phase's pass over this rank's chunks.

    Every chunk's loss is weighted by its share of the samples. What a `Criterion` returns here is
    made to suit that weight. All that needs the other chunks or ranks is done during the first
    chunk, and is kept by the number of the call.

    Args:
        task: the task that is trained.
        chunks: this rank's chunks.
        loss_of: computes the phase's loss for the chunk of an index, with no gradient sync.
        device: the device of the losses.
    """

    def __init__(
        self, task: Task, chunks: list[Chunk], loss_of: Callable[[int], Any], device: torch.device
    ) -> None:
        self.task, self.chunks, self.loss_of, self.device = task, chunks, loss_of, device
        self.sizes = [chunk.count for chunk in chunks]
        self.kept: list[Any] = []
        self.leaves: list[Tensor] = []  # These must get their gradients in the first chunk.
        self._index = self._calls = 0
        self._seed: int | None = None

    @property
    def chunk(self) -> Chunk:
        """The current chunk."""
        return self.chunks[self._index]

    def begin(self, index: int) -> None:
        """Begin the chunk of this index."""
        self._index, self._calls = index, 0
        if self._seed is not None:  # The chunk must draw the numbers that it drew in the preview.
            seeding.seed_all(seeding.derive_seed(self._seed, index))

    def end(self) -> None:
        """End the current chunk's forward pass."""
        if self._calls != len(self.kept):
            raise _unequal_calls()

    @functools.cached_property
    def samples(self) -> Tensor:
        """The number of samples in the whole batch."""
        return comm.all_reduce_sum(torch.tensor(float(sum(self.sizes))))

    @property
    def weight(self) -> Tensor:
        """The weight of the current chunk's loss. Gradient sync divides by the number of ranks."""
        return comm.get_world_size() / self.samples * self.sizes[self._index]

    def _keep(self, compute: Callable[[], Any]) -> Any:
        """Return what `compute` gave for this call in the first chunk."""
        if self._index == 0:
            self.kept.append(compute())
        elif self._calls == len(self.kept):
            raise _unequal_calls()
        self._calls += 1
        return self.kept[self._calls - 1]

    def means(self, terms: Terms, count: Count, targets: Any, targets_in: TargetsIn) -> Terms:
        factors = self._keep(lambda: self._factors(list(terms), count, targets, targets_in))
        own = factors[self._index]
        # A mean over nothing may be NaN, and has no weight.
        return {name: torch.where(own[name] > 0, terms[name] * own[name], 0.0) for name in terms}

    def _factors(
        self, names: list[str], count: Count, targets: Any, targets_in: TargetsIn
    ) -> list[Terms]:
        """Return each chunk's share of each term's denominator, over its share of the samples."""
        batch = self.chunks[0].batch
        if not targets_in and _is_target_of(targets, batch):
            targets_in = targets_of
        later = [targets_in(c.batch) for c in self.chunks[1:]] if targets_in else self._preview()
        pairs = zip([targets, *later], self.sizes, strict=True)
        counts = [denominators(count, each, names, size) for each, size in pairs]
        is_summed = [own is SUM for own in counts[0]]
        table = torch.stack(
            [
                self._as_tensor([size, *(1 if own is SUM else own for own in row)])
                for size, row in zip(self.sizes, counts, strict=True)
            ]
        )
        self.samples, *totals = comm.all_reduce_sum(table.sum(0))
        return [
            {
                name: self.samples / size / (1 if summed else total.clamp(1e-12)) * own
                for name, summed, total, own in zip(names, is_summed, totals, row, strict=True)
            }
            for size, *row in table
        ]

    def _as_tensor(self, numbers: list[Any]) -> Tensor:
        tensors = [torch.as_tensor(number).detach().float().reshape(()) for number in numbers]
        # A CUDA graph can fill in a number from the host, but cannot copy it.
        fill = functools.partial(torch.full, (), device=self.device, dtype=torch.float32)
        return torch.stack([fill(t.item()) if t.is_cpu else t for t in tensors])

    def whole(self, criterion: Criterion, arguments: tuple[Any, ...]) -> Loss:
        """Compute the loss once, and hand each later chunk the gradient of its own outputs.

        This is the gradient cache of Gao et al. (2021). The first chunk's backward pass goes
        through the loss, and leaves those gradients in the outputs that the preview gave.
        """
        loss, previewed = self._keep(lambda: self._whole(criterion, arguments))
        result: Loss
        if self._index == 0:
            self.kept[-1] = map_tensors(Tensor.detach, loss), previewed
            result = map_tensors(lambda term: _ScaledGradient.apply(term, 1 / self.weight), loss)
            return result
        gradients = [earlier.grad for earlier in tensors_in(previewed[self._index - 1])]
        # The anchor gives the zero a gradient even if only the loss's own parameters are trained.
        anchor = torch.zeros((), device=self.device, requires_grad=True)
        zero = _GivenGradients.apply([None, *gradients], anchor, *tensors_in(arguments))
        result = map_tensors(lambda term: term + zero, loss)
        return result

    def _whole(self, criterion: Criterion, arguments: tuple[Any, ...]) -> tuple[Loss, list[Any]]:
        previewed = self._preview()
        for later in previewed:
            for first, argument in zip(arguments, later, strict=True):
                if any(tensor.requires_grad for tensor in tensors_in(first)):
                    floats = [each for each in tensors_in(argument) if each.is_floating_point()]
                    self.leaves += [each.requires_grad_() for each in floats]
        # Every rank computes the same loss, but has the gradient of its own rows only. Gradient
        # sync takes the mean of those, where their sum is needed.
        world = comm.get_world_size()
        own = [Part(*pair) for pair in zip([arguments, *previewed], self.sizes, strict=True)]
        ranks = comm.all_gather_tensors(own, self.device)
        ranks[comm.get_rank()] = map_tensors(lambda each: _ScaledGradient.apply(each, world), own)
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
        if len(self.chunks) == 1:
            return []
        if self._seed is None:
            self._seed = int(torch.randint(1 << 31, ()))
        with seeding.isolated_rng(), events.muted(), scratch_buffers(self.task):
            found = [self._preview_chunk(index) for index in range(1, len(self.chunks))]
        torch.clear_autocast_cache()  # It may hold weights that were cast without a gradient.
        return found

    def _preview_chunk(self, index: int, with_gradients: bool = False) -> Any:
        assert self._seed is not None
        seeding.seed_all(seeding.derive_seed(self._seed, index))
        try:
            with in_scope(_Preview(self.kept)), torch.set_grad_enabled(with_gradients):
                self.loss_of(index)
        except _Reached as reached:
            return map_tensors(Tensor.detach, reached.args[0])
        except RuntimeError as error:
            # A model may take derivatives in its forward pass.
            if with_gradients or "does not require grad" not in str(error):
                raise
            return self._preview_chunk(index, with_gradients=True)
        raise _unequal_calls()


class _Reached(Exception):
    """Ends a preview. Its argument is what the wanted call was given."""


class _Preview:
    """The `Scope` of a chunk's preview, which lets the calls that are in `kept` pass."""

    def __init__(self, kept: list[Any]) -> None:
        self.earlier = iter(kept)

    def means(self, terms: Terms, count: Count, targets: Any, targets_in: TargetsIn) -> Terms:
        if next(self.earlier, None) is None:
            raise _Reached(targets)
        return terms

    def whole(self, criterion: Criterion, arguments: tuple[Any, ...]) -> Loss:
        kept = next(self.earlier, None)
        if kept is None:
            raise _Reached(arguments)
        loss: Loss = map_tensors(torch.clone, kept[0])
        return loss


def _is_target_of(targets: Any, batch: Any) -> bool:
    is_nested = isinstance(batch, list | tuple | Mapping)
    return is_nested and has_targets(batch) and targets is targets_of(batch)


def _unequal_calls() -> UserError:
    return UserError(
        "The task calls its criterion more often for some chunks of a batch than for others, so "
        "they cannot be weighted. Call it for every chunk, and mark unwanted labels with -100."
    )


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: Tensor | int) -> Tensor:
        ctx.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.factor, None


class _GivenGradients(torch.autograd.Function):
    """A zero, whose backward pass gives its inputs the gradients that were passed in."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros_like(inputs[0])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.gradients
