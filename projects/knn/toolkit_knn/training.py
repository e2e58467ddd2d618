"""The loaders and the hook with which the `knn` task trains."""

from typing import Any

from toolkit.data import Chunk, MapLoader, Steps, TrainLoader
from toolkit.engine import HookBase

from .features import unlimited
from .search import over_rows


class IdleLoader(TrainLoader):
    """The loader for `knn`, which trains nothing. An epoch is one empty step."""

    steps_per_epoch = 1


class LoaderWithIds(TrainLoader):
    """The loader for `finetune`. It adds each image's dataset index to another loader's batch."""

    def __init__(self, loader: MapLoader) -> None:
        super().__init__(loader.plan)
        self.loader = loader
        self.steps_per_epoch = loader.steps_per_epoch

    def steps(self, start: int) -> Steps:
        steps = zip(self.loader.steps(start), self.loader.step_indices(start), strict=True)
        for chunks, step in steps:
            ids = step.indices.to(self.plan.device, non_blocking=True)
            yield [
                Chunk((*chunk.batch, ids[rows]), chunk.count)
                for chunk, rows in zip(chunks, self.plan.chunks, strict=True)
            ]


class BankBuilder(HookBase):
    """Builds the bank and features that the loss needs. Evaluation refreshes the bank itself."""

    def before_train(self) -> None:
        trainer: Any = self.trainer
        task = trainer.task
        with trainer.evaluating():
            if trainer.steps_done == 0 and (task.train_type != "finetune" or task.loss_uses_knn):
                task.begin_epoch(trainer.plan)
            if task.train_type != "linear":
                return
            vectors, embeddings, labels = task.extract(task.train_data, unlimited(trainer.plan))
            task.table.tensors = [embeddings, labels]
            if task.loss_uses_knn:
                # The bank does not change in `linear`, so each support is computed only once.
                task.table.tensors += over_rows(
                    lambda ids: [task.support(vectors[ids], labels[ids], ids)], len(labels)
                )

    def after_epoch(self) -> None:
        trainer: Any = self.trainer
        # A run that stops within an epoch keeps that epoch's bank, so that it can be extended.
        is_whole = trainer.steps_done % trainer.timeline.steps_per_epoch == 0
        if is_whole and trainer.task.train_type == "finetune" and trainer.task.loss_uses_knn:
            with trainer.evaluating():
                trainer.task.begin_epoch(trainer.plan)
