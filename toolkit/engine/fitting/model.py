"""The model that `fit`, `evaluate` or `predict` was given, and the task that is made of it."""

from collections.abc import Mapping
from contextlib import ExitStack

import torch
from torch import nn

from toolkit.config import CfgNode
from toolkit.data.columns import Encoding, is_column
from toolkit.data.given import GivenData
from toolkit.evaluation.adapters import as_evaluators
from toolkit.launch import join_job_from_environment
from toolkit.modeling import evaluation_mode
from toolkit.tasks import Task
from toolkit.tasks.given import GivenModelTask, Step, StepTask
from toolkit.tasks.lightning import LightningTask, lightning_base
from toolkit.utils import (
    Batch,
    Info,
    UserError,
    map_tensors,
    seeding,
    target_key,
    to_device,
    torch_compat,
)
from toolkit.utils.device import device_of

from .settings import Config, base_config, describe


class GivenModel:
    """A model with its loss or step, and its evaluators.

    Args:
        stages: a pattern for the names of those hooks of a LightningModule that would matter.

    Attributes:
        task: the task, or None for a supervised model, whose task is built from a sample of data.
        encoding: how its data becomes tensors. The model keeps the names of its classes and columns
            from call to call, as `classes_` and `feature_names_in_`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: object,
        step: Step | None,
        evaluators: object,
        stages: str = "",
    ) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        if not isinstance(model, nn.Module):
            raise UserError(f"The model must be a torch.nn.Module, not {model!r:.60}.")
        self.model = model
        self.loss = loss
        self.step = step
        self.evaluators = evaluators
        self.task: Task | None = model if isinstance(model, Task) else None
        if lightning_base(model):
            self.task = LightningTask(model, stages)
        if sum(each is not None for each in (self.task, loss, step)) > 1:
            raise UserError(
                "Give `loss` or `step`, not both. A Task or a LightningModule has its own loss, "
                "and takes neither."
            )
        if isinstance(loss, type):
            raise UserError(f"`loss` takes an instance, as in {loss.__name__}(), and not a class.")
        if step is not None:
            self.task = StepTask(model, step)

        dtypes = {parameter.dtype for parameter in model.parameters()}
        self.encoding = Encoding(
            dtype=torch.float64 if dtypes == {torch.float64} else torch.float32,
            keeps_integers=any(isinstance(each, nn.Embedding) for each in model.modules()),
            pad_token=getattr(getattr(model, "config", None), "pad_token_id", None) or 0,
            known_classes=vars(model).get("classes_", []),
            known_features=vars(model).get("feature_names_in_", []),
        )

    def read(self, data: object) -> GivenData:
        return GivenData(data, self.encoding, numbers_labels=self.task is None)

    def read_named(self, data: object, name: str) -> dict[str, GivenData]:
        """Read the argument `val` or `test`. A dict of columns is one dataset, and not several."""
        if not isinstance(data, Mapping) or target_key(data) or any(map(is_column, data.values())):
            data = {name: data}
        return {str(key): self.read(each) for key, each in data.items() if each is not None}

    def base_config(self, config: Config, batch_size: int) -> CfgNode:
        """Return the config to which the other arguments are applied."""
        task = self.task
        if config is not None or task is None or not task.has_own_config:
            return base_config(config, batch_size)
        cfg = base_config(task.cfg, batch_size)
        if task.step:  # It has been trained, so its first weights must not be loaded again.
            cfg.MODEL.WEIGHTS = ""
        return cfg

    def build_task(self, cfg: CfgNode, info: Info, data: GivenData | None) -> Task:
        task = self.task
        evaluators = as_evaluators(self.evaluators)
        if task is not None:
            task.cfg = cfg
            task.info = info | task.info
            task.given_evaluators = evaluators
            if data and any(map(nn.parameter.is_lazy, self.model.parameters())):
                with evaluation_mode(self.model):
                    task.loss(self._sample(data))
            return task
        assert data
        sample = self._sample(data)
        try:
            return GivenModelTask(cfg, info, self.model, self.loss, evaluators, sample)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"The model or its loss {failure_on(sample, error)} Convert the data, or give a "
                "`loss` that suits it. Class labels must be integers."
            ) from error

    def _sample(self, data: GivenData) -> Batch:
        device = device_of(self.model)
        sample = data.sample(1 if data.batch_size() == 1 else 2)
        # Copy it, because trials may change it. The data may be on a GPU before the model is.
        return map_tensors(lambda tensor: tensor.to(device, copy=True), to_device(sample, device))

    def details(self) -> dict[str, str]:
        """Describe the objects as fully as can be done alike in every process."""
        names = "forward", "loss", "training_step", "configure_optimizers"
        methods = [getattr(self.model, name, None) for name in names]
        return {
            "model": describe([self.model, *methods]),
            "loss": describe([self.loss, *getattr(self.loss, "buffers", list)()]),
            "step": describe(self.step),
            "evaluators": describe(self.evaluators),
        }

    def borrow(self) -> ExitStack:
        """Return a context that undoes all changes to the model but those to its weights."""
        join_job_from_environment()
        model = self.model
        undo = ExitStack()
        undo.enter_context(seeding.isolated_rng())
        devices = {tensor.device for tensor in [*model.parameters(), *model.buffers()]}
        if len(devices) == 1:
            undo.callback(model.to, *devices)  # type: ignore[arg-type]
        undo.callback(model.zero_grad)
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        for module in model.modules():
            undo.enter_context(torch_compat.keeping_call(module))
            attributes = vars(module)
            kept = {key: attributes[key] for key in attributes.keys() & {"training", "forward"}}
            undo.callback(attributes.update, kept)
            undo.callback(attributes.pop, "forward", None)
        task = self.task
        if task is not None:
            undo.callback(setattr, task, "cfg", task.cfg)
        if isinstance(task, LightningTask):
            task.attach(undo)
        return undo


def failure_on(batch: object, error: Exception) -> str:
    form = map_tensors(lambda each: f"{each.dtype} {tuple(each.shape)}", batch)
    return f"fails on the batch {form!r:.300}: {error}."
