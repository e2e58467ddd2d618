"""Computing a step's losses and gradients on the side, and comparing two ways of doing so."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.data import Chunk
from toolkit.engine.parallel.placement import Placement
from toolkit.modeling.trials import trial
from toolkit.utils import comm, seeding, torch_compat
from toolkit.utils.device import CPU
from toolkit.utils.tree import map_tensors

from .phase import PhaseRunner

_AGREEMENT = 2e-3  # A relative difference below this needs no explanation.
_MARGIN = 4  # A larger one must not exceed that of a disturbed plain step by more than this factor.
_SMALL_GRADIENT = 1e-3  # Relative to the whole gradient, a smaller one may be all rounding.
_KEPT_VALUES = 1 << 16  # Of a larger gradient, evenly spaced values are compared.


class Gap(NamedTuple):
    """The relative difference of one loss or gradient."""

    size: float
    of: str

    def __str__(self) -> str:
        return f"{self.of} differs by {self.size:.1%}"


@dataclasses.dataclass
class Outcome:
    """A step's losses and gradients, by their names in messages."""

    losses: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    gradients: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in (self.losses | self.gradients).values())

    def gaps_to(self, other: "Outcome", ignored: Container[str] = ()) -> list[Gap]:
        """Return the largest gap among the losses, and the largest among the gradients."""
        pairs = (self.losses, other.losses), (self.gradients, other.gradients)
        return [_largest_gap(own, others, ignored) for own, others in pairs]

    def mere_rounding(self, disturbed: "Outcome") -> set[str]:
        """Return the small gradients that are all rounding, as that of a bias before a norm is."""
        small = 10 * _SMALL_GRADIENT * _norm(self.gradients)
        return {
            name
            for name, own in self.gradients.items()
            if own.norm() < min(small, 10 * float((disturbed.gradients.get(name, 0) - own).norm()))
        }


def _norm(tensors: dict[str, Tensor]) -> float:
    return math.hypot(*(float(each.norm()) for each in tensors.values()))


def _largest_gap(
    plain: dict[str, Tensor], other: dict[str, Tensor], ignored: Container[str]
) -> Gap:
    zero, least = torch.zeros(()), max(_SMALL_GRADIENT * _norm(plain), 1e-12)
    gaps = [Gap(0.0, "nothing")]
    for name in plain | other:
        if name not in ignored:
            expected, found = plain.get(name, zero), other.get(name, zero)
            gaps.append(Gap(float((found - expected).norm() / expected.norm().clamp(least)), name))
    return max(gaps)


def disagreement(plain: Callable[[int], Outcome], other: Outcome) -> Gap | None:
    """Return a gap between `plain(0)` and `other` on any rank, if rounding cannot explain it.

    A deep network can magnify rounding a millionfold, and a top-k or a ReLU can turn it into a
    jump. So a gap is judged by what errors of the size of rounding do to the plain step, whose
    argument is the pattern of those errors.
    """
    limits, ignored = [_AGREEMENT, _AGREEMENT], set[str]()
    for disturbance in 1, 2, 3, None:
        gaps = plain(0).gaps_to(other, ignored)
        beyond = [gap for gap, limit in zip(gaps, limits, strict=True) if gap.size > limit]
        found = [gap for own in comm.all_gather(beyond) for gap in own]
        if not (found and disturbance):
            break
        ignored |= plain(0).mere_rounding(plain(disturbance))
        noise = plain(0).gaps_to(plain(disturbance), ignored)
        limits = [max(limit, _MARGIN * gap.size) for limit, gap in zip(limits, noise, strict=True)]
    return found[0] if found else None


class SideStep:
    """Takes steps that change nothing: no weight, buffer, attribute, generator or log.

    Random layers are made to act alike whatever the layout or the split: dropout keeps everything,
    and noise is drawn in the order of the indices. Under FSDP, only the losses are computed.

    Attributes:
        per_sample: make BatchNorm normalise each sample alone, so that it allows a split.
        drew_numbers: whether any step has drawn random numbers, other than for dropout.
    """

    def __init__(
        self, placement: Placement, runners: Sequence[PhaseRunner], per_sample: bool = False
    ) -> None:
        self.placement, self.runners, self.per_sample = placement, runners, per_sample
        self.drew_numbers = False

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
            return self._take(chunks, first_row)

    @contextlib.contextmanager
    def isolated(self, disturbance: int = 0) -> Iterator[None]:
        """Return the context in which the steps are taken."""
        task = self.placement.task
        handlers = _WITHOUT_DROPOUT | {name: self._in_order(name) for name in _RANDOM_FILLS}
        if self.per_sample:
            handlers["batch_norm"] = _norm_of_each_sample
        if disturbance:
            handlers["convolution"] = _disturbed(torch.convolution, disturbance)
            handlers["linear"] = _disturbed(functional.linear, disturbance)
        with (
            trial(task),
            self.placement.whole(),
            torch.set_grad_enabled(not self.placement.sharded),
            torch_compat.intercepting(handlers),
        ):
            if self.per_sample:  # In training mode, this layer does not call `batch_norm`.
                for module in task.modules():
                    module.training &= not isinstance(module, torch.nn.SyncBatchNorm)
            yield

    def _in_order(self, name: str) -> Callable[..., Tensor | None]:
        def fill(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
            self.drew_numbers = True
            if tensor.is_contiguous():
                return None
            method = getattr(tensor.contiguous(), name.partition(".")[0])
            return tensor.copy_(method(*args, **kwargs))

        return fill

    def _take(self, chunks: list[Chunk], first_row: int) -> Outcome:
        task, outcome = self.placement.task, Outcome()
        starts = list(itertools.accumulate((chunk.count for chunk in chunks), initial=first_row))
        # A model may work in place on its inputs.
        chunks = self.placement.laid_out(map_tensors(torch.clone, chunks))
        names: dict[Tensor, str] = {parameter: name for name, parameter in task.named_parameters()}

        def enter_chunk(index: int) -> None:
            task.rows = range(starts[index], starts[index + 1])

        def add(totals: dict[str, Tensor], name: str, value: Tensor) -> None:
            flat = value.detach().to_dense().flatten()
            kept = flat[:: len(flat) // _KEPT_VALUES | 1].to(CPU)
            kept = torch.view_as_real(kept) if kept.is_complex() else kept
            totals[name] = totals.get(name, 0) + kept.double()

        for runner in self.runners:
            split = runner.split_of(chunks, enter_chunk)
            for index, chunk in enumerate(chunks):
                enter_chunk(index)
                loss, _ = runner.loss_of(chunk, index, split, lambda loss, batch: loss(batch))
                add(outcome.losses, f"loss{runner.suffix}", loss)
                for parameter, gradient in _gradients(loss, runner, split.leaves if split else []):
                    add(outcome.gradients, f"the gradient of {names.get(parameter)}", gradient)
        return _mean_over_ranks(outcome)


def _gradients(
    loss: Tensor, runner: PhaseRunner, leaves: list[Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Return the phase's parameters with their gradients, and set only those of the `leaves`."""
    parameters = [parameter for parameter in runner.parameters if parameter.requires_grad]
    if not (loss.requires_grad and parameters):
        return []
    if runner.runtime.plan.world_size == 1 and not runner.recorded:
        # Reentrant checkpointing allows no other kind of backward pass.
        runner.placement.task.zero_grad()
        loss.backward()
        gradients = [parameter.grad for parameter in parameters]
        runner.placement.task.zero_grad()
    else:
        # DDP would take an ordinary backward pass as a part of the first step.
        gradients = [*torch.autograd.grad(loss, parameters + leaves, allow_unused=True)]
        for leaf, gradient in zip(leaves, gradients[len(parameters) :], strict=True):
            leaf.grad = leaf.grad if gradient is None else gradient
    pairs = zip(parameters, gradients, strict=False)
    return [(parameter, gradient) for parameter, gradient in pairs if gradient is not None]


def _mean_over_ranks(own: Outcome) -> Outcome:
    mean, outcomes = Outcome(), comm.all_gather(own)
    for outcome in outcomes:
        for totals, values in (mean.losses, outcome.losses), (mean.gradients, outcome.gradients):
            for name, value in values.items():
                totals[name] = totals.get(name, 0) + value / len(outcomes)
    return mean


def _attention_without_dropout(*args: Any, **kwargs: Any) -> Tensor:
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
    mean: Any,
    var: Any,
    training: bool,
    *_: Any,
) -> Tensor | None:
    if not training:
        return None
    # Each channel is normalised alone if it has several values. That also suits instance norm,
    # which is BatchNorm on one sample that holds the channels of all samples.
    groups = x.shape[1] if x[0, 0].numel() > 1 else 1
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.group_norm(wide, groups, weight, bias).to(x.dtype)


def _disturbed(layer: Callable[..., Tensor], pattern: int) -> Callable[..., Tensor]:
    """Return `layer` with errors a little larger than those of its rounding."""

    def call(*args: Any) -> Tensor:
        y = layer(*args)
        # Exact zeros, and the results of fixed filters such as a mask's, must stay exact.
        if not y.requires_grad and torch.is_grad_enabled():
            return y
        # Accelerators may multiply float32 with the 10 bits of TF32.
        error = max(torch.finfo(y.dtype).eps / 2, 3e-5 if y.is_cpu else 1e-3)
        with seeding.isolated_rng(pattern):
            noise = torch.randn_like(y) * (y != 0)
        return (y + error * y.detach().float().square().mean().sqrt() * noise).to(y.dtype)

    return call
