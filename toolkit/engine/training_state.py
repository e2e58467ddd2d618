"""A trainer's whole state, to and from checkpoints."""

import collections
import logging
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.checkpoint.checkpointer import BEST, FINAL, Checkpointer
from toolkit.checkpoint.files import FORMAT_VERSION
from toolkit.checkpoint.snapshot import check_storable, snapshot
from toolkit.config.node import to_plain
from toolkit.utils import UserError, comm, seeding
from toolkit.utils.file_io import atomic_write
from toolkit.utils.run_status import METRICS
from toolkit.utils.tree import map_tensors

from . import run_folder
from .hooks.base import HookBase
from .resume import Origin, folder_of, report_differences
from .state import task_state

if TYPE_CHECKING:
    from .trainer import DefaultTrainer

logger = logging.getLogger(__name__)


class TrainingState:
    """Saves and restores a trainer. Every rank must make the same calls.

    Args:
        circumstances: what the run's bits depend on besides its config.
        frozen: digests of the parameters that periodic checkpoints leave out.
    """

    def __init__(
        self,
        trainer: "DefaultTrainer",
        checkpointer: Checkpointer,
        circumstances: Mapping[str, Any],
        frozen: Mapping[str, str],
    ) -> None:
        self.trainer, self.checkpointer = trainer, checkpointer
        self.circumstances, self.frozen = dict(circumstances), frozen
        self.steps_saved = 0

    def _shared(self, frozen: Mapping[str, str]) -> dict[str, Any]:
        """What is the same on all ranks."""
        trainer = self.trainer
        return {
            "format_version": FORMAT_VERSION,
            "iteration": trainer.iter,
            **task_state(trainer.task, trainer._ema.averages if trainer._ema else None, frozen),
            "config": to_plain(trainer.cfg),
            "info": trainer.task.info,
            "trainer": {
                **trainer._optimization.state_dict(),
                "events": trainer._storage.state_dict(),
                "validation_pending": trainer._validation_pending,
                "stopped_early": trainer._stopped_early,
                "circumstances": self.circumstances,
            },
        }

    def _own(self) -> dict[str, Any]:
        hooks = {name: hook.state_dict() for name, hook in _by_name(self.trainer.hooks).items()}
        return {
            "rng": seeding.get_rng_state(),
            "loader": self.trainer._loader.state_dict(),
            "hooks": {name: state for name, state in hooks.items() if state},
            "hooks_on_device": {name: _placement(state) for name, state in hooks.items() if state},
        }

    def check(self) -> None:
        """Refuse now any state that a checkpoint could not load again."""
        check_storable(self._shared({}) | self._own())

    def save(self, names: Sequence[str], background: bool = False) -> None:
        """Save under each name, in order. The best and the final checkpoint are always whole."""
        trainer = self.trainer
        trainer._timer.settle()
        trainer._optimization.check()
        trainer._optimization.guard.check_weights(trainer.task, trainer.iter)
        trainer._writers.flush()
        reduced = bool(self.frozen) or trainer._parallel.sharded
        for group in [[name] for name in names] if reduced else [names]:
            self.checkpointer.wait()
            self._save(group, reduced and group[0] not in (BEST, FINAL), background)
        self.steps_saved = trainer.iter + 1

    def _save(self, names: Sequence[str], reduced: bool, background: bool) -> None:
        sharded = self.trainer._parallel.sharded
        shards: list[torch.Tensor] | None = [] if reduced and sharded else None
        ranks = comm.all_gather(snapshot(self._own()))
        state = self._shared(self.frozen if reduced else {})
        if sharded or comm.is_main_process():
            state = snapshot(state, shards)
        state["trainer"]["ranks"] = ranks
        if shards is not None:
            self.checkpointer.save_sharded(state, shards, names[0])
        else:
            self.checkpointer.save(state, names, background)

    def restore(self, origin: Origin) -> None:
        """Load all but the task's weights, which go in before it is wrapped."""
        trainer, saved = self.trainer, origin.state["trainer"]
        report_differences(saved["circumstances"], self.circumstances)
        trainer._optimization.load_state_dict(saved)
        if trainer._ema:
            trainer._ema.load_averages(origin.state["ema"])
        trainer._storage.load_state_dict(saved["events"])
        trainer._move_to(origin.state["iteration"])
        trainer.steps_done = trainer.iter + 1
        self.steps_saved = 0 if origin.branched else trainer.steps_done
        trainer._validation_pending = saved["validation_pending"]
        trainer._stopped_early = saved["stopped_early"]
        same_ranks = len(saved["ranks"]) == comm.get_world_size()
        own = saved["ranks"][comm.get_rank() if comm.get_rank() < len(saved["ranks"]) else 0]
        trainer._loader.load_state_dict(own["loader"])
        hooks = _by_name(trainer.hooks)
        for name, state in own["hooks"].items():
            if name not in hooks:
                raise UserError(
                    f"{origin.path} holds the state of a hook {name}, which this run lacks."
                )
            hooks[name].load_state_dict(
                _placed(state, own["hooks_on_device"][name], trainer.device)
            )
        trainer._resumed_rng = own["rng"] if same_ranks else None

    def adopt_history(self, origin: Origin) -> None:
        """Give a branch its parent's metrics so far, and its best weights if they still exist."""
        trainer, parent = self.trainer, folder_of(origin)
        best = trainer._validation.best if trainer._validation else {}

        def copy() -> bool:
            if parent is None:
                return False
            names = [METRICS] if (parent / METRICS).exists() else []
            if best and (parent / BEST).exists():
                same = read_checkpoint(parent / BEST)["iteration"] == best["iteration"]
                names += [BEST] if same else []
            for name in names:
                with (
                    (parent / name).open("rb") as old,
                    atomic_write(trainer.output_dir / name) as new,
                ):
                    shutil.copyfileobj(old, new)
            return BEST in names

        if not comm.decided_by_main(copy) and trainer._validation and best:
            logger.warning(
                "The best weights up to %s are gone; the branch finds its own.", origin.path
            )
            trainer._validation.best = {}

    def write_status(self, state: str, **details: Any) -> None:
        if comm.is_main_process():
            trainer = self.trainer
            progress = {"steps_saved": self.steps_saved, "max_iter": trainer.max_iter}
            run_folder.write_status(trainer.output_dir, state, **progress, **details)


def _placement(state: Any) -> list[bool]:
    """For each tensor in `state`, whether it is on an accelerator."""
    flags: list[bool] = []
    map_tensors(lambda tensor: flags.append(not tensor.is_cpu), state)
    return flags


def _placed(state: Any, placement: list[bool], device: torch.device) -> Any:
    flags = iter(placement)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state)


def _by_name(hooks: Sequence[HookBase]) -> dict[str, HookBase]:
    """Hooks by class name, with `toolkit.` before our own. A second one of a class is `Name#2`."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for hook in hooks:
        name = "toolkit." * type(hook).__module__.startswith("toolkit.") + type(hook).__name__
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = hook
    return named
