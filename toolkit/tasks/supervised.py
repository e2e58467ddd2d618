"""Supervised training with any model, loss and evaluators, on batches of inputs and targets."""

from collections.abc import Mapping
from typing import Any

import torch

from toolkit.config import CfgNode
from toolkit.config.section import to_plain
from toolkit.data import DatasetLike
from toolkit.evaluation.batches import targets_of
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY, evaluation_mode
from toolkit.modeling.modes import trial
from toolkit.utils import Batch, Info, UserError, map_tensors

from .calling import (
    call_model,
    forward_of,
    has_targets,
    own_loss,
    refuse_unused_entries,
    require_targets,
)
from .criterion import Criterion, as_means, terms_of
from .denominators import Count, count_of_own_loss
from .task import TASK_REGISTRY, Loss, Task


def has_default_loss(cfg: CfgNode) -> bool:
    return to_plain(cfg.LOSS) == cfg.declarations["LOSS"].default


@TASK_REGISTRY.register("supervised")
class SupervisedTask(Task):
    """Trains `LOSS(MODEL(inputs), targets)`, for inputs and targets of any shape or nesting.

    A batch is a pair `(inputs, targets)`, or a mapping with the key `targets` or `labels`. From a
    mapping, the model gets the entry `inputs` if there is one, and otherwise all entries except the
    targets as keyword arguments.

    The model may compute its own loss. If `LOSS` has its default value and `forward` has a
    parameter such as `labels` or `targets`, the targets are passed to that parameter, and the loss
    is taken from the model's outputs.

    Attributes:
        criterion: the loss that `LOSS` names. Whatever is assigned here becomes a `Criterion`.
        outputs: the model's detached outputs for the latest chunk, for hooks.
        takes_own_loss: whether a loss that the model returns is used instead of `LOSS`.
    """

    criterion: Criterion
    reports_loss = True
    outputs: Any = None
    _has_own_loss: bool | None = None
    _own_count: Count | None = None
    _targets_as: str | None = None
    _evaluated: tuple[Any, Any] | None = None

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self.criterion = self.build_criterion()
        self.takes_own_loss = has_default_loss(cfg)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "criterion":
            return super().__setattr__(name, value)
        # The loss itself is the submodule, so that its parameters have the names that users expect.
        criterion = value if isinstance(value, Criterion) else Criterion(value)
        super().__setattr__(name, criterion.function)
        vars(self)[name] = criterion

    def build_criterion(self) -> Any:
        """Build the loss that `LOSS` names."""
        return self.build(LOSS_REGISTRY, self.cfg.LOSS)

    # Training

    def loss(self, batch: Batch) -> Loss:
        """Run the model on a batch, set `outputs`, and return the loss.

        Raises:
            UserError: if the batch has an unknown form, its labels do not fit the outputs, or the
                model has stopped returning its own loss.
        """
        if self._evaluated and self._evaluated[0] is batch:
            outputs = self._evaluated[1]
        else:
            # `step` is read only at first, since a loss that reads it cannot become a CUDA graph.
            is_first = self.outputs is None and self.step == 0
            # A subclass may have a use for any entry, and a hook sees the batches too.
            if is_first and type(self) is SupervisedTask and not self.cfg.HOOKS:
                refuse_unused_entries(self.model, batch, self._evaluator_kinds())
            outputs = self.training_outputs(batch)
            # A module's own __setattr__ is slow.
            vars(self)["outputs"] = map_tensors(torch.Tensor.detach, outputs)
        if not self._has_own_loss:
            return self.criterion.of_batch(outputs, batch, self.loss_targets)
        loss = own_loss(outputs)
        if loss is None:
            raise UserError("MODEL has stopped returning a loss. It must do so for every batch.")
        count = getattr(self.model, "count", self._own_count)
        if callable(count) and has_targets(batch):
            return as_means(loss, count, targets_of(batch), targets_of)
        return loss

    def training_outputs(self, batch: Batch) -> Any:
        """Return the outputs that the loss gets. By default they are those of `inference`."""
        return self.inference(batch)

    def loss_targets(self, batch: Batch) -> Any:
        """Return the targets that the loss gets. By default they are the batch's own."""
        return require_targets(batch)

    def inference(self, batch: Batch) -> Any:
        """Return the model's outputs for a batch, unchanged."""
        if self._has_own_loss is None:
            self._try_with_targets(batch)
        outputs = call_model(self.model, batch, self._targets_as)
        if self._has_own_loss is None:
            # If the batch has targets that the model did not get, a single number cannot be a loss.
            # It is a prediction whose batch axis was squeezed away.
            may_be_loss = self.takes_own_loss and (
                isinstance(outputs, Mapping) or not has_targets(batch)
            )
            self._has_own_loss = may_be_loss and own_loss(outputs) is not None
        return outputs

    def _try_with_targets(self, batch: Batch) -> None:
        """If the model takes targets, call it in both modes to find out whether it returns a loss.

        The signature cannot tell: some models take labels as a condition, and some return a loss
        only in training mode.
        """
        model = self.model
        parameter = forward_of(model).targets
        if not parameter:
            return

        def loss() -> Any:
            return own_loss(call_model(model, map_tensors(torch.clone, batch), parameter.name))

        self._has_own_loss = False
        with evaluation_mode(model):
            for training in False, True:
                if self.takes_own_loss and not self._has_own_loss:
                    model.train(training)
                    with trial(model):
                        self._has_own_loss = loss() is not None
            if self._has_own_loss and has_targets(batch):
                with trial(model):
                    self._own_count = count_of_own_loss(lambda: terms_of(loss()), targets_of(batch))
        if self._has_own_loss or parameter.default is parameter.empty:
            self._targets_as = parameter.name

    # Evaluation

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Like `Task.checked`, but refuse every class that the model was not trained on."""
        return self._aligned(dataset, key)

    def _evaluation_loss(self, batch: Batch, outputs: object) -> Loss | None:
        """Return `loss(batch)`, for which the model need not run again."""
        if outputs is None:
            outputs = self.inference(batch)
        if self._has_own_loss and own_loss(outputs) is None:
            return None  # Some models return a loss only in training mode.
        self._evaluated = batch, outputs
        try:
            return self.loss(batch)
        finally:
            self._evaluated = None
