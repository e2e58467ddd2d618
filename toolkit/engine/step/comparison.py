"""Computing a step's losses and gradients on the side, and comparing two ways of doing so."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from toolkit.data import Chunk
from toolkit.modeling.modes import trial
from toolkit.utils import comm, map_tensors, seeding, torch_compat
from toolkit.utils.device import CPU

from ..parallel.placement import Placement
from .phase import PhaseRunner

_AGREEMENT = 2e-3  # A relative difference below this needs no explanation.
_MARGIN = 4  # A larger one must not exceed that of a disturbed plain step by more than this factor.
_SMALL_GRADIENT = 1e-3  # Relative to the whole gradient, a smaller one may be all rounding.
_KEPT_VALUES = 1 << 16  # Of a larger gradient, evenly spaced values are compared.


Values = dict[str, Tensor]


class Outcome(NamedTuple):
    """A step's losses and gradients, by their names in messages."""

    losses: Values
    gradients: Values


def largest_gap(plain: Values, other: Values, ignored: set[str]) -> tuple[float, str]:
    """Return the largest relative difference between two values of one name, and that name."""
    zero = torch.zeros(())
    least = max(_SMALL_GRADIENT * _norm(plain), 1e-12)
    gaps = [(0.0, "nothing")]
    for name in (plain | other).keys() - ignored:
        expected = plain.get(name, zero)
        found = other.get(name, zero)
        gaps.append((float((found - expected).norm() / expected.norm().clamp(least)), name))
    return max(gaps)


def _norm(values: Values) -> float:
    return math.hypot(*map(torch.linalg.vector_norm, values.values()))


def disagreement(plain: Callable[[int], Outcome], other: Outcome) -> str | None:
    """Describe a gap between `plain(0)` and `other` on any rank, if rounding cannot explain it.

    A deep network can magnify rounding a millionfold, and a top-k or a ReLU can turn it into a
    jump. So a gap is judged by what errors of the size of rounding do to the plain step, whose
    argument is the pattern of those errors.
    """
    exact = plain(0)
    limits = [_AGREEMENT, _AGREEMENT]
    ignored = set[str]()
    for pattern in 1, 2, 3, None:
        beyond = []
        for expected, found, limit in zip(exact, other, limits, strict=True):
            size, name = largest_gap(expected, found, ignored)
            if size > limit:
                beyond.append(f"{name} differs by {size:.1%}")
        gap = on_any_rank(beyond[0] if beyond else None)
        if not (gap and pattern):
            break
        # Some small gradients are all rounding, as that of a bias before a norm is.
        disturbed = plain(pattern)
        small = 10 * _SMALL_GRADIENT * _norm(exact.gradients)
        for name, own in exact.gradients.items():
            if own.norm() < min(small, 10 * (disturbed.gradients.get(name, 0) - own).norm()):
                ignored.add(name)
        for kind, limit in enumerate(limits):
            noise, _ = largest_gap(exact[kind], disturbed[kind], ignored)
            limits[kind] = max(limit, _MARGIN * noise)
    return gap


def on_any_rank(problem: str | None) -> str | None:
    """Return the problem of the first rank that has one."""
    return next(filter(None, comm.all_gather(problem)), None)


@dataclass
class SideStep:
    """Takes steps that change nothing: no weight, buffer, attribute, generator or log.

    Random layers are made to act alike whatever the layout or the split: dropout keeps everything,
    and noise is drawn in the order of the indices. Under FSDP, only the losses are computed.

    Attributes:
        per_sample: make BatchNorm normalise each sample alone, so that it allows a split.
        drew_numbers: whether any step has drawn random numbers, other than for dropout.
    """

    placement: Placement
    runners: Sequence[PhaseRunner]
    per_sample: bool = False
    drew_numbers: bool = False

    def plain(self, batch: Chunk, disturbance: int = 0, repeats: int = 1) -> Outcome:
        """Take the step on this rank alone, with the whole batch at once.

        Args:
            batch: the batch.
            disturbance: if not 0, the pattern of the errors that are added to each layer's results.
            repeats: how often to take the step, without undoing it, before the last is returned.
        """
        with self.isolated(disturbance), comm.alone():
            return [self._take([batch], 0) for _ in range(repeats)][-1]

    def split(self, chunks: list[Chunk], first_row: int) -> Outcome:
        """Take the step as training does, with these chunks on this rank."""
        with self.isolated():
            outcomes = comm.all_gather(self._take(chunks, first_row))
        mean = Outcome({}, {})
        for outcome in outcomes:
            for totals, values in zip(mean, outcome, strict=True):
                for name, value in values.items():
                    totals[name] = totals.get(name, 0) + value / len(outcomes)
        return mean

    @contextmanager
    def isolated(self, disturbance: int = 0) -> Iterator[None]:
        """Return the context in which the steps are taken."""
        task = self.placement.task
        fills = {name: partial(self._fill_in_order, name) for name in _RANDOM_FILLS}
        handlers = _WITHOUT_DROPOUT | fills
        if self.per_sample:
            handlers["batch_norm"] = _norm_of_each_sample
        if disturbance:
            handlers["convolution"] = partial(_disturbed, torch.convolution, disturbance)
            handlers["linear"] = partial(_disturbed, functional.linear, disturbance)
        with (
            trial(task),
            self.placement.whole(),
            torch.set_grad_enabled(not self.placement.sharded),
            torch_compat.intercepting(handlers),
        ):
            if self.per_sample:  # In training mode, this layer does not call `batch_norm`.
                for module in task.modules():
                    module.training &= not isinstance(module, nn.SyncBatchNorm)
            yield

    def _fill_in_order(self, name: str, tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        self.drew_numbers = True
        fill = getattr(tensor.contiguous(), name.partition(".")[0])
        return tensor.copy_(fill(*args, **kwargs))

    def _take(self, chunks: list[Chunk], first_row: int) -> Outcome:
        task = self.placement.task
        outcome = Outcome({}, {})
        starts = list(accumulate((chunk.count for chunk in chunks), initial=first_row))
        # A model may work in place on its inputs.
        chunks = self.placement.laid_out(map_tensors(torch.clone, chunks))
        names: dict[Tensor, str] = {parameter: name for name, parameter in task.named_parameters()}

        def enter_chunk(index: int) -> None:
            task.rows = range(starts[index], starts[index + 1])

        def add(totals: Values, name: str, value: Tensor) -> None:
            flat = value.detach().to_dense().flatten()
            kept = flat[:: len(flat) // _KEPT_VALUES | 1].to(CPU)
            if kept.is_complex():
                kept = torch.view_as_real(kept)
            totals[name] = totals.get(name, 0) + kept.double()

        for runner in self.runners:
            trained = [parameter for parameter in runner.parameters if parameter.requires_grad]
            for loss, _, split in runner.losses(chunks, enter_chunk, is_trial=True):
                add(outcome.losses, f"loss{runner.suffix}", loss)
                if not (loss.requires_grad and trained):
                    continue
                gradients = _gradients(loss, runner, trained, split.leaves if split else [])
                for parameter, gradient in zip(trained, gradients, strict=False):
                    if gradient is not None:
                        add(outcome.gradients, f"the gradient of {names.get(parameter)}", gradient)
        return outcome


def _gradients(
    loss: Tensor, runner: PhaseRunner, parameters: list[Tensor], leaves: list[Tensor]
) -> Sequence[Tensor | None]:
    """Return the gradients of `parameters`, and set only those of the `leaves`."""
    if runner.runtime.plan.world_size == 1 and not runner.recorded:
        # Reentrant checkpointing allows no other kind of backward pass.
        task = runner.placement.task
        task.zero_grad()
        loss.backward()
        found = [parameter.grad for parameter in parameters]
        task.zero_grad()
        return found
    # DDP would take an ordinary backward pass as a part of the first step.
    gradients = torch.autograd.grad(loss, parameters + leaves, allow_unused=True)
    for leaf, gradient in zip(leaves, gradients[len(parameters) :], strict=True):
        if gradient is not None:
            leaf.grad = gradient
    return gradients


def _attention_without_dropout(*args: object, **kwargs: Any) -> Tensor:
    arguments = [*args[:4], 0.0, *args[5:]] if len(args) > 4 else args
    return functional.scaled_dot_product_attention(*arguments, **kwargs)


_RANDOM_FILLS = ("normal_", "uniform_", "exponential_", "random_.from")
_WITHOUT_DROPOUT: dict[str, Callable[..., Any]] = {
    "dropout": lambda x, *_: x,
    "bernoulli_.float": lambda mask, *_, **__: mask.fill_(1),
    "scaled_dot_product_attention": _attention_without_dropout,
}


def _norm_of_each_sample(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: object,
    var: object,
    training: bool,
    *_: object,
) -> Tensor | None:
    if not training:
        return None
    # Each channel is normalised alone if it has several values. That also suits instance norm,
    # which is BatchNorm on one sample that holds the channels of all samples.
    groups = x.shape[1] if x[0, 0].numel() > 1 else 1
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.group_norm(wide, groups, weight, bias).to(x.dtype)


def _disturbed(layer: Callable[..., Tensor], pattern: int, *args: object) -> Tensor:
    """Call `layer`, and add errors that are a little larger than those of its rounding."""
    y = layer(*args)
    # Exact zeros, and the results of fixed filters such as a mask's, must stay exact.
    if not y.requires_grad and torch.is_grad_enabled():
        return y
    # Accelerators may multiply float32 with the 10 bits of TF32.
    error = max(torch.finfo(y.dtype).eps / 2, 3e-5 if y.is_cpu else 1e-3)
    with seeding.isolated_rng(pattern):
        noise = torch.randn_like(y) * (y != 0)
    return (y + error * y.detach().float().square().mean().sqrt() * noise).to(y.dtype)
