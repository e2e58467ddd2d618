"""The hook interface."""

from typing import Any

from toolkit.config import Length
from toolkit.engine.protocol import Trainer
from toolkit.tasks.task import Results
from toolkit.utils import Registry

HOOK_REGISTRY = Registry("hook")
"""The subclasses of `HookBase` that the config key `HOOKS` can name."""


class HookBase:
    """The base class of hooks: code that the trainer calls at fixed moments of training.

    Override the methods that you need. Every rank calls them, in this order:

        load_state_dict()                       # on resume
        before_train()                          # at every start
        for each step:
            before_epoch()                      # if an epoch begins; not repeated on resume
            before_step()
            for each phase:
                after_backward()                # gradients are synced, unscaled, unclipped
            after_step()
            after_epoch()                       # if an epoch or the run ends
            after_eval(results)                 # if the step is validated
            state_dict()                        # if the step is saved
        after_train()                           # only when the run is complete

    At each moment, the hooks are called in the order of their list. For a run to resume exactly, a
    hook must return everything that it remembers between calls from `state_dict`.

    Attributes:
        trainer: the trainer, with `model`, `iter`, `batch`, `log` and more; see `TrainingLoop`. It
            is set after `__init__`, and before any other method is called.
    """

    trainer: Trainer

    def before_train(self) -> None:
        """Called once at every start, including a resume, before the first step."""

    def before_epoch(self) -> None:
        """Called before an epoch's first step. A resume within an epoch does not repeat it."""

    def before_step(self) -> None:
        """Called once the step's data is loaded and its learning rates are set.

        A hook may replace `trainer.chunks` here, or `trainer.batch` if the step has one chunk.
        """

    def after_backward(self) -> None:
        """Called in each phase, after all backward passes and before the optimizers step.

        The gradients are summed over chunks, averaged over ranks and unscaled, but not clipped.
        `trainer.phase` names the phase. An optimizer with a closure causes one more call for each
        evaluation of the closure.
        """

    def after_step(self) -> None:
        """Called after all phases of a step. `trainer.stepped_phases` lists those that updated."""

    def after_epoch(self) -> None:
        """Called after the last step of an epoch or of the run, before that step is validated."""

    def after_eval(self, results: Results) -> None:
        """Called after each validation, including the one before training of `TEST.EVAL_FIRST`.

        Args:
            results: the metrics by dataset name. They are the same on every rank.
        """

    def after_train(self) -> None:
        """Called after the final evaluation. It is not called if the run is stopped or fails.

        If the run has validation data, the model holds the best weights by now, not the last.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return what the hook must remember on resume, as tensors and plain Python values.

        Each rank's state is saved, under the name of the hook's class. A run cannot resume if its
        checkpoint has state for a class that is no longer among the hooks. A value that a
        checkpoint could not load again is refused with a `UserError`.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. It is not called if the saved state was empty.

        Tensors that were on an accelerator come back on the trainer's device.
        """

    def every(self, period: Length) -> bool:
        """Return whether the current step ends a period, or is the run's last step.

        Args:
            period: a number of steps such as `500`, of epochs such as `"2ep"`, or a share of the
                run such as `"10%"`. With 0, only the last step counts.

        Raises:
            UserError: if `period` is invalid, or is in epochs and the data's size is unknown.
        """
        steps = self.trainer.timeline.period(period, f"The period of {type(self).__name__}")
        return self.trainer.is_last_step or (steps > 0 and (self.trainer.iter + 1) % steps == 0)


class FinishingHook(HookBase):
    """A hook for validating, logging or saving, which must follow every hook's `after_epoch`."""

    def finish_step(self) -> None:
        """Called last in a step. It may raise Preempted if a resumed run can repeat the work."""

    def finish_interrupted(self) -> None:
        """Called if any hook's `finish_step` raised Preempted."""
