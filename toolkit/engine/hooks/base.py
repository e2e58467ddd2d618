"""The hook interface."""

from typing import Any

from toolkit.config import Length
from toolkit.engine.protocol import Trainer
from toolkit.tasks.task import Results
from toolkit.utils import Registry

HOOK_REGISTRY = Registry("hook")
"""Subclasses of `HookBase`, for the `HOOKS` list."""


class HookBase:
    """Code that runs at fixed moments of training, on every rank:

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

    Whatever a hook remembers between calls belongs in `state_dict`, as tensors and plain Python
    values. Each rank's is saved.
    """

    trainer: Trainer

    def before_train(self) -> None: ...

    def before_epoch(self) -> None: ...

    def before_step(self) -> None: ...

    def after_backward(self) -> None: ...

    def after_step(self) -> None: ...

    def after_epoch(self) -> None: ...

    def after_eval(self, results: Results) -> None: ...

    def after_train(self) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def every(self, period: Length) -> bool:
        """Whether the current step ends a period (`500`, `2ep`, `10%`; 0 is never) or the run."""
        steps = self.trainer.timeline.period(period, f"The period of {type(self).__name__}")
        return self.trainer.is_last_step or (steps > 0 and (self.trainer.iter + 1) % steps == 0)


class FinishingHook(HookBase):
    """For validation, the writers and saving, which must follow every hook's `after_epoch`."""

    def finish_step(self) -> None:
        """It may raise Preempted, if a resumed run can make up for the call."""

    def finish_interrupted(self) -> None:
        """Called if any hook's `finish_step` raised Preempted."""
