"""Supervised training with any model, loss and evaluators, on batches of inputs and targets."""

import inspect
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from toolkit.config import CfgNode
from toolkit.config.section import default_of, to_plain
from toolkit.data import BatchPlan, align
from toolkit.data.stream import eval_chunks
from toolkit.evaluation import Evaluator
from toolkit.evaluation.batches import predictions_of, targets_of
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY
from toolkit.modeling.modes import evaluation_mode, scratch_buffers
from toolkit.utils import UserError, comm, events
from toolkit.utils.errors import CAVEAT
from toolkit.utils.tree import map_tensors

from .averaging import MeanTrial
from .calling import (
    call_model,
    count_labels,
    has_targets,
    own_loss,
    require_targets,
    skips_first_label,
    target_parameter,
    with_targets,
)
from .losses import (
    CriterionCount,
    apply_criterion,
    is_summed,
    not_one_value,
    takes_a_tensor,
    total_key,
)
from .task import TASK_REGISTRY, Loss, Phase, Task

logger = logging.getLogger(__name__)


@TASK_REGISTRY.register(name="supervised")
class SupervisedTask(Task):
    """Trains `LOSS(MODEL(inputs), targets)`, for inputs and targets of any shape or nesting.

    A batch is a pair `(inputs, targets)`, or a mapping with the key `targets` or `labels`. From a
    mapping, the model gets the entry `inputs` if there is one, and otherwise all entries except the
    targets as keyword arguments.

    The model may compute its own loss. If `LOSS` has its default value and `forward` has a
    parameter such as `labels` or `targets`, the targets are passed to that parameter, and the loss
    is taken from the model's outputs.

    Every evaluation also reports the mean `loss` and `num_samples`.

    Attributes:
        criterion: the loss that `LOSS` names.
        outputs: the model's detached outputs for the latest chunk, for hooks.
        takes_own_loss: whether a loss that the model returns is used instead of `LOSS`.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self.criterion = self.build(LOSS_REGISTRY, cfg.LOSS)
        self.outputs: Any = None
        self.eval_batch_size = 0  # Kept here because a nested batch does not reveal its size.
        self._count = CriterionCount(
            self.criterion, cfg.RULES, type(self).loss is SupervisedTask.loss
        )
        self._mean_trial = MeanTrial(cfg, self.criterion)
        self.takes_own_loss = cfg.RULES > 1 and self.loss_is_default()
        self._has_own_loss: bool | None = None
        self._targets_as: str | None = None
        self._shifts = self._outputs_were_checked = False

    def phases(self) -> list[Phase]:
        summed = is_summed(self.criterion, self.cfg.RULES)
        return [Phase("train", self.loss, count=self.count, reduction="sum" if summed else "mean")]

    def loss(self, batch: Any) -> Loss:
        """Run the model on a batch, set `outputs`, and return the loss.

        Raises:
            UserError: if the batch has an unknown form, its labels do not fit the outputs, or the
                model has stopped returning its own loss.
        """
        outputs = self.inference(batch)
        self.outputs = map_tensors(torch.Tensor.detach, outputs)
        loss = self.loss_of(outputs, batch)
        if loss is None:
            raise UserError("MODEL has stopped returning a loss. It must do so for every batch.")
        return loss

    def loss_of(self, outputs: Any, batch: Any) -> Loss | None:
        """Return the loss for the model's `outputs` on `batch`.

        The result is None if the model computes its own loss but did not return one this time, as
        some models do in eval mode.
        """
        if self._has_own_loss:
            return own_loss(outputs)
        if takes_a_tensor(self.criterion):
            self._warn_of_other_outputs(outputs)
            outputs = predictions_of(outputs)
        if type(self).count is SupervisedTask.count and type(self).phases is SupervisedTask.phases:
            self._mean_trial(self, outputs, require_targets(batch))
        loss: Loss = apply_criterion(
            self.criterion, outputs, require_targets(batch), self.cfg.RULES
        )
        return loss

    def _warn_of_other_outputs(self, outputs: Any) -> None:
        """Warn once if the model returns several tensors, of which the loss uses only one.

        With `(features, logits)` the loss would get the features, and an auxiliary head would not
        be trained at all.
        """
        if self._outputs_were_checked or not torch.is_grad_enabled():
            return
        self._outputs_were_checked = True
        parts = outputs if isinstance(outputs, list | tuple) else ()
        tensors = [each for each in parts if isinstance(each, torch.Tensor) and each.requires_grad]
        if len(tensors) > 1:
            logger.warning(
                "The model returns %d tensors, and the loss and the metrics use only one, of shape "
                "%s. If that is wrong, return a dict with `logits`, or write your own loss.",
                *(len(tensors), tuple(predictions_of(outputs).shape)),
                extra=CAVEAT,
            )

    def count(self, batch: Any) -> Any:
        """Return the denominator of the loss's mean, or None if that is the number of samples."""
        if self._has_own_loss:
            targets = targets_of(batch) if has_targets(batch) else None
            return None if targets is None else count_labels(self.model, targets, self._shifts)
        return self._count(targets_of(batch)) if self._count.applies() else None

    def checked(self, dataset: Any, key: str) -> Any:
        """Like `Task.checked`, but refuse every class that the model was not trained on."""
        return align(dataset, self.info.get("classes", ()), key)

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        for batch, self.eval_batch_size in eval_chunks(dataset, plan):
            yield batch

    def inference(self, batch: Any) -> Any:
        """Return the model's outputs for a batch, unchanged."""
        if self._has_own_loss is None and (parameter := target_parameter(self.model)):
            self._try_with_targets(batch, parameter)
        outputs = call_model(self.model, batch, self._targets_as)
        if self._has_own_loss is None:
            # If the batch has targets that the model did not get, a single number cannot be a loss.
            # It is a prediction whose batch axis was squeezed away.
            may_be_loss = isinstance(outputs, Mapping) or not has_targets(batch)
            has_loss = may_be_loss and own_loss(outputs) is not None
            self._has_own_loss = self.takes_own_loss and has_loss
        return outputs

    def _try_with_targets(self, batch: Any, parameter: inspect.Parameter) -> None:
        """Call the model with the targets, in both modes, to find out whether it returns a loss.

        The signature cannot tell: some models take labels as a condition, and some return a loss
        only in training mode. The trial changes neither the model nor the random generators.
        """

        def loss_for(targets: Any) -> Any:
            return own_loss(call_model(self.model, with_targets(batch, targets), parameter.name))

        with evaluation_mode(self.model), scratch_buffers(self.model), events.muted():
            self._has_own_loss = self.takes_own_loss and any(
                own_loss(call_model(self.model.train(training), batch, parameter.name)) is not None
                for training in (False, True)
            )
            if self._has_own_loss and has_targets(batch) and not hasattr(self.model, "count"):
                self._shifts = skips_first_label(self.model, targets_of(batch), loss_for)
        if self._has_own_loss or parameter.default is parameter.empty:
            self._targets_as = parameter.name

    def loss_is_default(self) -> bool:
        """Return whether the config's `LOSS` has its default value."""
        return bool(to_plain(self.cfg.LOSS) == default_of(self.cfg, "LOSS"))

    def build_evaluators(self, name: str, dataset: Any, output_dir: Path | None) -> list[Any]:
        """Return the configured evaluators, and one for the mean loss.

        If a configured evaluator reports a metric of the same name, such as `loss`, its value is
        kept.
        """
        evaluators = super().build_evaluators(name, dataset, output_dir)
        return [*evaluators, _MeanLoss(self)]


class _MeanLoss(Evaluator):
    """The loss that the task trains on, as a mean over a whole dataset."""

    fills_gaps = True

    def __init__(self, task: SupervisedTask) -> None:
        self.task = task

    def reset(self) -> None:
        self.sums: dict[str, tuple[float, float]] = {}  # each term's weighted sum and its count
        self.samples = 0

    def process(self, inputs: Any, outputs: Any) -> None:
        task = self.task
        # A subclass with its own evaluation loader does not set `eval_batch_size`.
        samples = task.eval_batch_size or len(targets_of(inputs))
        self.samples += samples
        if type(task).loss is SupervisedTask.loss or task.cfg.RULES == 1:
            loss = task.loss_of(outputs, inputs)
        else:
            with events.muted():
                loss = task.loss(inputs)
        if loss is None:
            return
        terms = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
        if task.cfg.RULES > 1 and (key := total_key(terms)):
            terms = {key: terms[key]}
        counts, summed = task.count(inputs), is_summed(task.criterion, task.cfg.RULES)
        for name, term in terms.items():
            if isinstance(term, torch.Tensor) and term.numel() != 1:
                raise not_one_value(name, term)
            count = counts.get(name) if isinstance(counts, Mapping) else counts
            count = float(samples if count is None or summed else count)
            added = float(term) * (1 if summed else count) if count else 0.0
            total, seen = self.sums.get(name, (0.0, 0.0))
            self.sums[name] = total + added, seen + count

    def evaluate(self) -> dict[str, float]:
        parts, samples = zip(*comm.all_gather((self.sums, self.samples)), strict=True)
        means = []
        for name in dict.fromkeys(name for part in parts for name in part):
            total, count = (sum(part[name][i] for part in parts if name in part) for i in (0, 1))
            means.append(total / count if count else 0.0)
        return ({"loss": sum(means)} if means else {}) | {"num_samples": sum(samples)}
