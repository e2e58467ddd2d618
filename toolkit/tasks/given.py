"""The tasks that `fit` builds around an existing model, and its loss or its step."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

from toolkit.config import CfgNode
from toolkit.data import DatasetLike
from toolkit.evaluation import Evaluator, EvaluatorSpecs
from toolkit.evaluation.adapters import FunctionEvaluator, TorchMetricsEvaluator
from toolkit.evaluation.batches import Inferred, pooled, predictions_of, targets_of
from toolkit.modeling import LOSS_REGISTRY, evaluation_mode
from toolkit.modeling.modes import trial
from toolkit.utils import Batch, Info, Settings, UserError, comm, map_tensors, tensors_in, to_device
from toolkit.utils.device import device_of
from toolkit.utils.registry import owner

from .calling import call_model, forward_of, has_targets, refuse_unused_entries
from .criterion import total_of
from .denominators import setting_of
from .supervised import SupervisedTask, has_default_loss
from .task import Loss, Task

Step = Callable[[Any, Batch], Loss]

_MIN_CONVERTED_VALUES = 1 << 15  # A smaller batch gains too little from another layout.

# The usual losses, by the kind of targets that each shows. `tokens` have their classes last.
_Losses = list[tuple[str, Callable[..., Tensor]]]
_CLASS_LOSSES: _Losses = [
    ("classes", F.cross_entropy),
    ("tokens", lambda x, y: F.cross_entropy(x.movedim(-1, 1), y)),
    ("next tokens", lambda x, y: F.cross_entropy(x[:, :-1].movedim(-1, 1), y[:, 1:])),
]
_ELEMENT_LOSSES: _Losses = [
    ("binary", F.binary_cross_entropy_with_logits),
    ("probabilities", F.binary_cross_entropy),
    ("numbers", F.mse_loss),
    ("numbers", F.l1_loss),
]


class StepTask(Task):
    """Trains a given model by a function of the model and a batch."""

    reports_loss = True

    def __init__(self, model: nn.Module, step: Step) -> None:
        super().__init__()
        self.model = model
        self._step = partial(step)  # A step that is a module must not become a child.

    def loss(self, batch: Batch) -> Loss:
        try:
            return self._step(self.model, batch)
        except RuntimeError as error:
            if torch.is_grad_enabled() or "require grad" not in str(error):
                raise
        with torch.enable_grad():  # The step takes a gradient itself, as for a penalty.
            return self._step(self.model, batch)

    def inference(self, batch: Batch) -> Any:
        """Call the model as the supervised task does, or with all of a batch that it needs."""
        if not isinstance(batch, list | tuple):
            return call_model(self.model, batch)
        if len(batch) == forward_of(self.model).required and all(map(torch.is_tensor, batch)):
            return self.model(*batch)
        return call_model(self.model, (batch[0], None))


class GivenModelTask(SupervisedTask):
    """Trains a given model. A `sample` batch decides the default loss and evaluators."""

    def __init__(
        self,
        cfg: CfgNode,
        info: Info,
        model: nn.Module,
        loss: Any,
        evaluators: list[Any],
        sample: Batch,
    ) -> None:
        Task.__init__(self, cfg, info)  # The supervised task would build a model and a loss.
        self.model = model
        self.given_evaluators = evaluators
        self.takes_own_loss = loss is None and has_default_loss(cfg)
        targets = targets_of(sample) if has_targets(sample) else None
        if self.takes_own_loss and isinstance(targets, Tensor) and targets.is_floating_point():
            loss = "mse"
        if isinstance(loss, str | Mapping | None):
            loss = self.build(LOSS_REGISTRY, loss or cfg.LOSS)
        self.criterion = loss
        images = sample[0] if type(sample) in (tuple, list) else None
        self.offers_channels_last = (
            isinstance(images, Tensor)
            and images.ndim == 4
            and images[0].numel() * cfg.SOLVER.IMS_PER_BATCH >= _MIN_CONVERTED_VALUES
            and any(isinstance(layer, nn.Conv2d) for layer in model.modules())
        )
        self._suited: Settings = {}
        # This also initialises any lazy modules. The other ranks wait, so it must not communicate.
        with evaluation_mode(self), comm.alone():
            refuse_unused_entries(model, sample, self._evaluator_kinds())
            outputs = self.inference(sample)
            try:
                predictions = predictions_of(outputs)
            except UserError:
                return
            if not (isinstance(predictions, Tensor) and isinstance(targets, Tensor)):
                return
            with trial(self.criterion):
                kind = self._find_kind(sample, outputs, predictions, targets)
        self._suited = self._suitable_evaluators(kind, predictions, targets)
        for evaluator in evaluators:
            if isinstance(evaluator, FunctionEvaluator | TorchMetricsEvaluator):
                evaluator.logits |= kind in ("classes", "binary")

    def default_evaluators(self) -> EvaluatorSpecs:
        return [{"NAME": name, "ARGS": arguments} for name, arguments in self._suited.items()]

    def training_outputs(self, batch: Batch) -> Any:
        outputs = self.inference(batch)
        # The loss may call `view` on them.
        return map_tensors(Tensor.contiguous, outputs) if self.channels_last else outputs

    def _find_kind(
        self, sample: Batch, outputs: object, predictions: Tensor, targets: Tensor
    ) -> str:
        """Return the kind of a known loss, or of the usual loss that has this one's value."""
        if self.criterion.kind and not self._has_own_loss:
            self.criterion(outputs, targets)  # Targets that do not fit fail here, before training.
            return self.criterion.kind
        # A loss of pairs, say, may need more samples. A model may have none in eval mode.
        with suppress(Exception):
            loss: Any = self._evaluation_loss(sample, outputs)
            value = total_of(loss)
            tolerance = max(1e-5, torch.finfo(value.dtype).eps)
            usuals = _CLASS_LOSSES
            if targets.numel() == predictions.numel():
                usuals = _CLASS_LOSSES + _ELEMENT_LOSSES
                targets = targets.float().view_as(predictions)
            for kind, usual in usuals:
                with suppress(IndexError, RuntimeError, ValueError):
                    if usual(predictions.float(), targets).isclose(value.float(), tolerance, 0):
                        return kind
            if targets.ndim == 1 and predictions.ndim == 2 and targets.dtype == torch.long:
                return "classes" if self._scores_classes(sample, targets) else ""
        return ""

    @torch.enable_grad()
    def _scores_classes(self, sample: Batch, labels: Tensor) -> bool:
        """Return whether the loss takes the outputs for the classes' scores, as a focal loss does.

        It does if it sees only their differences, as a softmax does, or raises only the label's.
        Several labels are tried, since a loss of embeddings may pass once by chance.
        """
        for _ in range(3):
            outputs = self.inference(sample)
            loss: Any = self._evaluation_loss(sample, outputs)
            (gradient,) = torch.autograd.grad(total_of(loss), predictions_of(outputs))
            is_label = F.one_hot(labels.clamp(min=0), gradient.shape[1]).bool()
            sizes = gradient.abs().sum(1)
            is_relative = (gradient.sum(1).abs() <= 1e-2 * sizes).all() and sizes.any()
            if not (is_relative or torch.equal(gradient < 0, is_label)):
                return False
            labels.add_(1).remainder_(gradient.shape[1])
        return True

    def _suitable_evaluators(self, kind: str, predictions: Tensor, targets: Tensor) -> Settings:
        """Return the evaluators that suit the loss, with their arguments."""
        is_alike = predictions.numel() == targets.numel()
        if kind == "numbers" and is_alike:
            return {"regression": {}}
        if kind in ("binary", "probabilities") and is_alike and targets.ndim < 3:
            if not torch.equal(targets, targets.bool()):
                return {}  # They are soft targets, or the pixels of an autoencoder.
            arguments = {"probabilities": kind == "probabilities"}
            if targets.numel() > len(targets):
                return {"multilabel": arguments}
            self.info["num_classes"] = 2
            return {"binary": arguments}
        if not kind.endswith(("classes", "tokens")) or targets.is_floating_point() or is_alike:
            return {}
        axis = 1 if kind == "classes" else -1
        count = self.info["num_classes"] = predictions.shape[axis]
        ignored = {"ignore_index": setting_of(self.criterion.function, "ignore_index", -100)}
        if targets.ndim > 1:
            return {"tokens": {"class_axis": axis, "shifted": kind == "next tokens", **ignored}}
        # A head may have more outputs than the data has classes.
        names = self.info.get("classes", [])
        names = [*names, *map(str, range(len(names), count))]
        suited: Settings = {"classification": {"classes": names, **ignored}}
        return suited | {"binary": ignored} if count == 2 else suited

    def build_evaluators(
        self, name: str, dataset: DatasetLike, output_dir: Path | None
    ) -> list[Evaluator]:
        evaluators = super().build_evaluators(name, dataset, output_dir)
        if self.given_evaluators or self.cfg.TEST.EVALUATORS:
            return evaluators
        # The `loss` in the results is the one that is trained, not a default evaluator's own.
        *defaults, mean_loss = evaluators
        for evaluator in defaults:
            evaluator.fills_gaps = True
        return [mean_loss, *defaults]

    def _inferred(
        self, batches: Iterable[Batch], evaluators: Sequence[Evaluator]
    ) -> Iterator[Inferred]:
        # The usual losses and the toolkit's evaluators do not depend on the size of a batch.
        are_known = all(owner(each).startswith("toolkit.") for each in evaluators)
        inferred = super()._inferred(batches, evaluators)
        return pooled(inferred) if are_known and self.criterion.kind else inferred

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Also refuse tensors with a NaN or an infinity that reaches the loss."""
        for column in tensors_in(getattr(dataset, "tensors", ())):
            if column.sum().isfinite():  # This is far quicker than testing each value.
                continue
            for row in (~column.isfinite()).nonzero()[:1, 0].tolist():
                batch = to_device(default_collate([dataset[row]] * 2), device_of(self))
                with evaluation_mode(self), comm.alone():
                    loss = self._evaluation_loss(batch, None)
                if loss is not None and not total_of(loss).isfinite():
                    raise UserError(
                        f"{key} has a NaN or an infinity in row {row}. Replace it, or drop the row."
                    )
        return super().checked(dataset, key)
