"""When the bank is built."""

from typing import Any

from toolkit.engine import HookBase


class BankBuilder(HookBase):
    """Prepares what the task's loss needs. Evaluation brings the bank up to date by itself."""

    def before_train(self) -> None:
        trainer = self.trainer
        task: Any = trainer.task
        with trainer.evaluating():
            if trainer.steps_done == 0 and (task.train_type != "finetune" or task.loss_uses_knn):
                task.begin_epoch(trainer.plan)
            if task.train_type == "linear":
                task.load_table(trainer.plan)

    def after_epoch(self) -> None:
        # A run that ends inside an epoch keeps that epoch's bank, in case it is made longer.
        trainer = self.trainer
        task: Any = trainer.task
        whole = trainer.steps_done % (trainer.timeline.steps_per_epoch or 1) == 0
        if whole and task.train_type == "finetune" and task.loss_uses_knn:
            with trainer.evaluating():
                task.begin_epoch(trainer.plan)
