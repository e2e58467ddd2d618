"""Saving a run's whole state to a checkpoint, and restoring it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from toolkit.checkpoint.checkpointer import BEST, FINAL, Checkpointer
from toolkit.checkpoint.gathering import write_gathered
from toolkit.checkpoint.migrations import FORMAT_VERSION
from toolkit.checkpoint.snapshot import check_storable, snapshot
from toolkit.config.node import CfgNode
from toolkit.config.section import to_plain
from toolkit.engine.parallel.placement import Placement
from toolkit.engine.progress import Progress
from toolkit.tasks import Task
from toolkit.utils import comm

from .resume import ResumePoint, report_differences
from .task_weights import task_state


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Part(NamedTuple):
    """One piece of a run's state besides the task's weights, such as the optimizers' state.

    Attributes:
        name: the part's key under `trainer` in a checkpoint. If it is None, the part's own keys are
            stored there directly.
        holder: the object that has the state.
        per_rank: whether each rank's state is kept, under `trainer.ranks`. Otherwise all ranks load
            the state of rank 0.
    """

    name: str | None
    holder: Stateful
    per_rank: bool = False


class TrainingState:
    """Saves and restores a task and a list of parts. Every rank must make the same calls.

    Attributes:
        circumstances: what the run's exact results depend on, besides its config.
        frozen: digests of the parameters that periodic checkpoints leave out.
        averages: the model's live moving averages, if it has any.
    """

    def __init__(
        self,
        placement: Placement,
        progress: Progress,
        parts: Sequence[Part],
        checkpointer: Checkpointer,
        circumstances: Mapping[str, Any],
        frozen: Mapping[str, str],
        averages: Mapping[str, torch.Tensor] | None,
    ) -> None:
        self.placement, self.progress, self.parts = placement, progress, parts
        self.checkpointer, self.circumstances = checkpointer, dict(circumstances)
        self.frozen, self.averages = frozen, averages

    def _collect(self, per_rank: bool) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for name, holder, _ in (part for part in self.parts if part.per_rank == per_rank):
            state |= {name: holder.state_dict()} if name else holder.state_dict()
        return state

    def _shared(self, frozen: Mapping[str, str]) -> dict[str, Any]:
        trainer = self._collect(per_rank=False) | {"circumstances": self.circumstances}
        task = self.placement.task
        weights = task_state(task, self.averages, frozen)
        return _header(task, self.placement.runtime.cfg) | weights | {"trainer": trainer}

    def check(self) -> None:
        """Raise UserError now for any state that a checkpoint could not load again."""
        check_storable(self._shared({}) | self._collect(per_rank=True))

    def save(self, names: Sequence[str], background: bool = False) -> None:
        """Save under each name, in order.

        The best and the final checkpoint are always single files that include the frozen weights.
        """
        reduced = bool(self.frozen) or self.placement.sharded
        for group in [[name] for name in names] if reduced else [names]:
            self.checkpointer.wait()
            self._save(group, reduced and group[0] not in (BEST, FINAL), background)
        self.progress.steps_saved = self.progress.iter + 1

    def _save(self, names: Sequence[str], reduced: bool, background: bool) -> None:
        ranks = comm.all_gather(snapshot(self._collect(per_rank=True)))
        state = self._shared(self.frozen if reduced else {})
        if self.placement.sharded:
            state["trainer"]["ranks"] = ranks
            self.checkpointer.save_sharded(state, names[0])
        elif comm.is_main_process():
            state = snapshot(state)
            state["trainer"]["ranks"] = ranks
            self.checkpointer.save(state, names, background)

    def restore(self, start: ResumePoint) -> None:
        """Load the parts. The task's weights are not loaded here, but before the task is placed."""
        shared, progress, rank = start.state["trainer"], self.progress, comm.get_rank()
        report_differences(shared["circumstances"], self.circumstances)
        progress.iter = start.state["iteration"]
        progress.steps_done = progress.iter + 1
        progress.steps_saved = 0 if start.branched else progress.steps_done
        own = shared["ranks"][rank if rank < len(shared["ranks"]) else 0]
        if len(shared["ranks"]) != comm.get_world_size():
            # The number of ranks has changed. Drop the saved generators, or two ranks could
            # continue with the same random numbers.
            own = own | {"rng": {}}
        for name, holder, per_rank in self.parts:
            state = own if per_rank else shared
            holder.load_state_dict(state[name] if name else state)


def _header(task: Task, cfg: CfgNode) -> dict[str, Any]:
    described = {"config": to_plain(cfg), "info": task.info}
    return {"format_version": FORMAT_VERSION, "iteration": task.step, **described}


def save_task(task: Task, path: str | os.PathLike[str]) -> None:
    """Write a task's weights, config and `info` to a checkpoint, for a loop of your own.

    `load_task`, evaluation and prediction accept the file. A run cannot resume from it, because it
    has no optimizer state. Every rank must call this function, and rank 0 writes.

    Args:
        task: the task, which may be sharded with FSDP.
        path: the file to write. It is replaced atomically.

    Raises:
        UserError: if the task's state holds a value that a checkpoint could not load again.
        RunError: if the file cannot be written.
    """
    state = _header(task, task.cfg) | task_state(task, None, {})
    write_gathered(Path(path), snapshot(state, lambda tensor, name: tensor))
