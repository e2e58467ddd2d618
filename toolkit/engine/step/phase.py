"""One phase of one step: precision, accumulation, gradient sync, clipping and the update."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from toolkit.checkpoint.shards import local
from toolkit.data import Chunk
from toolkit.engine.distributed.placement import Placement
from toolkit.tasks import Phase
from toolkit.utils import UserError, comm, did_you_mean, torch_compat
from toolkit.utils.device import CPU
from toolkit.utils.events import EventStorage

from .finite import FiniteGuard

logger = logging.getLogger(__name__)

_LOWEST_SCALE = 2.0**-14  # thirty halvings below where the scaler starts


class PhaseRunner:
    """Runs a phase on a step's chunks.

    `suffix` sets this phase's metrics apart when a task has several: `loss/NAME`, `grad_norm/NAME`.
    """

    def __init__(
        self,
        phase: Phase,
        optimizers: Mapping[str, torch.optim.Optimizer],
        placement: Placement,
        storage: EventStorage,
        guard: FiniteGuard,
        clip: float,
        suffix: str,
    ) -> None:
        runtime = placement.runtime
        self.phase, self.placement, self.runtime = phase, placement, runtime
        self.storage, self.guard, self.clip, self.suffix = storage, guard, clip, suffix
        self.optimizers = [_optimizer(optimizers, name, phase) for name in phase.optimizers]
        self.parameters = list(dict.fromkeys(_parameters(self.optimizers)))
        own = set(self.parameters)
        self.others = [p for p in _parameters(list(optimizers.values())) if p not in own]
        self.forward = placement.wrap(self.parameters)
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, enabled=runtime.amp_dtype is torch.float16
        )
        self.on_cpu = runtime.device == CPU

    def run(
        self,
        chunks: list[Chunk],
        before_chunk: Callable[[int], None],
        after_backward: Sequence[Callable[[], None]],
    ) -> bool:
        """Returns False if the step was skipped for not being finite."""
        task, step = self.placement.task, self.storage.iter
        buffers = [b.clone() for b in task.buffers()] if self.guard.allowed_skips else []
        losses = self._accumulate(chunks, before_chunk)
        if self.scaler.is_enabled():
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
        for call in after_backward:
            call()
        gradients = [local(p.grad) for p in self.parameters if p.grad is not None]
        norm = self._norm(gradients)
        logged_norm = self._read(norm)
        self.guard.watch(
            step, f"the gradient norm{self.suffix}", self._unexcused(norm, logged_norm)
        )
        if self.guard.allowed_skips and (problem := self.guard.skip()):
            logger.warning("%s Skipping that step.", problem)
            self._undo(buffers)
            return False
        if self.guard.alarmed and self.runtime.plan.world_size == 1:
            self.guard.check()
        for name, value, count in losses:
            self.storage.put(name, value, weight=count)
        finite = norm.isfinite() if self.scaler.is_enabled() else 1.0
        self.storage.put(f"grad_norm{self.suffix}", logged_norm, weight=finite)
        if self.clip and gradients and (not self.on_cpu or logged_norm > self.clip):
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
        self._update()
        return True

    def _unexcused(self, norm: torch.Tensor, read: Any) -> Any:
        """The scaler skips an overflow and halves its scale, so the guard passes over those.

        If gradients are still not finite below the lowest scale, the cause is not overflow.
        """
        if not self.scaler.is_enabled():
            return read
        scale = self.scaler.scale(torch.ones_like(norm))
        return self._read(torch.where(scale < _LOWEST_SCALE, norm, 0.0))

    def _read(self, value: torch.Tensor) -> Any:
        """A number where that is free, and a tensor where it would mean waiting for the device."""
        return value.item() if self.on_cpu else value.detach().clone()

    def _accumulate(
        self, chunks: list[Chunk], before_chunk: Callable[[int], None]
    ) -> list[tuple[str, Any, Any]]:
        """Leave the whole batch's mean gradient in place. Returns each chunk's terms and count."""
        for parameter in self.parameters:
            parameter.grad = None
        counts, weights = self._weights(chunks)
        losses: list[tuple[str, Any, Any]] = []
        switched_off = [parameter for parameter in self.others if parameter.requires_grad]
        for parameter in switched_off:
            parameter.requires_grad_(False)
        for index, chunk in enumerate(chunks):
            before_chunk(index)
            self.storage.weight = chunk.count
            last = index == len(chunks) - 1
            with contextlib.nullcontext() if last else self.placement.accumulating(self.forward):
                with self.runtime.autocast():
                    result = self.forward(self.phase.loss, chunk.batch)
                terms = self._terms(result)
                total = terms[f"loss{self.suffix}"]
                self._backward(total if weights is None else total * weights[index])
            for name, term in terms.items():
                value = self._read(term)
                self.guard.watch(self.storage.iter, name, value)
                losses.append((name, value, counts[index]))
        self.storage.weight = 1
        for parameter in switched_off:
            parameter.requires_grad_(True)
        return losses

    def _backward(self, loss: torch.Tensor) -> None:
        if not loss.requires_grad:
            raise UserError(
                f"At step {self.storage.iter}, loss{self.suffix} depends on no trained parameter. "
                "Look for a detach() or no_grad(); for a loss of zero, return outputs.sum() * 0."
            )
        try:
            self.scaler.scale(loss).backward()
        except RuntimeError as error:
            if "ready twice" not in str(error):
                raise
            raise UserError(
                "On several processes, a model may not run a backward pass of its own. If it calls "
                "torch.utils.checkpoint, pass use_reentrant=False."
            ) from error

    def _weights(self, chunks: list[Chunk]) -> tuple[list[Any], list[Any] | None]:
        """Each chunk's count, and the factor for its mean. Gradient sync divides by the ranks."""
        count, world = self.phase.count, self.runtime.plan.world_size
        if world == 1 and len(chunks) == 1:
            return [1], None
        counts = [chunk.count if count is None else count(chunk.batch) for chunk in chunks]
        total = torch.as_tensor(sum(counts)).float()
        if count is not None:  # it may give a tensor on one rank and a number on another
            total = total.to(self.runtime.device, non_blocking=True)
        total = comm.all_reduce_sum(total)
        share = world / total.clamp(min=1e-12)
        return counts, [share * each for each in counts]

    def _terms(self, result: Any) -> dict[str, torch.Tensor]:
        """The named terms, then their sum under the phase's own name."""
        name = f"loss{self.suffix}"
        named = isinstance(result, Mapping)
        terms = {f"{name}/{key}": term for key, term in result.items()} if named else {name: result}
        for key, term in terms.items():
            if not isinstance(term, torch.Tensor) or term.numel() != 1:
                found = (
                    f"has shape {tuple(term.shape)}"
                    if hasattr(term, "shape")
                    else f"is {term!r:.60}"
                )
                raise UserError(
                    f"A loss must be a tensor with one value, its mean, but {key} {found}."
                )
        if named:
            first, *rest = terms.values()
            terms[name] = sum(rest, first)
        return terms

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        if gradients:
            norm: torch.Tensor = torch.stack(torch_compat.foreach_norm(gradients)).float().norm()
        else:
            norm = torch.zeros((), device=self.runtime.device)
        return comm.all_reduce_sum(norm.square()).sqrt() if self.placement.sharded else norm

    def _undo(self, buffers: list[torch.Tensor]) -> None:
        for buffer, before in zip(self.placement.task.buffers(), buffers, strict=True):
            buffer.copy_(before)
        self.storage.put("skipped_steps", self.guard.skipped, "latest")
        if self.scaler.is_enabled():
            self.scaler.update()

    def _update(self) -> None:
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()


def _optimizer(
    optimizers: Mapping[str, torch.optim.Optimizer], name: str, phase: Phase
) -> torch.optim.Optimizer:
    if name not in optimizers:
        hint = did_you_mean(name, optimizers)
        raise UserError(f"The phase {phase.name} steps {name!r}, not in optimizer_specs(). {hint}")
    closure = inspect.signature(optimizers[name].step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        kind = type(optimizers[name]).__name__
        raise UserError(
            f"SOLVER.OPTIMIZER: {kind} needs a closure, so it cannot be used. Choose another."
        )
    return optimizers[name]


def _parameters(optimizers: list[torch.optim.Optimizer]) -> list[torch.nn.Parameter]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]
