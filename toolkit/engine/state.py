"""A run's whole state: saving it when that is due, and restoring it."""

import math
import time
from dataclasses import dataclass

import torch

from toolkit.checkpoint.checkpointer import Checkpointer
from toolkit.checkpoint.snapshot import check_storable, snapshot
from toolkit.config import lengths, reads
from toolkit.runs.folder import BEST, FINAL, periodic_name
from toolkit.utils import (
    CheckpointState,
    State,
    UserError,
    comm,
    map_tensors,
    seeding,
    signals,
    tensors_in,
)

from .job import Job
from .loop import HookBase, TrainingLoop
from .resume import report_differences
from .validation import Validation
from .weights import task_state
from .writers.reporter import Reporter

_CHECK_PERIOD_S = 1.0


@dataclass
class TrainingState:
    """Saves and restores a run. Every rank must make the same calls.

    Beside the task's weights, a checkpoint has the state that all ranks share under `trainer`, and
    each rank's own under `trainer.ranks`.

    Attributes:
        environment: what the run's exact results depend on, besides its config.
        digests: the digests of the frozen parameters that checkpoints may leave out.
    """

    loop: TrainingLoop
    validation: Validation
    reporter: Reporter
    job: Job
    checkpointer: Checkpointer
    environment: State
    digests: dict[str, str]

    def __post_init__(self) -> None:
        period = self.loop.cfg.SOLVER.CHECKPOINT_PERIOD
        self._seconds = lengths.seconds(period)
        self._steps = 0
        if self._seconds is None:
            self._steps = self.loop.timeline.period(period, "SOLVER.CHECKPOINT_PERIOD")
        self._last_save = self._last_check = time.monotonic()
        self._vote = comm.StepVote()

    def _shared(self, whole: bool = True) -> CheckpointState:
        loop = self.loop
        ema = loop.scorer.ema
        state = task_state(loop.task, self.digests, whole)
        if ema:
            state["ema"] = state["model"] | ema.averages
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

    def _own(self) -> State:
        loop = self.loop
        states = {}
        on_device = {}
        for name, hook in _by_name(loop.hooks).items():
            if state := hook.state_dict():
                states[name] = state
                on_device[name] = [not tensor.is_cpu for tensor in tensors_in(state)]
        return {
            "keys_read": sorted(reads.read_so_far(loop.cfg)),
            "rng": seeding.get_rng_state(),
            "loader": loop.loader.state_dict(),
            "hooks": states,
            "hooks_on_device": on_device,
        }

    def restore(self, state: CheckpointState) -> None:
        """Load all but the task's weights, which were loaded before the task was placed."""
        loop = self.loop
        shared = state["trainer"]
        loop.optimization.load_state_dict(shared)
        loop.storage.load_state_dict(shared["events"])
        self.validation.load_state_dict(shared["validation"])
        if loop.scorer.ema:
            loop.scorer.ema.load(state["ema"], shared["ema_updates"])
        loop.stopped_early = shared["stopped_early"]
        loop.steps_done = state["iteration"] + 1
        if loop.has_steps_left:
            report_differences(shared["environment"], self.environment)
        goes_on = loop.has_steps_left and not self.validation.pending
        loop.move_to(loop.steps_done if goes_on else loop.steps_done - 1)

        ranks = shared["ranks"]
        rank = comm.get_rank()
        own = ranks[rank if rank < len(ranks) else 0]
        reads.mark_read(loop.cfg, own["keys_read"])
        # With another number of ranks, two of them could continue with the same random numbers.
        if len(ranks) == comm.get_world_size():
            loop.resumed_rng = own["rng"]
        loop.loader.load_state_dict(own["loader"])
        hooks = _by_name(loop.hooks)
        for name, saved in own["hooks"].items():
            if name not in hooks:
                raise UserError(
                    f"The checkpoint holds the state of a hook {name}, which this run lacks."
                )
            hooks[name].load_state_dict(_placed(saved, own["hooks_on_device"][name], loop.device))

    def check(self) -> None:
        """Raise UserError now for any state that a checkpoint could not load again."""
        check_storable(self._shared() | self._own())

    def save_if_due(self, validated: bool) -> bool:
        """Save at a new best, periodically, at the end and on a signal. Return whether to stop."""
        loop = self.loop
        now = time.monotonic()
        if now - self._last_check > _CHECK_PERIOD_S:
            self._last_check = now
            self.job.check()
        is_last = loop.is_last_step
        is_due = loop.ends_period(self._steps)
        signalled, overdue = self._vote.any_rank(
            signals.stop_requested(),
            now - self._last_save >= (self._seconds or math.inf),
            now=is_last or is_due or validated,
        )
        # The best checkpoint comes first, so that no later one refers to a best that is missing.
        names = [BEST] if self.validation.is_best else []
        if overdue or is_due or (signalled and not is_last):
            names.append(periodic_name(loop.iter))
            self._last_save = now
        if is_last:
            names.append(FINAL)
        if names:
            self.save(names, loop.cfg.CHECKPOINT.BACKGROUND and not (signalled or is_last))
        return signalled

    def save_changed_weights(self) -> None:
        """Make the task's present weights the final ones, and keep the last step's for a resume."""
        if comm.is_main_process():
            self.checkpointer.reopen(self.loop.iter)
        self.save([FINAL], continue_from=periodic_name(self.loop.iter))

    def save(self, names: list[str], background: bool = False, continue_from: str = "") -> None:
        """Save under each name, in order. The best and the final checkpoint are single files."""
        loop = self.loop
        self.job.check()
        loop.check()
        loop.optimization.guard.check_weights(loop.task)
        self.reporter.call("flush")
        # One snapshot serves all names, unless the periodic checkpoint has other contents.
        alike = not (self.checkpointer.sharded or loop.cfg.CHECKPOINT.SKIP_FROZEN)
        for group in [names] if alike else [[name] for name in names]:
            # A slow disk is not a hang, so the other ranks wait for rank 0 without a timeout.
            self.checkpointer.wait()
            comm.wait_for_all()
            ranks = comm.all_gather(snapshot(self._own()))
            state = self._shared(whole=alike or group[0] in (BEST, FINAL))
            state["trainer"]["ranks"] = ranks
            if continue_from:
                state["continue_from"] = continue_from
            self.checkpointer.save(state, group, background)
        comm.wait_for_all()


def _by_name(hooks: list[HookBase]) -> dict[str, HookBase]:
    """Name the hooks: `toolkit.Name` for a built-in one, and `Name#2` for a class's second."""
    names = []
    named = {}
    for hook in hooks:
        name = type(hook).__name__
        if hook.__module__.startswith("toolkit."):
            name = f"toolkit.{name}"
        names.append(name)
        named[f"{name}#{names.count(name)}".removesuffix("#1")] = hook
    return named


def _placed(state: State, on_device: list[bool], device: torch.device) -> State:
    flags = iter(on_device)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state)
