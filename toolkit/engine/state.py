"""A run's whole state: saving it when that is due, and restoring it."""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from toolkit.checkpoint.checkpointer import Checkpointer, periodic_name
from toolkit.checkpoint.snapshot import check_storable, snapshot
from toolkit.config import lengths, reads
from toolkit.runs.folder import BEST, FINAL
from toolkit.utils import UserError, comm, seeding, signals
from toolkit.utils.tree import map_tensors, tensors_in

from .job import Job
from .loop import HookBase, TrainingLoop
from .resume import CONTINUE_FROM, report_differences
from .validation import Validation
from .weights import Checkpoint, task_state
from .writers.reporter import Reporter


class TrainingState:
    """Saves and restores a run. Every rank must make the same calls.

    Beside the task's weights, a checkpoint has the state that all ranks share under `trainer`, and
    each rank's own under `trainer.ranks`.

    Args:
        environment: what the run's exact results depend on, besides its config.
        digests: the digests of the frozen parameters that checkpoints may leave out.
    """

    def __init__(
        self,
        loop: TrainingLoop,
        validation: Validation,
        reporter: Reporter,
        job: Job,
        checkpointer: Checkpointer,
        environment: dict[str, Any],
        digests: Mapping[str, str],
    ) -> None:
        self.loop, self.validation, self.reporter = loop, validation, reporter
        self.job, self.checkpointer = job, checkpointer
        self.environment, self.digests = environment, digests
        self.has_saved_final = False
        period = loop.cfg.SOLVER.CHECKPOINT_PERIOD
        self._seconds = lengths.seconds(period)
        is_timed = self._seconds is not None
        self._steps = 0 if is_timed else loop.timeline.period(period, "SOLVER.CHECKPOINT_PERIOD")
        self._last_save = time.monotonic()
        self._vote = comm.StepVote()

    def _shared(self, whole: bool = True) -> dict[str, Any]:
        loop, ema = self.loop, self.loop.scorer.ema
        state = task_state(loop.task, ema.averages if ema else None, self.digests, whole)
        state["trainer"] = {
            "data": loop.task.splits.state_dict(),
            **loop.optimization.state_dict(),
            "events": loop.storage.state_dict(),
            "stopped_early": loop.stopped_early,
            "ema_updates": ema.updates if ema else 0,
            "validation": self.validation.state_dict(),
            "environment": self.environment,
        }
        return state

    def _own(self) -> dict[str, Any]:
        loop = self.loop
        states = {name: hook.state_dict() for name, hook in _by_name(loop.hooks).items()}
        states = {name: state for name, state in states.items() if state}
        return {
            "keys_read": sorted(reads.read_so_far(loop.cfg)),
            "rng": seeding.get_rng_state(),
            "loader": loop.loader.state_dict(),
            "hooks": states,
            "hooks_on_device": {name: _on_device(state) for name, state in states.items()},
        }

    def restore(self, start: Checkpoint) -> None:
        """Load all but the task's weights, which were loaded before the task was placed."""
        loop, shared = self.loop, start.state["trainer"]
        loop.optimization.load_state_dict(shared)
        loop.storage.load_state_dict(shared["events"])
        self.validation.load_state_dict(shared["validation"])
        if loop.scorer.ema:
            loop.scorer.ema.load(start.state["ema"], shared["ema_updates"])
        loop.stopped_early = shared["stopped_early"]
        loop.steps_done = start.state["iteration"] + 1
        if loop.has_steps_left:
            report_differences(shared["environment"], self.environment)
        goes_on = loop.has_steps_left and not self.validation.pending
        loop.move_to(loop.steps_done if goes_on else loop.steps_done - 1)

        ranks, rank = shared["ranks"], comm.get_rank()
        own = ranks[rank if rank < len(ranks) else 0]
        reads.mark_read(loop.cfg, own["keys_read"])
        # With another number of ranks, two of them could continue with the same random numbers.
        if len(ranks) == comm.get_world_size():
            loop.resumed_rng = own["rng"]
        loop.loader.load_state_dict(own["loader"])
        hooks = _by_name(loop.hooks)
        for name, state in own["hooks"].items():
            if name not in hooks:
                raise UserError(
                    f"The checkpoint holds the state of a hook {name}, which this run lacks."
                )
            hooks[name].load_state_dict(_placed(state, own["hooks_on_device"][name], loop.device))

    def check(self) -> None:
        """Raise UserError now for any state that a checkpoint could not load again."""
        check_storable(self._shared() | self._own())

    def save_if_due(self, validated: bool) -> bool:
        """Save at a new best, periodically, at the end and on a signal. Return whether to stop."""
        loop = self.loop
        self.job.check_now_and_then()
        is_last, is_due = loop.is_last_step, loop.ends_period(self._steps)
        waited = time.monotonic() - self._last_save
        signalled, overdue = self._vote.any_rank(
            signals.stop_requested(),
            bool(self._seconds and waited >= self._seconds),
            now=is_last or is_due or validated,
        )
        # The best checkpoint comes first, so that no later one refers to a best that is missing.
        names = [BEST] if self.validation.is_best else []
        if overdue or is_due or (signalled and not is_last):
            names.append(periodic_name(loop.iter))
            self._last_save = time.monotonic()
        if is_last:
            names.append(FINAL)
        if names:
            self.save(names, loop.cfg.CHECKPOINT.BACKGROUND and not (signalled or is_last))
        return signalled

    def save_changed_weights(self) -> None:
        """Make the task's present weights the final ones, and keep the last step's for a resume."""
        self.checkpointer.reopen(self.loop.iter)
        self.save([FINAL], continue_from=periodic_name(self.loop.iter))

    def save(self, names: Sequence[str], background: bool = False, continue_from: str = "") -> None:
        """Save under each name, in order. The best and the final checkpoint are single files."""
        loop = self.loop
        self.job.check()
        loop.check()
        loop.optimization.guard.check_weights(loop.task)
        self.reporter.call("flush")
        # A slow disk is not a hang, so the other ranks wait for rank 0 to write without a timeout.
        self.checkpointer.wait()
        comm.wait_for_all()
        sharded = loop.optimization.placement.sharded
        # One snapshot serves all names, unless the periodic checkpoint has other contents.
        alike = not (sharded or loop.cfg.CHECKPOINT.SKIP_FROZEN)
        for group in [names] if alike else [[name] for name in names]:
            self.checkpointer.wait()
            ranks = comm.all_gather(snapshot(self._own()))
            state = self._shared(whole=alike or group[0] in (BEST, FINAL))
            state["trainer"]["ranks"] = ranks
            if continue_from:
                state[CONTINUE_FROM] = continue_from
            if sharded:
                self.checkpointer.save_sharded(state, group[0])
            elif comm.is_main_process():
                self.checkpointer.save(snapshot(state, copies_all=background), group, background)
        steps = loop.steps_done
        self.checkpointer.when_written(lambda: self.job.saved(steps))
        comm.wait_for_all()
        self.has_saved_final = FINAL in names


def _by_name(hooks: Sequence[HookBase]) -> dict[str, HookBase]:
    """Name the hooks: `toolkit.Name` for a built-in one, and `Name#2` for a class's second."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        if type(hook).__module__.startswith("toolkit."):
            name = f"toolkit.{name}"
        counts[name] += 1
        named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = hook
    return named


def _on_device(state: Any) -> list[bool]:
    """For each tensor in `state`, return whether it is on an accelerator."""
    return [not tensor.is_cpu for tensor in tensors_in(state)]


def _placed(state: Any, on_device: list[bool], device: torch.device) -> Any:
    flags = iter(on_device)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state)
