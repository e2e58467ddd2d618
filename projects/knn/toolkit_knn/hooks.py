"""The hook that builds the feature bank during training."""

from typing import Any

from toolkit.engine import HookBase


class BankBuilder(HookBase):
    """Builds the bank and features that the loss needs. Evaluation refreshes the bank itself."""

    def before_train(self) -> None:
        trainer = self.trainer
        task: Any = trainer.task
        with trainer.evaluating():
            if trainer.steps_done == 0 and (task.train_type != "finetune" or task.loss_uses_knn):
                task.begin_epoch(trainer.plan)
            if task.train_type == "linear":
                task.load_table(trainer.plan)

    def after_epoch(self) -> None:
        # A run that stops within an epoch keeps that epoch's bank, so that it can be extended
        # later.
        trainer = self.trainer
        task: Any = trainer.task
        whole = trainer.steps_done % (trainer.timeline.steps_per_epoch or 1) == 0
        if whole and task.train_type == "finetune" and task.loss_uses_knn:
            with trainer.evaluating():
                task.begin_epoch(trainer.plan)
