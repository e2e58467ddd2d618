"""`MODEL.CAPTURE`: replaying a step's phases as one CUDA graph."""

import gc
import operator
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from toolkit.data import Chunk
from toolkit.utils import device, logger, map_leaves, map_tensors, seeding, tensors_in

from .phase import Calls, PhaseRunner

Step = Callable[[list[Chunk]], None]

_PATIENCE = 8  # So many changes are borne, and one more for every twenty replays.
_ROUNDING = 0.01  # Without deterministic kernels, two steps may differ by this share of a step.
# The toolkit itself changes these attributes of a task.
_UNWATCHED = "step", "rows", "outputs", "_evaluators", "_mean_loss"
_MAX_DEPTH = 4
_MAX_BYTES = 1 << 16  # A larger container holds data, and would be slow to watch.


def start_capture(
    runners: list[PhaseRunner], optimizers: list[Optimizer], after_backward: Calls
) -> "Capture | None":
    """Return a `Capture` if the run's settings allow one, and otherwise log the reason."""
    first = runners[0]
    runtime = first.runtime
    model = runtime.cfg.MODEL
    groups = [group for each in optimizers for group in each.param_groups]
    has_closure = any(runner.with_closure for runner in runners)
    if not device.has_graphs(runtime.device):
        reason = "the device has no graphs"
    elif runtime.plan.world_size > 1:
        reason = "it runs in several processes"
    elif first.guard.allowed_skips or first.is_scaled:
        reason = "float16 or SOLVER.SKIP_NONFINITE_STEPS may skip an update"
    elif after_backward or any(runner.phase.every > 1 for runner in runners):
        reason = "a hook has after_backward, or a phase does not run in every step"
    elif model.COMPILE and device.replays_graphs(runtime.device, model.COMPILE_MODE):
        reason = "MODEL.COMPILE_MODE has graphs of its own"
    # Only Muon and the fused kernels read the rate from the device.
    elif has_closure or not all(group.get("fused") or "ns_steps" in group for group in groups):
        reason = "an optimizer is neither muon nor a fused sgd, adam or adamw"
    else:
        return Capture(first, optimizers)
    logger.info("The step stays eager: %s", reason)
    return None


class Capture:
    """Takes steps eagerly until they repeat themselves, and from then on replays a graph.

    A graph repeats kernels on fixed memory, and runs no Python. So one eager step must first leave
    all that the task and the optimizers hold as it was. The next step is also captured, and the one
    after it, with its new batch and rates, is taken both ways and compared. If the batch's form or
    anything that they hold changes later, all this starts again.

    The rates are tensors in the eager steps too. Both ways therefore give the same bits, and a
    checkpoint need not know which way a step was taken.
    """

    patience: float = _PATIENCE
    form: object = None
    replay: Callable[[], None] | None = None
    is_proven = False

    def __init__(self, runner: PhaseRunner, optimizers: list[Optimizer]) -> None:
        self.task = runner.placement.task
        self.device = runner.runtime.device
        self.storage = runner.storage
        self.optimizers = optimizers
        self.groups = [group for each in optimizers for group in each.param_groups]
        self.rates = list(torch.zeros(len(self.groups), dtype=torch.float32, device=self.device))

    def run(self, step: Step, chunks: list[Chunk], resting: object) -> None:
        """Do what `step(chunks)` does. `resting` must change whenever other parameters train."""
        with ExitStack() as undo:
            for group, rate in zip(self.groups, self.rates, strict=True):
                undo.enter_context(patch.dict(group, lr=rate.fill_(group["lr"])))
            if self.patience < 0 or self._has_changed(chunks, resting):
                step(chunks)
            elif self.is_proven:
                self._replay(chunks)
                self.patience += 1 / 20
            else:
                self._prepare(step, chunks)

    def _give_up(self, reason: object) -> None:
        logger.info("The step stays eager: %s", reason)
        self.patience = -1
        self.replay = None

    def _has_changed(self, chunks: list[Chunk], resting: object) -> bool:
        """Return whether this step is no repetition of the last, and if so start again."""
        form = map_leaves(_form, lambda part: hasattr(part, "dtype"), chunks), resting
        with patch.dict(vars(self.task), dict.fromkeys(_UNWATCHED)):
            if form != self.form:
                change = "its batch changes in shape, or holds values on the host"
            elif self.state.has_changed():
                change = "Python changes an attribute of the task or a setting of an optimizer"
            else:
                return False
            self.state: _State = _State([*self.task.modules(), *self.optimizers])
        self.form = form
        self.replay = None
        self.is_proven = False
        self.patience -= 1
        if self.patience < 0:
            self._give_up(change)
        return True

    def _prepare(self, step: Step, chunks: list[Chunk]) -> None:
        """Capture the step, or else check its graph. Undo that, and take the step eagerly."""
        mark = self.storage.mark()
        state = self.state
        replayed = None
        before = state.values()
        trained = [each for each in state.tensors if each.requires_grad]
        try:
            with seeding.isolated_rng(), patch.dict(vars(self.task)):
                if self.replay:
                    self._replay(chunks)
                    replayed = state.values()
                else:
                    self._capture(step, chunks)
        except Exception as error:  # If the step itself is at fault, it will now fail again.
            self._give_up(error)
        self.storage.rewind(mark)
        for tensor, values in zip(state.tensors, before, strict=True):
            if not tensor.cpu().equal(values):
                tensor.data.copy_(values)
        for tensor in trained:  # A phase that fails leaves the others' parameters frozen.
            tensor.requires_grad_()
        step(chunks)
        if replayed:
            eager = state.values()
            limit = 0 if torch.are_deterministic_algorithms_enabled() else _ROUNDING
            self.is_proven = _distance(eager, replayed) <= limit * _distance(eager, before)
            if self.is_proven:
                logger.info("The step is now one graph, which was checked against the eager step.")
            else:
                self._give_up("its graph gives other results")

    def _capture(self, step: Step, chunks: list[Chunk]) -> None:
        def recorded() -> None:
            mark = self.storage.mark()
            step(self.inputs)
            self.logged = self.storage.since(mark)
            if self.storage.media[mark[1] :]:
                raise RuntimeError("it logs more than numbers")

        if self.state.has_generator:
            raise RuntimeError("the task has a random generator of its own")
        self.inputs = map_tensors(torch.clone, chunks)
        numbers = _next_host_numbers()
        # The callers undo both of these changes.
        del self.task.step  # A graph cannot follow the step's number, so any use must fail.
        for group in self.groups:
            group["capturable"] = True  # Adam demands this, although its fused kernel ignores it.
        try:
            self.replay = device.capture(self.device, recorded)
        except AttributeError as error:
            raise RuntimeError("it reads the task's `step` or `epoch`") from error
        if _next_host_numbers() != numbers:
            raise RuntimeError("it draws random numbers on the host")
        self.gradients = {weight: weight.grad for weight in self.task.parameters()}
        self.outputs = vars(self.task).get("outputs")

    def _replay(self, chunks: list[Chunk]) -> None:
        for fixed, given in zip(tensors_in(self.inputs), tensors_in(chunks), strict=True):
            fixed.copy_(given)
        assert self.replay
        self.replay()
        for weight, gradient in self.gradients.items():
            weight.grad = gradient
        # The next replay overwrites these values.
        if self.outputs is not None:
            vars(self.task)["outputs"] = map_tensors(torch.clone, self.outputs)
        self.storage.repeat(self.logged)


class _State:
    """All that some objects hold, down to a few levels, in a form that is quick to compare."""

    def __init__(self, found: list[Any]) -> None:
        for _ in range(_MAX_DEPTH):
            self.holders = [
                each
                for each in found
                if not isinstance(each, type | ModuleType | FunctionType | Tensor)
                and sys.getsizeof(each) < _MAX_BYTES
            ]
            self.items = gc.get_referents(*self.holders)
            found = list({id(each): each for each in found + self.items}.values())
        self.tensors = [each for each in found if isinstance(each, Tensor) and not each.is_sparse]
        generators = torch.Generator | np.random.Generator | np.random.RandomState | random.Random
        self.has_generator = any(isinstance(each, generators) for each in found)
        self.facts = self._facts()

    def _facts(self) -> list[object]:
        # A graph holds the address of a tensor on the device, but the value of one on the host.
        return [
            (each.item() if each.is_cpu and not each.ndim else each.data_ptr(), each.requires_grad)
            for each in self.tensors
        ]

    def has_changed(self) -> bool:
        items = gc.get_referents(*self.holders)
        is_same = len(items) == len(self.items) and all(map(operator.is_, items, self.items))
        return not is_same or self._facts() != self.facts

    def values(self) -> list[Tensor]:
        return [each.detach().to("cpu", copy=True) for each in self.tensors]


def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    # Masks may hold infinities, and counters must not hide a difference in the weights.
    pairs = zip(first, second, strict=True)
    gaps = [a.nan_to_num() - b.nan_to_num() for a, b in pairs if a.is_floating_point()]
    return sum(float(gap.norm()) for gap in gaps)


def _form(array: Any) -> object:
    """Describe a batch's array. A graph cannot read one on the host, so that equals no other."""
    return object() if getattr(array, "is_cpu", True) else (array.shape, array.dtype)


def _next_host_numbers() -> object:
    with seeding.isolated_rng():
        return random.random(), np.random.rand(), torch.rand(()).item()
