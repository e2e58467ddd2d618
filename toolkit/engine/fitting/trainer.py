"""The trainer behind `fit`, which gets objects where `DefaultTrainer` would build them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from toolkit.checkpoint.migrations import narrow_to_samplers
from toolkit.config import CfgNode, reads
from toolkit.data import BatchPlan, DatasetLike, Datasets, MapLoader, TrainLoader
from toolkit.data.given import GivenData, GivenTrainingData
from toolkit.solver import OptimizerSpec
from toolkit.tasks import Task
from toolkit.tasks.denominators import setting_of
from toolkit.tasks.given import GivenModelTask
from toolkit.utils import Info, UserError, digest

from ..build import GIVEN
from ..loop import HookBase
from ..resume import ResumePoint
from ..trainer import DefaultTrainer
from .model import GivenModel
from .settings import describe, name_of
from .solver import GivenSolver


class FitTrainer(DefaultTrainer):
    """Trains the objects of one call of `fit`.

    Args:
        data: the training data, or None if the task builds its own.
        splits: the evaluation data by name, under `VAL` and `TEST`.
    """

    def __init__(
        self,
        cfg: CfgNode,
        resume: bool,
        given: GivenModel,
        data: GivenTrainingData | None,
        splits: Mapping[str, Mapping[str, GivenData]],
        solver: GivenSolver,
        hooks: Sequence[HookBase],
    ) -> None:
        self._given = given
        self._data = data
        self._splits = splits
        self._solver = solver
        self._hooks = hooks
        # The ranks compare their samplers here, as they may not communicate in the builders.
        self._datasets = {
            key: {name: each.for_evaluation() for name, each in split.items()}
            for key, split in splits.items()
        }
        kind = GivenModelTask if given.task is None else type(given.task)
        # These refer to no trainer, because the task keeps them after the run.
        vars(self).update(
            task_class=lambda cfg: kind,
            build_train_dataset=lambda cfg: data.dataset if data else kind.build_train_dataset(cfg),
        )
        super().__init__(cfg, resume)

    def _build(self, start: ResumePoint | None) -> None:
        if start and self._data:
            sizes = {"DATASETS.TRAIN": self._data.sizes(self._data.dataset)}
            for name, data in self._splits["VAL"].items():
                sizes[f"DATASETS.VAL: {name}"] = data.sizes(self._datasets["VAL"][name])
            narrow_to_samplers(start.state, sizes)
        super()._build(start)

    def build_task(self, cfg: CfgNode, info: Info) -> Task:  # type: ignore[override]
        given = self._given
        data = self._data
        solver = self._solver
        earlier = info.get(GIVEN, {})
        names = {role: name_of(getattr(given, role)) for role in ("model", "loss", "step")}
        if solver.optimizer is not None:
            names["optimizer"] = name_of(solver.optimizer)
        for role, name in names.items():
            if earlier.get(role, name) != name:
                raise UserError(
                    f"The run in {cfg.OUTPUT_DIR} began with the {role} {earlier[role]}, not "
                    f"{name}. Give that again, or another output_dir."
                )
        task = given.build_task(cfg, info, data)
        if isinstance(task, GivenModelTask) and data and not cfg.SOLVER.SKIP_NONFINITE_STEPS:
            task.checked(data.dataset, "train")
        # A run keeps the length of its epochs. In a fixed order, no sample may always be left out.
        drop_last = cfg.DATALOADER.SAMPLER.NAME != "sequential" or data is None
        if data and data.loader is not None:
            drop_last = data.drop_last
        task.info[GIVEN] = {
            **names,
            "details": given.details() | {"scheduler": describe(solver.scheduler)},
            "drop_last": earlier.get("drop_last", drop_last),
            "sampler_seed": earlier.get("sampler_seed", True),
        }
        # Keys that only describe what is trained get no warning that they were never read.
        if solver.lr is None or solver.optimizer is not None:
            reads.mark_read(cfg, ["SOLVER.OPTIMIZER.NAME", "SOLVER.BASE_LR", "SOLVER.WEIGHT_DECAY"])
        if task is given.model or reads.peek(cfg.TASK, "NAME") == "supervised":
            reads.mark_read(cfg, ["TASK.NAME"])
        return task

    def build_eval_datasets(self, split: str) -> Datasets:
        own = {name: self.task.checked(each, name) for name, each in self._datasets[split].items()}
        return own or super().build_eval_datasets(split)

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        data = self._data
        record = self.task.info[GIVEN]
        plan = replace(plan, drop_last=record["drop_last"])
        loader = super().build_train_loader(dataset, plan)
        # A run may have begun with its own seed in place of that of the sampler's generator.
        sampler_seed = record["sampler_seed"]
        if data and data.order and (sampler_seed or not data.may_be_split):
            if dataset is data.dataset and isinstance(loader, MapLoader):
                data.order.check_ranks()
                loader.use_sampler(data.order if sampler_seed else data.order.sampler)
            elif not data.may_be_split:
                raise UserError(
                    "The DataLoader has a sampler of its own, which cannot be used with "
                    "DATASETS.VAL_FRACTION or with this task's loader. Give `val`, or remove it."
                )
        if data and data.loader is not None:
            order = digest(data.order and data.order.latest)
            record["details"]["train"] = describe([order, data.loader.collate_fn, data.drop_last])
        if plan.world_size > 1 and isinstance(loader, MapLoader):
            size = loader.smallest_batch
            losses = [*self.task.phases(), self._given.loss]
            is_summed = any(setting_of(each, "reduction", "mean") == "sum" for each in losses)
            if is_summed and len(plan.rows_of(size)) == size:
                raise UserError(
                    f"A batch of {size} is too small to divide over the processes, and a summed "
                    "loss would count it on each. Give the DataLoader drop_last=True."
                )
        return loader

    def build_optimizer(self, spec: OptimizerSpec) -> torch.optim.Optimizer:
        self.task.timeline = self.timeline
        return self._solver.build(self.task, spec)

    def build_hooks(self) -> list[HookBase]:
        schedules = self._solver.schedules
        for schedule in schedules:
            schedule.check(self.timeline, validates=self._validation.chooses)
        return [*schedules, *super().build_hooks(), *self._hooks]

    def _resume(self, start: ResumePoint, changes: dict[str, str]) -> None:
        super()._resume(start, changes)
        before = start.state["info"].get(GIVEN, {}).get("details", {})
        for role, text in self.task.info[GIVEN]["details"].items():
            if before.get(role, text) != text and not self.loop.has_steps_left:
                raise UserError(
                    f"The run in {self.output_dir} has taken its last step, and `{role}` has "
                    "changed since. Give another output_dir to train anew, or load the run's "
                    "weights and call `evaluate`."
                )

    def best_step(self) -> int | None:
        """Return the number of steps after which the best weights were validated, if any were."""
        best = self._validation.best
        return best["iteration"] + 1 if best else None
