"""The trainer behind `fit`, which gets objects where `DefaultTrainer` would build them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from toolkit.config import CfgNode, reads
from toolkit.data import BatchPlan, MapLoader, TrainLoader
from toolkit.data.given import GivenTrainingData
from toolkit.engine.build import GIVEN, TaskSource
from toolkit.engine.loop import HookBase
from toolkit.engine.trainer import DefaultTrainer
from toolkit.solver import OptimizerSpec
from toolkit.tasks import Task
from toolkit.tasks.denominators import setting_of
from toolkit.tasks.given import GivenModelTask
from toolkit.utils import UserError

from .model import GivenModel
from .settings import describe, name_of
from .solver import GivenSolver


@dataclasses.dataclass
class Given:
    """The objects of one call of `fit`.

    Attributes:
        train: the training data, or None if the task builds its own.
        evaluation: the datasets by name, under `VAL` and `TEST`.
    """

    model: GivenModel
    train: GivenTrainingData | None
    evaluation: Mapping[str, Mapping[str, Any]]
    solver: GivenSolver
    hooks: Sequence[HookBase]


class FitTrainer(DefaultTrainer):
    def __init__(self, cfg: CfgNode, given: Given, resume: bool) -> None:
        self.given = given
        self._kind = GivenModelTask if given.model.task is None else type(given.model.task)
        self._changed: list[str] = []
        source = TaskSource(lambda cfg: self._kind, self._given_dataset, self._given_task)
        super().__init__(cfg, resume, source=source)

    def _given_dataset(self, cfg: CfgNode) -> Any:
        data = self.given.train
        return data.dataset if data else self._kind.build_train_dataset(cfg)

    def _given_task(self, cfg: CfgNode, info: Mapping[str, Any]) -> Task:
        given, earlier = self.given, info.get(GIVEN, {})
        names = given.model.names()
        if given.solver.optimizer is not None:
            names["optimizer"] = name_of(given.solver.optimizer)
        for role, name in names.items():
            if earlier.get(role, name) != name:
                raise UserError(
                    f"The run in {cfg.OUTPUT_DIR} began with the {role} {earlier[role]}, not "
                    f"{name}. Give that again, or another output_dir."
                )
        task = given.model.build_task(cfg, info, given.train)
        if isinstance(task, GivenModelTask) and given.train and not cfg.SOLVER.SKIP_NONFINITE_STEPS:
            task.checked(given.train.dataset, "train")
        details = given.model.details() | {"scheduler": describe(given.solver.scheduler)}
        before = earlier.get("details", details)
        self._changed = [role for role, text in details.items() if before[role] != text]
        # A run keeps the length of its epochs. In a fixed order, no sample may always be left out.
        drop_last = cfg.DATALOADER.SAMPLER.NAME != "sequential" or given.train is None
        if given.train and given.train.loader is not None:
            drop_last = given.train.drop_last
        task.info[GIVEN] = {
            **names,
            "details": details,
            "drop_last": earlier.get("drop_last", drop_last),
        }
        # Keys that only describe what is trained get no warning that they were never read.
        if given.solver.lr is None or given.solver.optimizer is not None:
            reads.mark_read(cfg, ["SOLVER.OPTIMIZER.NAME", "SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY"])
        if task is given.model.model or reads.peek(cfg.TASK, "NAME") == "supervised":
            reads.mark_read(cfg, ["TASK.NAME"])
        return task

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        datasets = self.given.evaluation[split].items()
        own = {name: self.task.checked(dataset, name) for name, dataset in datasets}
        return own or super().build_eval_datasets(split)

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        data = self.given.train
        plan = dataclasses.replace(plan, drop_last=self.task.info[GIVEN]["drop_last"])
        loader = super().build_train_loader(dataset, plan)
        if data and data.order:
            if dataset is data.dataset and isinstance(loader, MapLoader):
                data.order.check_ranks()
                loader.use_sampler(data.order)
            elif not data.may_be_split:
                raise UserError(
                    "The DataLoader has a sampler of its own, which cannot be used with "
                    "DATASETS.VAL_FRACTION or with this task's loader. Give `val`, or remove it."
                )
        if plan.world_size > 1 and isinstance(loader, MapLoader):
            size = loader.smallest_batch
            losses = [*self.task.phases(), self.given.model.loss]
            is_summed = any(setting_of(each, "reduction", "mean") == "sum" for each in losses)
            if is_summed and len(plan.rows_of(size)) == size:
                raise UserError(
                    f"A batch of {size} is too small to divide over the processes, and a summed "
                    "loss would count it on each. Give the DataLoader drop_last=True."
                )
        return loader

    def build_optimizer(self, spec: OptimizerSpec) -> torch.optim.Optimizer:
        self.task.timeline = self.timeline
        configured = functools.partial(super().build_optimizer, spec)
        return self.given.solver.build(self.task, spec.module, configured)

    def build_hooks(self) -> list[HookBase]:
        schedules = self.given.solver.schedules
        for schedule in schedules:
            schedule.check(self.timeline, validates=self._validation.chooses)
        return [*schedules, *super().build_hooks(), *self.given.hooks]

    def _resume(self, *arguments: Any) -> None:
        super()._resume(*arguments)
        if self._changed and not self.loop.has_steps_left:
            raise UserError(
                f"The run in {self.output_dir} has taken its last step, and `{self._changed[0]}` "
                "has changed since. Give another output_dir to train anew, or load the run's "
                "weights and call `evaluate`."
            )

    def best_step(self) -> int | None:
        """Return the number of steps after which the best weights were validated, if any were."""
        best = self._validation.best
        return best["iteration"] + 1 if best else None
