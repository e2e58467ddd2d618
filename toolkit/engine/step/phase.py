"""One phase of one step: precision, accumulation, gradient sync, clipping and the update."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.checkpoint.shards import local
from toolkit.data import Chunk
from toolkit.modeling.modes import scratch_buffers
from toolkit.solver.base import needs_closure
from toolkit.tasks import Phase, SupervisedTask
from toolkit.tasks.criterion import Loss, Terms, graph_of, terms_of, total_key, total_of
from toolkit.tasks.denominators import TOTAL
from toolkit.tasks.given import GivenModelTask, StepTask
from toolkit.tasks.lightning import LightningTask
from toolkit.utils import UserError, comm, log_caveat, logger, seeding, torch_compat
from toolkit.utils.device import CPU

from ..parallel.placement import Placement
from .finite import FiniteGuard
from .split import EnterChunk, Split

Calls = Sequence[Callable[[], None]]

_LOWEST_SCALE = 2.0**-14  # The scaler starts at 2^16, so this is thirty halvings lower.


class PhaseRunner:
    """Runs one of a task's `phases` on the chunks of a step.

    If there are several phases, `suffix` is `/NAME`, so that each logs its own `loss/NAME` and
    `grad_norm/NAME`.
    """

    _terms_were_checked = False

    def __init__(
        self,
        phase: Phase,
        phases: list[Phase],
        optimizers: Mapping[str, Optimizer],
        placement: Placement,
        guard: FiniteGuard,
    ) -> None:
        def parameters_of(names: Iterable[str]) -> list[Tensor]:
            groups = (group for name in names for group in optimizers[name].param_groups)
            return list(dict.fromkeys(p for group in groups for p in group["params"]))

        runtime = self.runtime = placement.runtime
        self.phase = phase
        self.placement = placement
        self.guard = guard
        self.storage = guard.storage
        self.suffix = f"/{phase.name}" if len(phases) > 1 else ""
        self.clip = runtime.cfg.SOLVER.CLIP_GRAD_NORM
        self.optimizers = [optimizers[name] for name in phase.optimizers]
        self.parameters = parameters_of(phase.optimizers)
        others = set(parameters_of(optimizers)) - set(self.parameters)
        # A later phase may use a tensor that this one computes, as a GAN's generator uses the fakes
        # that its critic saw. The graph of that phase's parameters must therefore be recorded.
        later = [name for each in phases[phases.index(phase) + 1 :] for name in each.optimizers]
        self.recorded = others.intersection(parameters_of(later))
        self.frozen = others - self.recorded
        self.forward = placement.wrap(self.parameters)
        self.is_scaled = runtime.amp_dtype is torch.float16
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=self.is_scaled)
        self.on_cpu = runtime.device == CPU
        if not phase.splittable and runtime.plan.accumulation_steps > 1:
            raise UserError(
                f"The loss of the phase {phase.name} needs its whole batch at once, so "
                "SOLVER.ACCUMULATION_STEPS must be 1. To save memory, use more processes or "
                "MODEL.CHECKPOINT_ACTIVATIONS."
            )
        self.with_closure = any(map(needs_closure, self.optimizers))
        # `Split` knows how these tasks use their criteria. If the step is simple too, the ranks'
        # weights can travel with the gradients, in the step's only message.
        is_known = type(placement.task) in (SupervisedTask, GivenModelTask, StepTask, LightningTask)
        is_simple = not (self.forward or self.with_closure or self.is_scaled)
        self._defers = is_known and is_simple and runtime.plan.accumulation_steps == 1
        if self.with_closure and (len(self.optimizers) > 1 or self.is_scaled or placement.sharded):
            raise UserError(
                "SOLVER.OPTIMIZER: an optimizer that needs a closure must be alone in its phase, "
                "and works with neither DISTRIBUTED.FSDP nor float16. For AMP, use bfloat16."
            )

    def run(
        self,
        chunks: list[Chunk],
        enter_chunk: EnterChunk,
        after_backward: Calls,
        resting: list[Tensor],
        stopped: list[Tensor],
    ) -> bool:
        """Compute the phase's gradients over all chunks, and step its optimizers.

        Args:
            chunks: this rank's chunks of the step.
            enter_chunk: called with each chunk's index, before its forward pass.
            after_backward: called once the gradients are synced and unscaled.
            resting: parameters that must not be updated in this step.
            stopped: those of `resting` whose gradients need not even be computed.

        Returns:
            False if the update was skipped because a loss or a gradient was not finite.
        """
        task = self.placement.task
        storage = self.storage
        guard = self.guard
        buffers = [each.clone() for each in task.buffers()] if guard.allowed_skips else []
        random_state = seeding.get_rng_state() if self.with_closure else {}

        def find_gradients() -> tuple[list[Tensor], Tensor]:
            with self.placement.products():
                parts = self._accumulate(chunks, enter_chunk, stopped)
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            for call in after_backward:
                call()
            for parameter in resting:
                parameter.grad = None
            return parts, self._norm()

        def closure() -> Tensor:
            """Evaluate the loss again for an optimizer such as L-BFGS or SAM.

            Every call uses the step's batch and random numbers, and changes neither the buffers nor
            the log. A line search may try a point where the loss is not finite. It gets the loss of
            the whole batch, so that all ranks make the same decisions.
            """
            mark = storage.mark()
            with seeding.isolated_rng(), scratch_buffers(task):
                seeding.set_rng_state(random_state)
                parts, norm = find_gradients()
            storage.rewind(mark)
            self._clip(norm)
            loss = torch.stack([part.detach().reshape(()) for part in parts]).sum()
            return comm.all_reduce_sum(loss) / self.runtime.plan.world_size

        mark = storage.mark()
        _, norm = find_gradients()
        # Other ranks would not know to join a check that only this one has a reason for.
        is_alarmed = not self._log_norm(norm) and self.runtime.plan.world_size == 1
        problem = guard.check(may_skip=True) if guard.allowed_skips or is_alarmed else None
        if problem:
            logger.warning("%s Skipping that step.", problem)
            for buffer, before in zip(task.buffers(), buffers, strict=True):
                buffer.copy_(before)
            storage.rewind(mark)
            storage.put("skipped_steps", guard.skipped, "latest")
        else:
            self._clip(norm)
            for optimizer in self.optimizers:
                if self.with_closure:
                    optimizer.step(closure)  # type: ignore[arg-type]
                elif self.is_scaled or not self.on_cpu:
                    self.scaler.step(optimizer)
                else:
                    torch_compat.step_on_cpu(optimizer)
        self.scaler.update()
        return not problem

    def _norm(self) -> Tensor:
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        gradients = gradients or [torch.zeros((), device=self.runtime.device)]
        is_sharded = self.placement.sharded
        norms = torch_compat.foreach_norm(list(map(local, gradients)) if is_sharded else gradients)
        norm: Tensor = torch.linalg.vector_norm(torch.stack(norms).float())
        return comm.all_reduce_sum(norm.square()).sqrt() if is_sharded else norm

    def _log_norm(self, norm: Tensor) -> bool:
        """Log and watch the gradient norm. Return False if it is known not to be finite.

        With float16, the scaler handles an overflow by skipping the update and halving its scale,
        so the guard must not stop the run. If gradients are still not finite below a loss scale of
        2^-14, the cause is not overflow, so the guard gets the real norm.
        """
        weight = norm.isfinite() if self.is_scaled else 1
        self.storage.put(f"grad_norm{self.suffix}", norm, weight=weight)
        if self.is_scaled:
            norm = torch.where(self.scaler.scale(torch.ones_like(norm)) < _LOWEST_SCALE, norm, 0.0)
        return self.storage.watch(f"the gradient norm{self.suffix}", norm)

    def _clip(self, norm: Tensor) -> None:
        if self.clip and (not self.on_cpu or norm.item() > self.clip):
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)

    def _accumulate(
        self, chunks: list[Chunk], enter_chunk: EnterChunk, stopped: list[Tensor]
    ) -> list[Tensor]:
        """Leave the whole batch's gradient in `.grad`, and return each chunk's part of the loss."""
        for parameter in self.parameters:
            parameter.grad = None
        # Freezing a parameter spares its backward pass. But FSDP keeps its own record of what is
        # trainable, and a loss needs at least one trainable parameter. In those cases the gradients
        # of `stopped` are computed and then dropped.
        can_spare = stopped and not self.placement.sharded and set(self.parameters) - set(stopped)
        frozen = self.frozen.union(stopped) if can_spare else self.frozen
        switched_off = [p.requires_grad_(False) for p in frozen if p.requires_grad]
        parts = []
        weight = 0.0
        for part, terms, split in self.losses(chunks, enter_chunk):
            self._backward(part, split)
            parts.append(part)
            count = split.denominator if split else 1
            if split and count:
                weight = float(split.weight)
            for key, term in terms.items():
                name = f"loss{self.suffix}/{key}" if key else f"loss{self.suffix}"
                self.storage.put(name, term, weight=count)
                self.storage.watch(name, term)
        if not self.forward:
            self.placement.average_gradients(self.parameters, weight)
        for parameter in switched_off:
            parameter.requires_grad_()
        return parts

    def losses(
        self, chunks: list[Chunk], enter_chunk: EnterChunk, is_trial: bool = False
    ) -> Iterator[tuple[Tensor, Terms, Split | None]]:
        """Run each chunk forward. The caller runs it backward before it asks for the next.

        In a trial, the gradients are not going to be synced.

        Yields:
            The chunk's weighted part of the loss, its terms with their total, and the `Split`,
                which is None if the chunk is the whole batch.
        """
        placement = self.placement
        plan = self.runtime.plan
        split = None
        forward: Any = None if is_trial else self.forward
        if len(chunks) > 1 or comm.get_world_size() > 1:
            split = Split(
                placement.task, plan, self.phase, chunks, enter_chunk, self._defers and not is_trial
            )
        for index, (batch, count) in enumerate(chunks):
            enter_chunk(index)
            self.storage.weight = count
            gathers = comm.gathers_with_grad
            # FSDP syncs every chunk, since keeping whole gradients would use the memory it saves.
            waits = forward and index < len(chunks) - 1 and not placement.sharded
            try:
                with (
                    forward.no_sync() if waits else nullcontext(),
                    self.runtime.autocast(),
                    placement.kernels(),
                    placement.layout_watch(),
                    split.scope(index) if split else nullcontext(),
                ):
                    result = forward(self.phase.loss, batch) if forward else self.phase.loss(batch)
            except ValueError as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                raise UserError(
                    f"BatchNorm cannot train on one value, and got a chunk of {count} sample(s): "
                    f"SOLVER.IMS_PER_BATCH {plan.batch_size} is split over {plan.world_size} "
                    f"process(es) and SOLVER.ACCUMULATION_STEPS {plan.accumulation_steps}. Raise "
                    "the first, or lower the others."
                ) from error
            if comm.gathers_with_grad != gathers and plan.accumulation_steps > 1:
                raise UserError(
                    "The loss gathers its batch from all processes, but SOLVER.ACCUMULATION_STEPS "
                    "would let it see only a chunk of it at a time. Set that to 1, or compute the "
                    "loss in a toolkit.tasks.Criterion, which is given the whole batch."
                )
            if not (is_trial or self._terms_were_checked):
                self._terms_were_checked = True
                if not (split and split.kept):  # A criterion's weights hide the terms' origins.
                    _warn_of_untrained_terms(result)
            terms = split.finish(terms_of(result)) if split else terms_of(result)
            total = total_of(terms)
            yield total * split.weight if split else total, terms | {TOTAL: total}, split
        self.storage.weight = 1

    def _backward(self, loss: Tensor, split: Split | None) -> None:
        inputs = None
        if self.recorded and not self.placement.sharded:
            inputs = [p for p in self.parameters if p.requires_grad]
            inputs += split.leaves if split else []
        trains = loss.requires_grad and inputs != []
        try:
            if trains:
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
        if not trains or (inputs and not split and all(p.grad is None for p in inputs)):
            raise UserError(
                f"At step {self.storage.iter}, loss{self.suffix} depends on no trained parameter. "
                "Look for a detach() or no_grad(); for a loss of zero, return outputs.sum() * 0."
            )


def _warn_of_untrained_terms(result: Loss) -> None:
    """Warn about terms that have a gradient but are not part of the loss's own total.

    The author of `{"loss": a, "extra": b}` may expect `a + b` to be trained, but only `a` is.
    """
    key = total_key(result) if isinstance(result, Mapping) else None
    if not key:
        return
    terms = terms_of(result)
    reached = graph_of(terms[TOTAL]) | {None}
    if left_out := [name for name, term in terms.items() if term.grad_fn not in reached]:
        log_caveat(
            f"The loss has an entry {key!r}, which is taken as its total. {', '.join(left_out)} is "
            f"no part of it, so is only logged. To train on the sum of all entries, rename "
            f"{key!r}."
        )
