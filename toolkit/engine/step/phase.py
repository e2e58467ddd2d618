"""One phase of one step: precision, accumulation, gradient sync, clipping and the update."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from toolkit.checkpoint.shards import local
from toolkit.data import Chunk
from toolkit.engine.parallel.placement import Forward, Placement
from toolkit.modeling.modes import scratch_buffers
from toolkit.solver.base import needs_closure
from toolkit.tasks import Phase
from toolkit.tasks.criterion import in_scope
from toolkit.utils import UserError, comm, did_you_mean, seeding, torch_compat
from toolkit.utils.device import CPU
from toolkit.utils.events import EventStorage
from toolkit.utils.tree import map_tensors

from .finite import FiniteGuard
from .split import Split
from .terms import Term, declares_form, warn_of_untrained_terms, weigh

logger = logging.getLogger(__name__)

_LOWEST_SCALE = 2.0**-14  # The scaler starts at 2^16, so this is thirty halvings lower.


class PhaseRunner:
    """Runs one phase on the chunks of a step.

    If the task has several phases, `suffix` is `/NAME`, so that each phase logs its own `loss/NAME`
    and `grad_norm/NAME`.
    """

    def __init__(
        self,
        phase: Phase,
        later_phases: Sequence[Phase],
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
        others = {
            name: [p for p in _parameters([each]) if p not in own]
            for name, each in optimizers.items()
        }
        # A later phase may use a tensor that this one computes, as a GAN's generator uses the fakes
        # that its critic saw. The graph of that phase's parameters must therefore be recorded.
        names = [name for later in later_phases for name in later.optimizers]
        self.recorded = {p for name in names for p in others.get(name, ())}
        self.frozen = [p for held in others.values() for p in held if p not in self.recorded]
        self.forward = placement.wrap(self.parameters)
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, enabled=runtime.amp_dtype is torch.float16
        )
        self.on_cpu = runtime.device == CPU
        self._terms_were_checked = False
        if not phase.splittable and runtime.plan.accumulation_steps > 1:
            raise UserError(
                f"The loss of the phase {phase.name} needs its whole batch at once, so "
                "SOLVER.ACCUMULATION_STEPS must be 1. To save memory, use more processes or "
                "MODEL.CHECKPOINT_ACTIVATIONS."
            )
        self.with_closure = any(map(needs_closure, self.optimizers))
        if self.with_closure and (
            len(self.optimizers) > 1 or self.scaler.is_enabled() or placement.sharded
        ):
            raise UserError(
                "SOLVER.OPTIMIZER: an optimizer that needs a closure must be alone in its phase, "
                "and works with neither DISTRIBUTED.FSDP nor float16. For AMP, use bfloat16."
            )

    def run(
        self,
        chunks: list[Chunk],
        before_chunk: Callable[[int], None],
        after_backward: Sequence[Callable[[], None]],
        resting: Sequence[torch.Tensor] = (),
        stopped: Sequence[torch.Tensor] = (),
    ) -> bool:
        """Compute the phase's gradients over all chunks, and step its optimizers.

        Args:
            chunks: this rank's chunks of the step.
            before_chunk: called with each chunk's index, before its forward pass.
            after_backward: called once the gradients are synced and unscaled.
            resting: parameters that must not be updated in this step.
            stopped: those of `resting` whose gradients need not even be computed.

        Returns:
            False if the update was skipped because a loss or a gradient was not finite.
        """
        task, step = self.placement.task, self.storage.iter
        buffers = [b.clone() for b in task.buffers()] if self.guard.allowed_skips else []
        random_state = seeding.get_rng_state() if self.with_closure else {}

        def find_gradients() -> tuple[list[Term], list[torch.Tensor]]:
            with self.placement.products():
                found = self._accumulate(chunks, before_chunk, stopped)
            if self.scaler.is_enabled():
                for optimizer in self.optimizers:
                    self.scaler.unscale_(optimizer)
            for call in after_backward:
                call()
            for parameter in resting:
                parameter.grad = None
            return found

        losses, _ = find_gradients()
        gradients = self._gradients()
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
        if self.with_closure:
            self._update_with_closure(find_gradients, random_state)
        else:
            self._update()
        return True

    def _without_gradient(self, stopped: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the parameters to freeze during the phase, which spares their backward passes.

        FSDP keeps its own record of what is trainable, and a loss needs at least one trainable
        parameter. In those cases the gradients of `stopped` are computed and then dropped.
        """
        can_spare = stopped and not self.placement.sharded and set(self.parameters) - set(stopped)
        frozen = [*self.frozen, *stopped] if can_spare else self.frozen
        return [parameter for parameter in frozen if parameter.requires_grad]

    def _gradients(self) -> list[torch.Tensor]:
        return [local(p.grad) for p in self.parameters if p.grad is not None]

    def _update_with_closure(
        self, find_gradients: Callable[[], tuple[Any, list[torch.Tensor]]], random_state: Any
    ) -> None:
        """Step an optimizer that evaluates the loss again by itself, such as L-BFGS or SAM.

        Every call of the closure uses the step's batch and the same random numbers, and changes
        neither the buffers nor the log. The closure returns the loss of the whole batch, so that
        all ranks make the same decisions in a line search.
        """

        def closure() -> torch.Tensor:
            mark = self.storage.mark()
            with seeding.isolated_rng(), scratch_buffers(self.placement.task), self.guard.muted():
                seeding.set_rng_state(random_state)
                parts = [part.detach().reshape(()) for part in find_gradients()[1]]
            self.storage.rewind(mark)
            if self.clip:
                norm = self._norm(self._gradients())
                torch.nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
            return comm.all_reduce_sum(torch.stack(parts).sum()) / self.runtime.plan.world_size

        self.optimizers[0].step(closure)  # type: ignore[arg-type]

    def _unexcused(self, norm: torch.Tensor, read: Any) -> Any:
        """Return the gradient norm that the guard should check: 0 while overflow could explain it.

        With float16, the scaler handles an overflow by skipping the update and halving its scale,
        so the guard must not stop the run. If gradients are still not finite below a loss scale of
        2^-14, the cause is not overflow, so the guard gets the real norm.
        """
        if not self.scaler.is_enabled():
            return read
        scale = self.scaler.scale(torch.ones_like(norm))
        return self._read(torch.where(scale < _LOWEST_SCALE, norm, 0.0))

    def _read(self, value: torch.Tensor) -> Any:
        """Return a number on the CPU, but a tensor on other devices, where reading would wait."""
        return value.item() if self.on_cpu else value.detach().clone()

    def _accumulate(
        self,
        chunks: list[Chunk],
        before_chunk: Callable[[int], None],
        stopped: Sequence[torch.Tensor],
    ) -> tuple[list[Term], list[torch.Tensor]]:
        """Run every chunk forward and backward, leaving the whole batch's gradient in `.grad`.

        Returns:
            The terms to log, and each chunk's weighted part of the loss.
        """
        for parameter in self.parameters:
            parameter.grad = None
        logged, parts = [], []
        switched_off = self._without_gradient(stopped)
        for weight in switched_off:
            weight.requires_grad_(False)
        split = self.split_of(chunks, before_chunk)
        for index, chunk in enumerate(chunks):
            self.storage.weight = chunk.count
            last = index == len(chunks) - 1
            with contextlib.nullcontext() if last else self.placement.accumulating(self.forward):
                before_chunk(index)
                part, terms = self.loss_of(chunk, index, split, self.forward)
                self._backward(part, split)
            parts.append(part)
            for name, term, count in terms:
                logged.append(Term(name, self._read(term), count))
                self.guard.watch(self.storage.iter, name, logged[-1].value)
        self.storage.weight = 1
        for weight in switched_off:
            weight.requires_grad_(True)
        return logged, parts

    def split_of(self, chunks: list[Chunk], before_chunk: Callable[[int], None]) -> Split | None:
        """Return the `Split` for one pass over these chunks, or None if one is the whole batch."""
        if len(chunks) == 1 and comm.get_world_size() == 1:
            return None

        def preview(index: int) -> None:
            before_chunk(index)
            try:
                self.phase.loss(map_tensors(torch.clone, chunks[index].batch))
            finally:
                before_chunk(0)

        return Split(self.placement.task, chunks, preview, self.runtime.device)

    def loss_of(
        self, chunk: Chunk, index: int, split: Split | None, forward: Forward
    ) -> tuple[torch.Tensor, list[Term]]:
        """Run one chunk forward. Return its weighted part of the loss, and the terms to log."""
        gathers = comm.gathers_with_grad
        if split:
            split.begin(index)
        is_scoped = split and not declares_form(self.phase)
        scope = in_scope(split) if is_scoped else contextlib.nullcontext()
        try:
            with self.runtime.autocast(), self.placement.kernels(), scope:
                result = forward(self.phase.loss, chunk.batch)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            plan = self.runtime.plan
            raise UserError(
                f"BatchNorm cannot train on one value, and got a chunk of {chunk.count} sample(s): "
                f"SOLVER.IMS_PER_BATCH {plan.batch_size} is split over {plan.world_size} "
                f"process(es) and SOLVER.ACCUMULATION_STEPS {plan.accumulation_steps}. Raise the "
                "first, or lower the others."
            ) from error
        if comm.gathers_with_grad != gathers and self.runtime.plan.accumulation_steps > 1:
            raise UserError(
                "The loss gathers its batch from all processes, but SOLVER.ACCUMULATION_STEPS "
                "would let it see only a chunk of it at a time. Set that to 1, or compute the loss "
                "in a toolkit.tasks.Criterion, which is given the whole batch."
            )
        if forward is self.forward and not self._terms_were_checked:
            self._terms_were_checked = True
            if not (split and split.kept):  # A criterion's weights would hide the terms' origins.
                warn_of_untrained_terms(result)
        return weigh(self.phase, f"loss{self.suffix}", result, split)

    def _backward(self, loss: torch.Tensor, split: Split | None) -> None:
        inputs: list[torch.Tensor] | None = None
        if self.recorded and not self.placement.sharded:
            inputs = [p for p in self.parameters if p.requires_grad]
            inputs += split.leaves if split else []
        if not loss.requires_grad or inputs == []:
            raise self._trains_nothing()
        try:
            self.scaler.scale(loss).backward(inputs=inputs)
        except RuntimeError as error:
            if "ready twice" in str(error):
                raise UserError(
                    "On several processes, a model may not run a backward pass of its own. If it "
                    "calls torch.utils.checkpoint, pass use_reentrant=False."
                ) from error
            if "graph a second time" in str(error) and split and len(split.chunks) > 1:
                raise UserError(
                    f"The phase {self.phase.name} uses a tensor that was kept from another chunk. "
                    "Compute it again in this phase, or set SOLVER.ACCUMULATION_STEPS 1."
                ) from error
            raise
        if inputs and not split and all(p.grad is None for p in self.parameters):
            raise self._trains_nothing()

    def _trains_nothing(self) -> UserError:
        return UserError(
            f"At step {self.storage.iter}, loss{self.suffix} depends on no trained parameter. "
            "Look for a detach() or no_grad(); for a loss of zero, return outputs.sum() * 0."
        )

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        if gradients:
            norms = torch.stack(torch_compat.foreach_norm(gradients))
            norm: torch.Tensor = torch.linalg.vector_norm(norms.float())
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
    return optimizers[name]


def _parameters(optimizers: list[torch.optim.Optimizer]) -> list[torch.nn.Parameter]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]
